"""The forward and backward passes of one optimizer step, under Megatron's schedule."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from megatron.core.pipeline_parallel import get_forward_backward_func

from slime.algorithms.policy_loss import ZERO_WITHOUT_GRADIENT, policy_loss_terms
from slime.backends.megatron_utils.model import DataParallelPolicy
from slime.backends.megatron_utils.process_group import sum_over_trainers
from slime.backends.megatron_utils.steps import MicroBatch, Step
from slime.config.sections import AlgorithmConfig

_GAP = "train_rollout_logprob_abs_diff"
# Trainers add these up by position, so each has all of them, whatever its samples.
_TERMS = ("loss", "pg_loss", "pg_clipfrac", "ppo_kl", "entropy_loss", "kl_loss", _GAP)


def accumulate_gradients(policy: DataParallelPolicy, step: Step, algorithm: AlgorithmConfig) -> dict[str, float]:
    """Leaves the step's gradient, summed over the trainers, in the flat buffer. Returns the means of the terms."""
    # For each term, its weighted sum and the weight of the tokens that it was computed for.
    sums = policy.flat.grad_data.new_zeros(len(_TERMS), 2)

    def forward(micro_batches: Iterator[MicroBatch], model: DataParallelPolicy) -> tuple[torch.Tensor, Callable]:
        micro_batch = next(micro_batches)
        log_probs, entropy = model(micro_batch.row)
        terms = _terms(micro_batch, log_probs, entropy, algorithm)
        present = micro_batch.weights.sum()
        for name, values in terms.items():
            sums[_TERMS.index(name)] += torch.stack([values.detach() @ micro_batch.weights, present])
        return terms["loss"] @ micro_batch.weights, _as_megatron_loss

    policy.zero_grad_buffer()
    if step.micro_batches:
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(step.micro_batches),
            model=policy,
            num_microbatches=len(step.micro_batches),
            seq_length=None,
            micro_batch_size=1,
        )
    else:
        policy.finish_grad_sync()
    *totals, whole = sum_over_trainers(torch.cat([sums.flatten(), sums.new_tensor([step.total_weight])]))
    means = dict.fromkeys(ZERO_WITHOUT_GRADIENT, 0.0)
    for name, total, covered in zip(_TERMS, totals[::2], totals[1::2], strict=True):
        if covered:
            means[name] = total if name in ZERO_WITHOUT_GRADIENT else total * whole / covered
    return means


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
