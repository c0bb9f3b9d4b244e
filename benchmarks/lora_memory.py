"""The memory of a colocated LoRA run on one GPU, beside its plan.

usage: python -m benchmarks.lora_memory MODEL RUN_DIR [--hollow PRESET] [FLAGS of `slime train`]

A round has 8 x 8 responses. Every 16th is as long as it may be, and the others have up to an eighth of that. In the
last round the engine decodes them whole. To save time, those of earlier rounds start with random tokens, which the
engine prefills and the trainer trains on. Their log-probs are made up, so only the last round's log-prob gap counts.

--hollow first makes MODEL, quickly and on little disk: two layers are random, and all others are holes in sparse
files. They read as zeros, and take memory as any weights do.
"""

import argparse
import json
import math
import random
import subprocess
import sys
from pathlib import Path
from typing import Any

from benchmarks.memory import compare
from benchmarks.runs import ROOT, series
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.checkpoint.safetensors_writer import INDEX, write_json
from slime.core.sample import Sample
from slime.core.units import round_up
from slime.models import load_spec
from slime.models.presets import presets

LONG_EVERY, DECODED_TOKENS, RANDOM_LAYERS = 16, 16, 2
JOB = """--colocate --actor-num-gpus-per-node 1 --lora-rank 32 --lora-alpha 32 --lr 1e-4 --lr-decay-style constant
    --use-kl-loss --kl-loss-type k3 --kl-loss-coef 0.01 --num-rollout 10 --rollout-batch-size 8 --n-samples-per-prompt 8
    --rollout-max-response-len 2048 --use-dynamic-batch-size --max-tokens-per-gpu 2560 --memory-guard warn
    --prompt-data examples/quickstart/prompts.jsonl --input-key prompt --custom-rm-path tests.plugins.even_tokens
    --custom-generate-function-path benchmarks.lora_memory.generate"""


async def generate(args: argparse.Namespace, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    from slime.rollout import sglang_rollout

    state, length = sglang_rollout.GenerateState(args), sampling_params["max_new_tokens"]
    generator = random.Random(sample.index)
    if (sample.index or 0) % LONG_EVERY:
        length = generator.randint(1, max(1, length // 8))
    if state.round.rollout_id < args.num_rollout - 1 and length > DECODED_TOKENS:
        filler = generator.choices(range(256), k=length - DECODED_TOKENS)
        sample.tokens = state.prompt_ids(sample)
        sample.append_response_tokens(tokens=filler, log_probs=[0.0] * len(filler))
    return await sglang_rollout.generate(args, sample, sampling_params | {"max_new_tokens": length, "ignore_eos": True})


def make_hollow(preset: str, folder: Path) -> None:
    make_random_checkpoint(preset, folder, num_hidden_layers=RANDOM_LAYERS)
    config, index = (json.loads((folder / name).read_text()) for name in ("config.json", INDEX))
    write_json(folder / "config.json", config | {"num_hidden_layers": presets()[preset]["num_hidden_layers"]})
    for name, shape in load_spec(folder).hf_shapes().items():
        if name not in index["weight_map"]:
            index["weight_map"][name], nbytes = f"{name}.safetensors", 2 * math.prod(shape)
            header = json.dumps({name: {"dtype": "BF16", "shape": shape, "data_offsets": [0, nbytes]}}).encode()
            header = header.ljust(round_up(len(header), 8))
            with (folder / f"{name}.safetensors").open("wb") as file:
                file.write(len(header).to_bytes(8, "little") + header)
                file.truncate(file.tell() + nbytes)
    write_json(folder / INDEX, index)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("model", type=Path)
    parser.add_argument("run_dir", type=Path)
    parser.add_argument("--hollow")
    options, flags = parser.parse_known_args()
    model, run = options.model.absolute(), options.run_dir.absolute()
    if options.hollow:
        make_hollow(options.hollow, model)
    command = [sys.executable, "train.py", *JOB.split(), "--hf-checkpoint", model, "--run-dir", run, *flags]
    if status := subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(status)
    compare(run)
    print(f"The last round's log-prob gap: {series(run, 'train/train_rollout_logprob_abs_diff')[-1]:.4f}")


if __name__ == "__main__":
    main()
