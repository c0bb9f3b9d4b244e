"""The forward and backward passes over micro-batches, under Megatron's schedule."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func

from slime.algorithms.policy_loss import ZERO_WITHOUT_GRADIENT, policy_loss_terms
from slime.backends.megatron_utils.compat import drop_gather_buffers
from slime.backends.megatron_utils.data_parallel import DataParallelPolicy
from slime.backends.megatron_utils.process_group import sum_over_trainers
from slime.backends.megatron_utils.steps import MicroBatch, Step
from slime.config import Config
from slime.config.sections import AlgorithmConfig

_GAP = "train_rollout_logprob_abs_diff"
# Trainers add these up by position, so each has all of them, whatever its samples.
_TERMS = ("loss", "pg_loss", "pg_clipfrac", "ppo_kl", "entropy_loss", "kl_loss", _GAP)

# Gets a micro-batch with its log-probs and entropy, on the last stage.
Finish = Callable[[MicroBatch, torch.Tensor, torch.Tensor], torch.Tensor]


def accumulate_gradients(policy: DataParallelPolicy, step: Step, config: Config) -> dict[str, float]:
    """Leaves the step's gradient, summed over the trainers, in the flat buffers. Returns the means of the terms."""
    # For each term, its weighted sum and the weight of the tokens that it was computed for.
    sums = policy.flats[0].grad_data.new_zeros(len(_TERMS), 2)

    def loss_of(micro_batch: MicroBatch, log_probs: torch.Tensor, entropy: torch.Tensor) -> torch.Tensor:
        terms = _terms(micro_batch, log_probs, entropy, config.algorithm)
        present = micro_batch.weights.sum()
        for name, values in terms.items():
            sums[_TERMS.index(name)] += torch.stack([values.detach() @ micro_batch.weights, present])
        return terms["loss"] @ micro_batch.weights

    policy.zero_grad_buffer()
    _run(policy, step.micro_batches, loss_of, forward_only=False)
    # Only the last stage has sums, and trainers that share a matrix have the same.
    once = sums.flatten().double().cpu() / config.parallel.tensor_model_parallel_size
    weight = once.new_tensor([step.total_weight / config.parallel.trainers_per_shard])
    *totals, whole = sum_over_trainers(torch.cat([once, weight]))
    means = dict.fromkeys(ZERO_WITHOUT_GRADIENT, 0.0)
    for name, total, covered in zip(_TERMS, totals[::2], totals[1::2], strict=True):
        if covered:
            means[name] = total if name in ZERO_WITHOUT_GRADIENT else total * whole / covered
    return means


@torch.no_grad()
def record_log_probs(policy: DataParallelPolicy, steps: Sequence[Step], field: str) -> None:
    """Sets that field of each micro-batch, on the last stage."""

    def record(micro_batch: MicroBatch, log_probs: torch.Tensor, _entropy: torch.Tensor) -> torch.Tensor:
        setattr(micro_batch, field, log_probs)
        return log_probs

    if steps:
        _run(policy, [item for step in steps for item in step.micro_batches], record, forward_only=True)


def _run(policy: DataParallelPolicy, micro_batches: Sequence[MicroBatch], finish: Finish, forward_only: bool) -> None:
    def forward(waiting: Iterator[MicroBatch], model: DataParallelPolicy) -> tuple[torch.Tensor, Callable]:
        micro_batch = next(waiting)
        output = model(micro_batch.row)
        return finish(micro_batch, *output) if policy.module.post_process else output, _as_megatron_loss

    get_forward_backward_func()(
        forward_step_func=forward,
        data_iterator=iter(micro_batches),
        model=policy,
        num_microbatches=len(micro_batches),
        seq_length=1,  # unused: stages tell each other the length of each row
        micro_batch_size=1,
        forward_only=forward_only,
    )
    drop_gather_buffers()


def _terms(
    micro_batch: MicroBatch, log_probs: torch.Tensor, entropy: torch.Tensor, algorithm: AlgorithmConfig
) -> dict[str, torch.Tensor]:
    old = log_probs.detach() if micro_batch.old_log_probs is None else micro_batch.old_log_probs
    terms = policy_loss_terms(algorithm, log_probs, entropy, old, micro_batch.advantages, micro_batch.ref_log_probs)
    if micro_batch.rollout_log_probs is not None:
        terms[_GAP] = (old - micro_batch.rollout_log_probs).abs()
    return terms


def _as_megatron_loss(loss: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    return loss, loss.new_ones((), dtype=torch.int), {}
