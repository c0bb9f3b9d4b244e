"""Generation with an Eagle3 draft at a simulated accept length, beside none, in bare SGLang on one GPU.

usage: python -m benchmarks.speculation engines FOLDER [--accept-length L] [--sglang OPTION=VALUE ...]
       python -m benchmarks.speculation kernels

  engines   one long-tailed round, and batches of equal lengths. A random Qwen3-4B and its draft are made in FOLDER
  kernels   one layer's attention in SGLang's triton back end, beside the split-KV kernels that replace it
"""

import argparse
import contextlib
import functools
import itertools
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from benchmarks.rollout_simulation import Shape, draw_groups
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.engines.client import EngineClient
from slime.engines.process import EngineProcess
from slime.engines.spec import EngineSpec, Speculation

SHAPE, CACHE_TOKENS, EQUAL_LENGTH, BATCHES = Shape(), 140_000, 200, (1, 32, 256)


def generate(engine: EngineClient, lengths: list[int]) -> tuple[float, float]:
    """Return the seconds and the accept length of one batch, in which each group shares a prompt."""
    prompts = [random.choices(range(256), k=SHAPE.prompt_tokens) for _ in range(SHAPE.groups)]
    inputs = [prompts[index // SHAPE.group_size] for index in range(len(lengths))]
    sampling = [{"max_new_tokens": length, "ignore_eos": True, "temperature": 1.0} for length in lengths]
    engine.flush_cache()
    began = time.perf_counter()
    replies = engine.post("generate", input_ids=inputs, sampling_params=sampling, return_logprob=True)
    taken, infos = time.perf_counter() - began, [reply["meta_info"] for reply in replies]
    assert [info["completion_tokens"] for info in infos] == lengths
    return taken, sum(lengths) / sum(info.get("spec_verify_ct") or info["completion_tokens"] for info in infos)


def engines(folder: Path, accept_length: float, options: dict[str, list[str]]) -> None:
    if not (folder / "draft").exists():
        make_random_checkpoint("qwen3-4B", folder / "model", eagle3_draft=folder / "draft")
    # Both engines share the GPU. Their caches hold a round, but not the tokens that SGLang would reserve for it.
    options = {"schedule_conservativeness": ["0.1"]} | options
    plain = EngineSpec("sglang", folder / "model", "cuda", "bfloat16", 0, CACHE_TOKENS, 256, sglang_options=options)
    specs = {"none": plain, "draft": replace(plain, speculation=Speculation(folder / "draft"))}
    groups = itertools.islice(draw_groups(SHAPE, 0), SHAPE.groups)
    workloads = {f"{batch} of {EQUAL_LENGTH} tokens": [EQUAL_LENGTH] * batch for batch in BATCHES}
    workloads["long-tailed round"] = [length for group in groups for length in group.lengths]
    environment = {"SGLANG_SIMULATE_ACC_LEN": str(accept_length)}
    with contextlib.ExitStack() as stack:
        processes = []
        for name, spec in specs.items():
            processes.append(EngineProcess(spec, folder / f"{name}.log", name, environment=environment))
            stack.callback(processes[-1].stop)
        clients = [EngineClient(process.wait_until_ready()) for process in processes]
        for client, batch in itertools.product(clients, BATCHES):  # compiles the kernels
            generate(client, [8] * batch)
        print("| Responses | No draft, s | Draft, s | Accept length | Gain |\n|---|---|---|---|---|", flush=True)
        for name, lengths in workloads.items():
            (drafted, accepted), (undrafted, _) = (generate(client, lengths) for client in reversed(clients))
            cells = undrafted, drafted, accepted, undrafted / drafted
            print(f"| {name} | {' | '.join(f'{cell:.2f}' for cell in cells)} |", flush=True)


def kernel_cases() -> Iterator[tuple[str, float, Callable[[], None], Callable[[], None]]]:
    """Yield a name, the bytes of KV cache read, and a call of each kernel, at Qwen3-4B's 32 and 8 heads of 128."""
    import torch
    from sglang.kernels.ops.attention.decode_attention import decode_attention_fwd
    from sglang.kernels.ops.attention.extend_attention import extend_attention_fwd

    from slime.engines.sglang.split_attention import with_split_decoding, with_split_verification
    from tests.engines.paged import random_cache, starts_of

    groups = itertools.islice(draw_groups(SHAPE, 0), SHAPE.groups)
    full = [SHAPE.prompt_tokens + length for group in groups for length in group.lengths]
    for dtype, lengths, queries in itertools.product((torch.bfloat16, torch.float8_e4m3fn), (full, [6000] * 4), (1, 4)):
        cache, batch = random_cache(lengths, 8, 128, dtype, "cuda"), len(lengths)
        query, new = (torch.randn(batch * queries, heads, 128, device="cuda").bfloat16() for heads in (32, 8))
        result, listed = torch.empty_like(query), (cache.starts, cache.slots)
        if queries == 1:
            scratch = (torch.empty(batch, 32, 8, *width, device="cuda") for width in ([128], []))
            splits = torch.full([batch], 8, dtype=torch.int32, device="cuda")
            arguments = query, *cache[:2], result, *listed, *scratch, splits, 8, 0.1, 1.0, 1.0
            pair = decode_attention_fwd, with_split_decoding(decode_attention_fwd)
        else:
            starts = starts_of([queries] * batch, "cuda")
            arguments = query, new, new, result, *cache[:2], starts, *listed, None, True, None, queries, 1.0, 1.0, 0.1
            pair = extend_attention_fwd, with_split_verification(extend_attention_fwd)
        name = f"{'decode' if queries == 1 else 'verify'}, batch {batch}, {str(dtype).removeprefix('torch.')}"
        yield name, 2 * sum(lengths) * cache.keys[0].nbytes, *(functools.partial(each, *arguments) for each in pair)


def kernels() -> None:
    from triton.testing import do_bench_cudagraph

    print("| Step | SGLang, ms | TB/s | Split-KV, ms | TB/s |\n|---|---|---|---|---|")
    for name, size, *calls in kernel_cases():
        times = [do_bench_cudagraph(call) for call in calls]
        print(f"| {name} | {' | '.join(f'{taken:.3f} | {size / taken / 1e9:.2f}' for taken in times)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    kinds = parser.add_subparsers(dest="kind", required=True)
    kinds.add_parser("kernels")
    own = kinds.add_parser("engines")
    own.add_argument("folder", type=Path)
    own.add_argument("--accept-length", type=float, default=2.5)
    own.add_argument("--sglang", nargs="+", default=[], help="such as attention_backend=triton")
    options = parser.parse_args()
    if options.kind == "kernels":
        kernels()
    else:
        given = {name: [value] for name, value in (item.split("=", 1) for item in options.sglang)}
        engines(options.folder.absolute(), options.accept_length, given)


if __name__ == "__main__":
    main()
