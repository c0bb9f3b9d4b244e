"""FP8 rollout on one GPU.

usage: python -m benchmarks.fp8_rollout speed FOLDER [--preset P] [--sglang-* FLAGS]
       python -m benchmarks.fp8_rollout rounds FOLDER [--preset P] [--model DIR] [FLAGS of slime train]

  speed    generation in a bfloat16 and an FP8 engine, which take turns. Both draw the same random weights. Groups of 8
           share a prompt, and the times include prefill
  rounds   10 short colocated rounds: their memory, and whether the engine's weights have the checksum of a plain
           quantization of the trainer's. Without --model, a random one is made in FOLDER
"""

import argparse
import contextlib
import itertools
import json
import random
import sys
import time
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.continuous import warm_up_short_prefills
from benchmarks.memory import compare
from benchmarks.rollout_simulation import Shape, draw_groups
from benchmarks.runs import ROOT, report, series
from slime.checkpoint.byte_tokenizer import special_token_ids, write_tokenizer
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.commands.train import started
from slime.config import parse_config
from slime.config.flags import parse_flags
from slime.engines.client import WEIGHT_LOADERS, EngineClient, payload_of
from slime.engines.process import EngineProcess
from slime.engines.spec import EngineSpec
from slime.models import model_families
from slime.models.presets import presets

GROUP, PROMPT_TOKENS, RESPONSE_TOKENS, BATCHES, CACHE_TOKENS = 8, 500, 300, (1, 16, 64, 256), 115_000
LONG_TAIL = Shape(median=100, longest=1024)  # the responses of `benchmarks.continuous`, an eighth as long
LOADER, PLAIN_CHECKSUM, ROUNDS = "benchmarks.fp8_rollout.randomize", "plain_checksum", 10
JOB = f"""--colocate --actor-num-gpus-per-node 1 --rollout-fp8 --use-tis --num-rollout {ROUNDS} --rollout-batch-size 4
    --n-samples-per-prompt 8 --rollout-max-response-len 48 --use-dynamic-batch-size --max-tokens-per-gpu 4096
    --lr 1e-5 --lr-decay-style constant --prompt-data {ROOT}/examples/quickstart/prompts.jsonl --input-key prompt
    --memory-guard warn --custom-rm-path tests.plugins.even_tokens
    --custom-megatron-before-train-step-hook-path benchmarks.fp8_rollout.write_plain_checksum"""


def randomize(model: Any, _: Any) -> None:
    """Draw the weights, inside an engine. SGLang's dummy weights are zeros in FP8, on which a GPU runs faster."""
    import torch

    from slime.layers.kernels.fp8 import E4M3, quantize_weight

    parameters = {name: parameter.data for name, parameter in model.named_parameters()}
    for name, own in parameters.items():
        if name.endswith("_scale_inv"):
            continue
        generator = torch.Generator(own.device).manual_seed(zlib.crc32(name.encode()))
        drawn = torch.empty_like(own, dtype=torch.bfloat16).normal_(float(own.ndim == 1), 0.02, generator=generator)
        if own.dtype == E4M3:
            drawn, scales = quantize_weight(drawn)
            parameters[f"{name}_scale_inv"].copy_(scales)
        own.copy_(drawn)


@contextlib.contextmanager
def random_engines(specs: dict[str, EngineSpec], folder: Path) -> Iterator[list[EngineClient]]:
    """Start the engines side by side, and draw their weights."""
    with contextlib.ExitStack() as stack:
        processes = []
        for name, spec in specs.items():
            options = spec.sglang_options | {"custom_weight_loader": [*WEIGHT_LOADERS.values(), LOADER]}
            processes.append(EngineProcess(replace(spec, sglang_options=options), folder / f"{name}.log", name))
            stack.callback(processes[-1].stop)
        clients = [EngineClient(process.wait_until_ready()) for process in processes]
        for client in clients:
            client.post("update_weights_from_tensor", serialized_named_tensors=[payload_of("")], load_format=LOADER)
        yield clients


