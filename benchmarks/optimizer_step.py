"""What an offloaded optimizer's step adds to a round's passes, streamed and deferred. It takes a GPU if there is one.

usage: python -m benchmarks.optimizer_step [--preset qwen3-8B] [--samples N] [--length N] [FLAGS of `slime train`]

Weights are random, and Adam's state is as after many steps: a fresh one would flatter the deferred step.
"""

import argparse
import json
import math
import tempfile
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from statistics import median
from unittest import mock

import psutil
import torch

from benchmarks.runs import report, seconds
from benchmarks.shards import DEVICE, draw_weights, random_shard
from benchmarks.training import Rig
from slime.memory.limits import find_limits
from slime.models.presets import presets
from slime.trainer.optimizer import PiecewiseAdamW
from slime.trainer.process_group import join

# The optimizer of scripts/run-qwen3-8b-rl-eagle3.sh. Gradients are dropped after each round, as with --colocate.
JOB = """--bf16 --lr 1e-6 --lr-decay-style constant --weight-decay 0.1 --adam-beta2 0.98 --offload-train
    --defer-optimizer-step on"""
SAMPLES_IN_A_PASS = 2  # as many as that script's --max-tokens-per-gpu holds


def age_state(adam: PiecewiseAdamW) -> None:
    """Give Adam the state that many steps leave, on independent gradients as large as the present ones."""
    beta1, _ = adam.param_groups[0]["betas"]
    for piece in adam.pieces:
        state, square = adam.adam_state.of(piece.span), piece.grad.square().mean() / max(1, adam.grad_divisor) ** 2
        state["exp_avg"].copy_(torch.randn_like(piece.grad) * square.sqrt() * math.sqrt((1 - beta1) / (1 + beta1)))
        state["exp_avg_sq"].copy_(square.repeat(len(piece.grad)))
        remainder = torch.randint_like(piece.grad, -(1 << 15), 1 << 15, dtype=torch.int16)
        state["remainder"].copy_(remainder * (piece.values != 0))
    adam.steps = 1000


def compare(rig: Rig, repeats: int) -> None:
    adam = rig.trainer.actor.optimizer.adam
    deferred = adam.deferred
    assert deferred
    adam.deferred = None

    def timed(name: str, samples: int = rig.config.rollout.samples_per_round, **changes: object) -> float:
        config = rig.config.updated(n_samples_per_prompt=samples, global_batch_size=samples)
        batch = random_shard(config, rig.sources.spec, rig.prompt, rig.response)
        with mock.patch.dict(vars(adam), changes):
            taken = seconds(lambda: rig.trainer.train(0, batch))
        print(f"{name}: {taken:.3f} s", flush=True)
        return taken

    timed("warm-up", 2, step=lambda: age_state(adam))
    streamed = timed("streamed")
    timed("warm-up", 2, deferred=deferred)  # so that each later round has a step to complete
    hidden, alone = [timed("deferred", deferred=deferred)], []
    for _ in range(repeats - 1):
        with mock.patch.object(rig.trainer.actor.optimizer, "step", lambda: (True, 0.0, 0)):
            alone.append(timed("passes alone"))
        hidden.append(timed("deferred", deferred=deferred))
    passes = median(alone)
    what = f"Optimizer on the host, {deferred.share:.0%} deferred: time added to passes of {passes:.1f} s"
    report(what, median(hidden) - passes, streamed - passes, "s", "streamed")


def make_rig(preset: str, samples: int, length: int, flags: list[str]) -> Rig:
    host = psutil.virtual_memory().available  # without Ray, which would kill before all of it is taken
    with (
        mock.patch("benchmarks.training.find_limits", lambda *given: replace(find_limits(*given), host=host)),
        tempfile.TemporaryDirectory() as folder,
        mock.patch("slime.checkpoint.sources.HuggingFaceWeights"),
        mock.patch("slime.trainer.learner.load_weights", draw_weights),
    ):
        Path(folder, "config.json").write_text(json.dumps(presets()[preset]))
        own = f"{JOB} --hf-checkpoint {folder} --n-samples-per-prompt {samples}"
        return Rig([*own.split(), *flags], 1, length - 1, SAMPLES_IN_A_PASS * length)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--preset", choices=presets(), default="qwen3-8B")
    parser.add_argument("--samples", type=int, default=14)
    parser.add_argument("--length", type=int, default=4096)
    options, flags = parser.parse_known_args()
    join(torch.distributed.HashStore(), 0, 1, DEVICE, timedelta(minutes=10))
    compare(make_rig(options.preset, options.samples, options.length, flags), repeats=5)


if __name__ == "__main__":
    main()
