"""Times the colocation switch between trainer and engine, each part beside the usual way. Needs a GPU, and uses one.

usage: python -m benchmarks.swap FLAGS      with the flags of a colocated `slime train`, --run-dir among them

The job first runs its rounds. The switch is then repeated without generating, with the memory guard on. The
reference then reads four made-up samples of --max-tokens-per-gpu tokens.
"""

import importlib
import os
import shutil
import sys
from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.gpu_sampler import sampled_gpu_mib
from benchmarks.runs import seconds
from slime.commands.train import started
from slime.config import parse_config
from slime.core.units import GIB
from slime.loop import Loop

REPEATS = 5


def show(name: str, times: list[float]) -> None:
    print(f"| {name} | {median(times):.3f} | {min(times):.3f} to {max(times):.3f} | {len(times)} |", flush=True)


def in_trainer(loop: Loop, work: Callable[[Any], Any]) -> Any:
    """Runs `work(actor)` in rank 0's process."""
    trainers = loop.job.trainers
    return trainers.wait({"trainer-0": trainers.actors["trainer-0"].__ray_call__.remote(work)})[0]


def part(name: str) -> Callable[[Any], Any]:
    """Call a function of `swap_in_trainer` on rank 0. Only that imports it, to spare the host a second Megatron."""
    return lambda actor: getattr(importlib.import_module("benchmarks.swap_in_trainer"), name)(actor)


def switch(loop: Loop, version: int) -> dict[str, float]:
    supervisor, job = loop.supervisor, loop.job
    supervisor.begin_round(version)
    phases = {
        "generate": lambda: None,
        "release": job.release_engines,
        "wake": lambda: job.wake_trainers(for_training=True),
    }
    for name, work in phases.items():
        with supervisor.phase(name):
            work()
    with supervisor.phase("train"):
        traffic = in_trainer(loop, part("traffic_in_training"))
    loop.weight_version = version
    loop.switch_to_engines()
    del supervisor.seconds["train"]
    return supervisor.seconds | {"train, beyond a bare reference pass": traffic}


def backups_by_memory_saver(nbytes: int) -> list[float]:
    import torch
    from torch_memory_saver import torch_memory_saver as saver

    saver.hook_mode = "torch"
    with saver.region(enable_cpu_backup=True):
        weights = torch.ones(nbytes, dtype=torch.uint8, device="cuda")
    times = [seconds(saver.pause) + seconds(saver.resume) for _ in range(2)]
    assert weights[-1] == 1
    return times


def measure(loop: Loop) -> int:
    """Returns the bytes of the weights."""
    loop.run()
    print("| Work | Median, s | Range, s | Repeats |\n|---|---|---|---|")
    rounds = [switch(loop, 1000 + index) for index in range(1 + REPEATS)][1:]
    for phase in rounds[0]:
        show(f"ours: {phase}", [times[phase] for times in rounds])
    show("ours: all of these", [sum(times.values()) for times in rounds])
    loop.job.release_engines()
    loop.job.wake_trainers()
    show("ours: optimizer step", in_trainer(loop, part("streamed_steps")))
    if in_trainer(loop, lambda actor: actor.trainer.actor.optimizer.adam.adam_state.on_host):
        show("the link alone, for that step's bytes", in_trainer(loop, part("bare_copies")))
        show("usual: optimizer step on the CPU", in_trainer(loop, part("steps_on_the_cpu")))
    in_trainer(loop, lambda actor: actor.trainer.actor.gradients.release())
    loop.job.resume_engine_weights()
    show("usual: sync in fresh buckets", in_trainer(loop, part("stock_syncs")))
    return in_trainer(loop, lambda actor: actor.trainer.actor.policy.flats[0].param_data.nbytes)


def main() -> None:
    config = parse_config(sys.argv[1:])
    if not shutil.which("nvidia-smi"):
        sys.exit("error: this benchmark needs a GPU, and nvidia-smi is missing.")
    try:
        with sampled_gpu_mib() as samples, started(config) as loop:
            assert loop is not None
            weight_bytes = measure(loop)
    finally:
        print(f"nvidia-smi saw at most {max(samples) * 2**20 / GIB:.2f} GiB in {len(samples)} samples.", flush=True)
    show("usual: a trainer's weights to the host and back", backups_by_memory_saver(weight_bytes))
    os._exit(0)  # torch_memory_saver 0.0.10 fails when Python frees its pool


if __name__ == "__main__":
    main()