def generate(engine: EngineClient, prompt_tokens: int, lengths: list[int]) -> float:
    """Return the seconds of one batch."""
    prompts = [random.choices(range(256), k=prompt_tokens) for _ in lengths[::GROUP]]
    inputs = [prompts[index // GROUP] for index in range(len(lengths))]
    sampling = [{"max_new_tokens": length, "ignore_eos": True, "temperature": 1.0} for length in lengths]
    engine.flush_cache()
    began = time.perf_counter()
    replies = engine.post("generate", input_ids=inputs, sampling_params=sampling, return_logprob=True)
    taken = time.perf_counter() - began
    assert [reply["meta_info"]["completion_tokens"] for reply in replies] == lengths
    return taken


def log_prob_gap(plain: EngineClient, quantized: EngineClient) -> float:
    """Return by how much bfloat16 disagrees with the log-probs of tokens that FP8 has sampled."""
    prompt, sampling = random.choices(range(256), k=300), {"max_new_tokens": 32, "ignore_eos": True}
    sampled = quantized.post("generate", input_ids=prompt, sampling_params=sampling, return_logprob=True)
    body = {"input_ids": prompt + sampled["output_ids"], "sampling_params": {"max_new_tokens": 0}}
    scored = plain.post("generate", **body, return_logprob=True, logprob_start_len=len(prompt) - 1)
    pairs = zip(
        sampled["meta_info"]["output_token_logprobs"], scored["meta_info"]["input_token_logprobs"][1:], strict=True
    )
    return fmean(abs(own[0] - other[0]) for own, other in pairs)


def speed(folder: Path, preset: str, options: dict[str, list[str]]) -> None:
    config = presets()[preset]
    (model := folder / "config-only").mkdir(parents=True, exist_ok=True)
    write_tokenizer(model, config["vocab_size"], config["max_position_embeddings"], False)
    named = {"architectures": [model_families()[config["model_type"]].architecture]}
    (model / "config.json").write_text(json.dumps(named | config | special_token_ids(config["vocab_size"])))
    # Both engines share the GPU. Their caches hold a batch, but not the tokens that SGLang would reserve for it.
    options = {"schedule_conservativeness": ["0.1"]} | options
    plain = EngineSpec("sglang", model, "cuda", "bfloat16", 0, CACHE_TOKENS, max(BATCHES), sglang_options=options)
    workloads = {f"batch {batch}": (PROMPT_TOKENS, [RESPONSE_TOKENS] * batch) for batch in BATCHES}
    groups = itertools.islice(draw_groups(LONG_TAIL, 0), LONG_TAIL.groups)
    workloads["256 long-tailed responses"] = (
        LONG_TAIL.prompt_tokens,
        [length for group in groups for length in group.lengths],
    )
    with random_engines({"bfloat16": plain, "fp8": replace(plain, fp8=True)}, folder) as engines:
        for engine in engines:  # compiles the kernels
            warm_up_short_prefills(engine)
            generate(engine, PROMPT_TOKENS, [2] * 24)
            generate(engine, 3, [2] * 64)
        print(f"Log-prob gap between the engines: {log_prob_gap(*engines):.3f}")
        for name, (prompt_tokens, lengths) in workloads.items():
            before, after = (sum(lengths) / generate(engine, prompt_tokens, lengths) for engine in engines)
            report(f"FP8 generation, {name}", after, before, "tokens/s", "bfloat16")


def write_plain_checksum(args: argparse.Namespace, rollout_id: int, _: int, model: Any, *__: Any) -> None:
    """In the trainer, before the last step: quantize its weights without the sync's code, and write their checksum."""
    import torch

    from slime.memory.fingerprint import word_sum
    from slime.weight_sync.checksum import verify

    if rollout_id < ROUNDS - 1:
        return
    sums = {}
    for weight, parameter in model[0].module.weights.items():
        for part, view in weight.hf_views(parameter.data).items():
            tensor = view.reshape(part.shape)
            if part.name.endswith("_proj.weight"):
                blocks = tensor.float().unflatten(1, (-1, 128)).unflatten(0, (-1, 128))
                scales = blocks.abs().amax((1, 3)).clamp(min=1e-10) / blocks.new_tensor(448)
                sums[f"{part.name}_scale_inv"] = word_sum(scales[..., None])  # as the sync sums them
                tensor = (blocks / scales[:, None, :, None]).to(torch.float8_e4m3fn).reshape(part.shape)
            sums[part.name] = word_sum(tensor)
    sent = [(number, name, int(total)) for number, (name, total) in enumerate(sums.items())]
    Path(args.run_dir, PLAIN_CHECKSUM).write_text(verify(0, [sent], {}))


def rounds(folder: Path, preset: str, model: Path | None, flags: list[str]) -> None:
    if model is None:
        make_random_checkpoint(preset, model := folder / "model")
    run = folder / "run"
    with started(parse_config([*JOB.split(), "--hf-checkpoint", str(model), "--run-dir", str(run), *flags])) as loop:
        assert loop is not None
        loop.run()
    print("| Run | Place | Planned peak, GiB | Measured, GiB | Error | Drift from round 3, MiB |\n" + "|---" * 6 + "|")
    compare(run)
    print("Log-prob gaps:", *(f"{gap:.3f}" for gap in series(run, "train/train_rollout_logprob_abs_diff")))
    checksums, plain = series(run, "sync/checksum"), (run / PLAIN_CHECKSUM).read_text()
    print(f"{len(set(checksums))} different checksums in {len(checksums)} syncs.")
    print(f"The last round's weights: {checksums[-2]} in the engine, {plain} as a plain quantization.")
    if checksums[-2] != plain:
        sys.exit("error: the engine's weights are not a plain quantization of the trainer's.")


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("kind", choices=["speed", "rounds"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--preset", default="qwen3-8B", choices=presets())
    parser.add_argument("--model", type=Path)
    options, flags = parser.parse_known_args()
    if options.kind == "rounds":
        rounds(options.folder.absolute(), options.preset, options.model, flags)
    elif others := [flag for flag in flags if flag.startswith("--") and not flag.startswith("--sglang-")]:
        parser.error(f"speed takes only SGLang's flags, and not {others[0]}")
    else:
        speed(options.folder.absolute(), options.preset, parse_flags(flags).sglang_options)


if __name__ == "__main__":
    main()
