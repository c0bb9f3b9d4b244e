"""Times one rank on made-up samples, beside a baseline. It takes a GPU if there is one.

usage: python -m benchmarks.training KIND --hf-checkpoint MODEL [--prompt N] [--response N] [FLAGS of `slime train`]

  flops     forward and backward with the loss, beside transformers with each layer compiled, and with fla
            for a hybrid model
  fp8       the same passes with --fp8-format e4m3, and also --no-fp8-forward, beside those in bfloat16
  sharing   a step on a group of 8 that share their prompt, beside one on 8 samples that do not
  draft     a round with --train-draft, and the share of it that the draft takes
"""

import argparse
import gc
import sys
import tempfile
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from statistics import median
from unittest import mock

import torch

from benchmarks.runs import report, seconds
from benchmarks.shards import DEVICE, random_shard
from slime.algorithms.objectives import Objectives
from slime.checkpoint.sources import find_sources, with_draft_folder
from slime.config import parse_config
from slime.core.batch import Batch
from slime.memory.limits import find_limits
from slime.memory.plan import make_plan
from slime.memory.plan_text import plan_summary
from slime.memory.workload import Workload
from slime.models import load_spec
from slime.trainer.passes import accumulate_gradients
from slime.trainer.process_group import join
from slime.trainer.shard import open_shard
from slime.trainer.steps import plan_steps
from slime.trainer.trainer import Trainer

SAMPLES, REPEATS = 8, 3
SAMPLES_IN_A_PASS = (1, 2)
PRECISIONS = {
    "bfloat16": "",
    "FP8 training": "--fp8-format e4m3",
    "FP8 in the backward pass": "--fp8-format e4m3 --no-fp8-forward",
}
UNUSED_OPTIMIZER = """--optimizer-cpu-offload --defer-optimizer-step off --use-precision-aware-optimizer
    --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"""


class Rig:
    def __init__(self, flags: list[str], prompt: int, response: int, micro_batch: int) -> None:
        self.prompt, self.response = prompt, response
        fixed = f"""--debug-train-only --actor-num-gpus-per-node 1 --rollout-batch-size 1 --use-dynamic-batch-size
            --n-samples-per-prompt {SAMPLES} --rollout-max-response-len {response} --max-tokens-per-gpu {micro_batch}"""
        self.config = config = parse_config([*fixed.split(), *flags])
        self.sources = sources = find_sources(config)
        plan = make_plan(Workload(config, sources.spec, sources.draft, prompt), find_limits(config, True))
        print(plan_summary(plan), flush=True)
        if not plan.fits:
            sys.exit(1)
        with tempfile.TemporaryDirectory() as blank:
            self.trainer = Trainer(config, with_draft_folder(sources, config, Path(blank)), plan.placement, DEVICE)
        self.trainer.build(100)

    def batch(self, shares_prompt: bool) -> Batch:
        return random_shard(self.config, self.sources.spec, self.prompt, self.response, shares_prompt)


def rig_for_passes(flags: list[str], prompt: int, response: int) -> Rig:
    """Return a rig that never steps. Its optimizer's state is on the host, in pages that are never touched."""
    gc.collect()  # an earlier rig
    untouched = lambda nbytes, pin: torch.empty(nbytes, dtype=torch.uint8)  # noqa: E731
    with mock.patch("slime.trainer.adam_state.private_buffer", untouched):
        return Rig([*flags, *UNUSED_OPTIMIZER.split()], prompt, response, max(SAMPLES_IN_A_PASS) * (prompt + response))


def typical(work: Callable[[], object]) -> float:
    work()
    return median(seconds(work) for _ in range(REPEATS))


def our_passes(rig: Rig, together: int) -> float:
    config, spec = rig.config.updated(max_tokens_per_gpu=together * (rig.prompt + rig.response)), rig.sources.spec
    data = open_shard(random_shard(config, spec, rig.prompt, rig.response), config, spec)
    data["advantages"] = [torch.ones_like(mask, dtype=torch.float32) for mask in data["loss_masks"]]
    [step], objective = plan_steps(data, config, spec), Objectives(config, config.flat()).policy
    assert len(step.micro_batches) == SAMPLES // together
    return typical(lambda: accumulate_gradients(rig.trainer.actor.policy, step, data, objective))


