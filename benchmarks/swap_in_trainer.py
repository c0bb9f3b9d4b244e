"""The parts of `benchmarks.swap` that run in a trainer's process. Each takes the actor."""

from typing import Any

import torch

from benchmarks.runs import seconds
from benchmarks.shards import DEVICE, random_shard
from benchmarks.stock_sync import send_in_fresh_buckets
from slime.core.units import GIB
from slime.trainer.passes import first_outputs
from slime.trainer.round_log import RoundLog
from slime.trainer.shard import open_shard
from slime.trainer.steps import plan_steps

SAMPLES = 4


def traffic_in_training(actor: Any) -> float:
    """Time the reference's pass with all H2D copies, and the gradients' allocation and release, less a bare pass."""
    trainer, spec = actor.trainer, actor._sources.spec
    config = actor._config.updated(
        rollout_batch_size=1, n_samples_per_prompt=SAMPLES, global_batch_size=SAMPLES, num_steps_per_rollout=1
    )
    learner, length = trainer.actor, config.training.max_tokens_per_gpu or config.rollout.rollout_max_response_len
    data = open_shard(random_shard(config, spec, length // 2, length - length // 2), config, spec)
    steps = plan_steps(data, config, spec)

    def with_traffic() -> None:
        trainer.add_frozen_log_probs(data, steps, RoundLog(config, actor._sources, 0))
        learner.gradients.allocate()
        learner.policy.zero_grad_buffer()
        learner.gradients.release()

    total = seconds(with_traffic)
    return total - sum(seconds(lambda: first_outputs(learner.policy, steps, data)) for _ in trainer.frozen)


def streamed_steps(actor: Any) -> list[float]:
    learner = actor.trainer.actor
    learner.gradients.allocate()
    learner.policy.flats[0].grad_data.fill_(1e-6)
    return [seconds(learner.optimizer.step) for _ in range(3)]


def bare_copies(actor: Any) -> list[float]:
    """Time copying the optimizer's state both ways at once, with no compute. This spoils its state."""
    state = actor.trainer.actor.optimizer.adam.adam_state.flat.values()
    chunks = [chunk for flat in state for chunk in flat.view(torch.uint8).split(GIB)]
    up, down = torch.zeros(2, max(map(len, chunks)), dtype=torch.uint8, device=DEVICE)
    accelerator = torch.get_device_module(DEVICE)
    streams = accelerator.Stream(), accelerator.Stream()

    def both_ways() -> None:
        for chunk, other in zip(chunks, reversed(chunks), strict=True):
            with accelerator.stream(streams[0]):
                up[: len(chunk)].copy_(chunk, non_blocking=True)
            with accelerator.stream(streams[1]):
                other.copy_(down[: len(other)], non_blocking=True)

    return [seconds(both_ways) for _ in range(2)]


def steps_on_the_cpu(actor: Any) -> list[float]:
    """Time a CPU optimizer step: gradients go to the host, fused AdamW runs on all cores, and weights go back.

    The moments are the real ones. One slice of float32 masters stands in for all, which favours this side.
    """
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
    actor.trainer.actor.gradients.release()
    return times


def stock_syncs(actor: Any) -> list[float]:
    views = {part: view for shard in actor.trainer.weight_shards() for part, view in shard.views.items()}

    def sync() -> None:
        tensors = ((part.name, view.reshape(part.whole_shape)) for part, view in views.items())
        send_in_fresh_buckets(actor.engine, tensors, skip_draft=True)

    return [seconds(sync) for _ in range(6)][1:]
