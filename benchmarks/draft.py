"""Compares a draft that learns with the same one frozen halfway, and with none. It takes a GPU if there is one.

usage: python -m benchmarks.draft FOLDER [--preset NAME] [--pretrain-seconds S] [--rounds N] [--only PART]
                                  [FLAGS of `slime train`]

A small model first learns the source of Python's standard library, so that it is predictable. Three runs then move it
with a reward, and each ends by timing its engine at a small and a large batch. --only does one of these four
parts, on what earlier ones left in FOLDER.
"""

import argparse
import json
import multiprocessing
import random
import sysconfig
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path
from statistics import fmean, median
from typing import Any

from benchmarks.runs import seconds, series
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.commands.train import started
from slime.config import parse_config
from slime.engines.client import EngineClient

BATCHES, PROMPT_TOKENS, WINDOW = (4, 256), 32, 256
# One token for each byte.
SMALL = {"num_hidden_layers": 12, "vocab_size": 512, "initializer_range": 0.02}


async def share_of_letters(_args: argparse.Namespace, sample: Any) -> float:
    return fmean(map(str.isalpha, sample.response or " "))


def pretrain(folder: Path, preset: str, duration: float) -> None:
    """Writes model/ and prompts.jsonl."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    make_random_checkpoint(preset, folder / "random", **SMALL)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))[:20]
    text = "".join(path.read_text(errors="replace") for path in files).encode("ascii", "ignore").decode()
    tokenizer, device = AutoTokenizer.from_pretrained(folder / "random"), "cuda" if torch.cuda.is_available() else "cpu"
    windows = torch.tensor(tokenizer(text, verbose=False)["input_ids"], device=device).unfold(0, WINDOW, 1)
    model = AutoModelForCausalLM.from_pretrained(folder / "random", dtype=torch.float32).to(device).train()
    adam, deadline = torch.optim.AdamW(model.parameters(), 0.3 / model.config.hidden_size), time.monotonic() + duration
    while time.monotonic() < deadline:
        rows = windows[torch.randint(len(windows), (64 if device == "cuda" else 4,))]
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            (loss := model(rows, labels=rows).loss).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.step()
        adam.zero_grad()
    print(f"The model's loss on the text is {loss.item():.2f}.", flush=True)
    model.bfloat16().save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    starts = random.Random(0).sample(range(len(text) - PROMPT_TOKENS), 1024)
    rows = [{"input": text[start : start + PROMPT_TOKENS], "label": ""} for start in starts]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows if row["input"].strip()))


def rate(engine: EngineClient, prompts: list[str], sampling: dict[str, Any]) -> float:
    def generate(text: str) -> None:
        EngineClient(engine.address).post("generate", text=text, sampling_params=sampling)

    with ThreadPoolExecutor(len(prompts)) as pool:
        taken = median(seconds(lambda: list(pool.map(generate, prompts))) for _ in range(3))
    return len(prompts) * sampling["max_new_tokens"] / taken


def run(name: str, folder: Path, flags: list[str]) -> None:
    config = parse_config([*flags, "--run-dir", str(folder / name)])
    prompts = [json.loads(line)["input"] for line in (folder / "prompts.jsonl").read_text().splitlines()]
    rollout = config.rollout
    sampling = {"max_new_tokens": rollout.rollout_max_response_len, "temperature": rollout.rollout_temperature}
    with started(config) as loop:
        assert loop is not None
        loop.run()
        engine = EngineClient(loop.job.engines.addresses()[0])
        rates = [f"{rate(engine, prompts[:batch], sampling | {'ignore_eos': True}):.0f}" for batch in BATCHES]
    lengths = series(folder / name, "rollout/spec_accept_length") or [1.0]
    print(f"| {name} | {lengths[0]:.2f} | {fmean(lengths[-3:]):.2f} | {' | '.join(rates)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--preset", default="qwen3-0.6B")
    parser.add_argument("--pretrain-seconds", type=float, default=60)
    parser.add_argument("--rounds", type=int, default=24)
    parser.add_argument("--only", choices=["pretrain", "learning", "frozen", "none"])
    options, extra = parser.parse_known_args()
    folder, half = options.folder.absolute(), options.rounds // 2
    if options.only in (None, "pretrain"):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:  # which frees the GPU
            pool.submit(pretrain, folder, options.preset, options.pretrain_seconds).result()
    common = f"""--hf-checkpoint {folder}/model --prompt-data {folder}/prompts.jsonl --colocate --lr 1e-5
        --lr-decay-style constant --custom-rm-path benchmarks.draft.share_of_letters --num-rollout {options.rounds}
        --rollout-batch-size 32 --n-samples-per-prompt 8 --rollout-max-response-len 192 --rollout-temperature 0.6
        --use-dynamic-batch-size --max-tokens-per-gpu 8192 --actor-num-gpus-per-node 1"""
    frozen = f"--sglang-speculative-draft-model-path {folder}/saved/iter_{half - 1:07d}/draft"
    runs = {
        "learning": f"--train-draft --save {folder}/saved --save-interval {half}",
        "frozen": f"--load {folder}/saved --ckpt-step {half - 1} --sglang-speculative-algorithm EAGLE3 {frozen}",
        "none": f"--load {folder}/saved --ckpt-step {options.rounds - 1} --num-rollout {options.rounds + 1}",
    }
    print(f"| Draft | Accept length: first | Last 3 | Tokens/s at batch {BATCHES[0]} | At {BATCHES[1]} |")
    for name, flags in runs.items():
        if options.only in (None, name):
            run(name, folder, [*common.split(), *extra, *flags.split()])


if __name__ == "__main__":
    main()