def passes_of_transformers(folder: Path, dtype: str, length: int) -> Iterator[float]:
    """Time transformers' passes. Its gradients have the dtype of the weights, which favours this side."""
    from transformers import AutoModelForCausalLM
    from transformers.utils.import_utils import is_flash_linear_attention_available

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE).train()
    if load_spec(folder).is_recurrent and DEVICE.type == "cuda" and not is_flash_linear_attention_available():
        sys.exit("transformers does not find fla, and would run linear attention in plain torch. Install fla-core.")
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    for together in SAMPLES_IN_A_PASS:
        rows = torch.randint(model.config.vocab_size, (SAMPLES // together, together, length), device=DEVICE)
        yield typical(lambda rows=rows: [model(row, labels=row, use_cache=False).loss.backward() for row in rows])


def flops(flags: list[str], prompt: int = 1, response: int = 4095) -> None:
    """Compare throughput. Each side is credited with its own work: ours skips the last token, which is only a label."""
    length = prompt + response
    rig = rig_for_passes(flags, prompt, response)
    model, spec = (rig.sources.hf_folder, rig.config.training.dtype), rig.sources.spec

    def rate(taken: float, tokens: int) -> float:
        return 3 * SAMPLES * spec.forward_flops(tokens) / taken / 1e12

    ours = [rate(our_passes(rig, together), length - 1) for together in SAMPLES_IN_A_PASS]
    print(f"Ours, in TFLOP/s: {ours}", flush=True)  # the baseline compiles for long, and may fail
    del rig
    gc.collect()
    for together, own, taken in zip(SAMPLES_IN_A_PASS, ours, passes_of_transformers(*model, length), strict=True):
        what = f"Forward and backward, micro-batches of {together}"
        report(what, own, rate(taken, length), "TFLOP/s", "compiled transformers")


def fp8(flags: list[str], prompt: int = 1, response: int = 4095) -> None:
    """Compare FP8 with bfloat16. Each step of 8 samples quantizes the weights anew."""
    length, plain = prompt + response, list[float]()
    for name, own in PRECISIONS.items():
        rig = rig_for_passes([*flags, *own.split()], prompt, response)
        work = 3 * SAMPLES * rig.sources.spec.forward_flops(length - 1) / 1e12
        rates = [work / our_passes(rig, together) for together in SAMPLES_IN_A_PASS]
        for together, rate, baseline in zip(SAMPLES_IN_A_PASS, rates, plain, strict=False):
            report(f"{name}, micro-batches of {together}", rate, baseline, "TFLOP/s", "our bfloat16")
        plain = plain or rates
        del rig


def sharing(flags: list[str], prompt: int = 5500, response: int = 4096) -> None:
    rig = Rig(flags, prompt, response, 2 * prompt + SAMPLES * response)
    batches = rig.batch(shares_prompt=True), rig.batch(shares_prompt=False)
    shared, plain = (typical(lambda batch=batch: rig.trainer.train(0, batch)) for batch in batches)
    report("A step on samples that share their prompt", shared, plain, "s", "nothing shared")


def draft(flags: list[str], prompt: int = 512, response: int = 4096) -> None:
    """Time rounds with and without draft training, which odd rounds skip."""
    rig = Rig([*flags, "--train-draft", "--draft-train-interval", "2"], prompt, response, prompt + response)
    batch = rig.batch(shares_prompt=True)
    learning, frozen = (typical(lambda index=index: rig.trainer.train(index, batch)) for index in (0, 1))
    print(f"| with the draft | {learning:.3f} s | without | {frozen:.3f} s | {learning / frozen - 1:+.1%} |")


def main() -> None:
    kinds = {kind.__name__: kind for kind in (flops, fp8, sharing, draft)}
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--prompt", type=int)
    parser.add_argument("--response", type=int)
    options, flags = parser.parse_known_args()
    join(torch.distributed.HashStore(), 0, 1, DEVICE, timedelta(minutes=10))
    kinds[vars(options).pop("kind")](flags, **vars(options))


if __name__ == "__main__":
    main()
