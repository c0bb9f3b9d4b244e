"""Times the handover between trainer and engine, each part beside the usual way. Needs a GPU.

usage: python -m benchmarks.swap FLAGS      with the flags of a colocated `slime train`, --run-dir among them

The job first runs its rounds. The handover is then repeated without generating, with the memory guard on.
"""

import shutil
import sys
from collections.abc import Callable
from statistics import median
from typing import Any

from benchmarks.card_sampler import sampled_card_mib
from benchmarks.runs import seconds
from slime.commands.train import started
from slime.config import parse_config
from slime.core.units import GIB
from slime.loop import Loop

REPEATS = 5


def show(name: str, times: list[float]) -> None:
    print(f"| {name} | {median(times):.3f} | {min(times):.3f} to {max(times):.3f} | {len(times)} |", flush=True)


def in_trainer(loop: Loop, work: Callable[[Any], Any]) -> Any:
    """Runs `work(actor)` in the first trainer's process."""
    trainers = loop.job.trainers
    return trainers.wait({"trainer-0": trainers.actors["trainer-0"].__ray_call__.remote(work)})[0]


def make_room_for_a_step(actor: Any) -> None:
    """The traffic inside a training phase: the reference comes and goes, and then the gradients do."""
    learner = actor.trainer.actor
    for frozen in actor.trainer.frozen.values():
        with frozen.in_place_of(learner.model.weights, learner.policy.flats[0].param_data.device):
            pass
    learner.gradients.enter()
    learner.policy.zero_grad_buffer()
    learner.gradients.leave()


def handover(loop: Loop, version: int) -> dict[str, float]:
    supervisor, job = loop.supervisor, loop.job
    supervisor.begin_round(version)
    phases = {
        "generate": lambda: None,
        "release": job.release_engines,
        "wake": job.wake_trainers,
        "train": lambda: in_trainer(loop, make_room_for_a_step),
    }
    for name, work in phases.items():
        with supervisor.phase(name):
            work()
    loop.hand_over_to_engines(version)
    return supervisor.seconds


def streamed_steps(actor: Any) -> list[float]:
    learner = actor.trainer.actor
    learner.gradients.enter()
    learner.policy.flats[0].grad_data.fill_(1e-6)
    return [seconds(learner.optimizer.step) for _ in range(3)]


def steps_on_the_cpu(actor: Any) -> list[float]:
    """Gradients come down, torch's fused AdamW runs on all cores, and weights go up.

    The moments are the real ones. One piece of float32 masters stands in for all, which favours this side.
    """
    import torch

    adam = actor.trainer.actor.optimizer.adam
    longest, pin = max(len(piece.grad) for piece in adam.pieces), torch.cuda.is_available()
    master, grad = (torch.zeros(longest, pin_memory=pin) for _ in range(2))
    options = {"lr": 1e-6, "beta1": 0.9, "beta2": 0.98, "weight_decay": 0.1, "eps": 1e-8}

    def step() -> None:
        for piece in adam.pieces:
            state, size = adam.adam_state.of(piece.span), len(piece.grad)
            lists = [master[:size]], [grad[:size].copy_(piece.grad)], [state["exp_avg"]], [state["exp_avg_sq"]]
            torch._fused_adamw_(*lists, [], [torch.ones(())], **options, amsgrad=False, maximize=False)
            piece.values.copy_(master[:size], non_blocking=True)

    times = [seconds(step)]
    actor.trainer.actor.gradients.leave()
    return times


def stock_syncs(actor: Any) -> list[float]:
    from benchmarks.stock_sync import send_in_fresh_buckets

    views = {part: view for share in actor.trainer.weight_shares() for part, view in share.views.items()}

    def sync() -> None:
        tensors = ((part.name, view.reshape(part.whole_shape)) for part, view in views.items())
        send_in_fresh_buckets(actor.engine, tensors, skip_draft=True)

    return [seconds(sync) for _ in range(1 + REPEATS)][1:]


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
    rounds = [handover(loop, 1000 + index) for index in range(REPEATS)]
    for phase in rounds[0]:
        show(f"ours: {phase}", [times[phase] for times in rounds])
    show("ours: all of these", [sum(times.values()) for times in rounds])
    loop.job.release_engines()
    loop.job.wake_trainers()
    show("ours: optimizer step", in_trainer(loop, streamed_steps))
    if in_trainer(loop, lambda actor: actor.trainer.actor.optimizer.adam.adam_state.on_host):
        show("usual: optimizer step on the CPU", in_trainer(loop, steps_on_the_cpu))
    in_trainer(loop, lambda actor: actor.trainer.actor.gradients.leave())
    loop.job.resume_engine_weights()
    show("usual: sync in fresh buckets", in_trainer(loop, stock_syncs))
    return in_trainer(loop, lambda actor: actor.trainer.actor.policy.flats[0].param_data.nbytes)


def main() -> None:
    config = parse_config(sys.argv[1:])
    if not shutil.which("nvidia-smi"):
        sys.exit("error: this benchmark needs a GPU, and nvidia-smi is missing.")
    try:
        with sampled_card_mib() as samples, started(config) as loop:
            assert loop is not None
            weight_bytes = measure(loop)
    finally:
        print(f"nvidia-smi saw at most {max(samples) * 2**20 / GIB:.2f} GiB in {len(samples)} samples.", flush=True)
    show("usual: a trainer's weights to the host and back", backups_by_memory_saver(weight_bytes))


if __name__ == "__main__":
    main()
