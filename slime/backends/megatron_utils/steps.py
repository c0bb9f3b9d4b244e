"""Turns a trainer's shard into optimizer steps of packed micro-batches, with all that the loss needs."""

import functools
import itertools
from dataclasses import dataclass

import torch
from megatron.core import parallel_state

from slime.algorithms.policy_loss import has_gradient
from slime.backends.megatron_utils.packing import PackedRow, Sequences, pack
from slime.backends.megatron_utils.process_group import most_of_trainers
from slime.config import Config, ModelShape
from slime.config.layout import Cut, splits_sequences
from slime.core.batch import Batch
from slime.core.errors import RunError

_UNUSABLE_COLUMNS = {
    "multimodal_train_inputs": "this model reads only text",
    "rollout_top_p_token_ids": "the trainer takes log-probs over the whole vocabulary",
    "teacher_log_probs": "distillation is not built",
}


@dataclass
class MicroBatch:
    """Each tensor has one entry for each trained token."""

    row: PackedRow
    advantages: torch.Tensor
    weights: torch.Tensor  # in the mean that is the step's loss
    rollout_log_probs: torch.Tensor | None
    old_log_probs: torch.Tensor | None = None
    ref_log_probs: torch.Tensor | None = None


@dataclass(frozen=True)
class Step:
    micro_batches: list[MicroBatch]
    total_weight: float  # of all this trainer's samples, those that were left out too


def prepare_steps(batch: Batch, config: Config, shape: ModelShape, device: torch.device) -> list[Step]:
    """All trainers call this."""
    _check_usable(batch, shape.vocab_size)
    algorithm, parallel, masks, advantages = config.algorithm, config.parallel, batch["loss_masks"], batch["rewards"]
    experts = _replayed_experts(batch, shape, config.training.use_rollout_routing_replay)
    sequences = Sequences(batch["tokens"], masks, batch.get("group_indices") or range(len(masks)), experts)
    packed = functools.partial(
        pack,
        context=Cut(parallel_state.get_context_parallel_rank(), parallel.context_parallel_size),
        multiple=parallel.tensor_model_parallel_size if splits_sequences(parallel, shape) else 1,
    )
    mask_sums = torch.stack([mask.sum() for mask in masks]).tolist() if masks else []
    trajectory_sums = batch["rollout_mask_sums"].tolist()
    schedule, steps = iter(batch["micro_batch_indices"]), []
    for count, size, token_count in zip(
        batch["num_microbatches"], batch["global_batch_sizes"], batch["step_token_counts"], strict=True
    ):
        planned = list(itertools.islice(schedule, count))
        weights = {
            sample: 1 / (token_count if algorithm.calculate_per_token_loss else size * max(trajectory_sums[sample], 1))
            for samples in planned
            for sample in samples
            if mask_sums[sample]
        }
        # One sample stays in any case, so that each step measures the gap between trainer and engine.
        needed = {sample for sample in weights if has_gradient(algorithm, advantages[sample])} or list(weights)[:1]
        kept = ([sample for sample in samples if sample in needed] for samples in planned)
        micro_batches = [_micro_batch(packed(sequences, samples), batch, weights) for samples in kept if samples]
        # Trainers that exchange tokens for their experts must run as many passes, and each step ends in a collective.
        passes = max(1, most_of_trainers(len(micro_batches)) if shape.num_experts else len(micro_batches))
        for _ in range(passes - len(micro_batches)):
            nothing = torch.zeros(0, device=device)
            micro_batches.append(MicroBatch(packed(_filler(shape, device), [0]), nothing, nothing, None))
        steps.append(Step(micro_batches, sum(weight * mask_sums[sample] for sample, weight in weights.items())))
    return steps


def _micro_batch(row: PackedRow, batch: Batch, weights: dict[int, float]) -> MicroBatch:
    masks, device = batch["loss_masks"], row.tokens.device
    lengths = torch.tensor([len(masks[sample]) for sample in row.samples])
    per_sample = torch.tensor([(batch["rewards"][sample], weights[sample]) for sample in row.samples])
    advantages, token_weights = per_sample.repeat_interleave(lengths, 0).to(device)[row.trained].unbind(1)
    sampled = row.pick(batch["rollout_log_probs"]) if "rollout_log_probs" in batch else None
    return MicroBatch(row, advantages, token_weights * row.pick(masks), sampled)


def _filler(shape: ModelShape, device: torch.device) -> Sequences:
    """A sample with nothing to train on."""
    zeros = functools.partial(torch.zeros, dtype=torch.int64, device=device)
    return Sequences([zeros(2)], [zeros(1)], [0], [zeros(1, shape.num_layers, shape.moe_router_topk)])


def _replayed_experts(batch: Batch, shape: ModelShape, is_wanted: bool) -> list[torch.Tensor] | None:
    experts = batch.get("rollout_routed_experts")
    if experts and not is_wanted:
        mend = "Add --use-rollout-routing-replay" if shape.num_experts else "This model has no experts: leave it unset"
        raise RunError(f"The samples have rollout_routed_experts, which this run would not use. {mend}.")
    if is_wanted and experts is None:
        raise RunError(
            "--use-rollout-routing-replay needs Sample.rollout_routed_experts, and the samples have none. "
            "A generate function must ask the engine for return_routed_experts, and a dump must be of such a run."
        )
    expected = shape.num_layers, shape.moe_router_topk
    for chosen in experts or ():
        if chosen.shape[1:] != expected or ((chosen < 0) | (chosen >= shape.num_experts)).any():
            raise RunError(
                f"A sample's rollout_routed_experts are not, for each token, {list(expected)} ids below "
                f"{shape.num_experts}. Use samples that this model generated."
            )
    return experts


def _check_usable(batch: Batch, vocab_size: int) -> None:
    for column, reason in _UNUSABLE_COLUMNS.items():
        if any(value is not None and len(value) for value in batch.get(column, ())):
            raise RunError(f"The samples have {column}, but {reason}. Leave that field of Sample unset.")
    if batch["tokens"]:  # on a card, a bad index would end in an assertion that names nothing
        low, high = map(int, torch.cat(batch["tokens"]).aminmax())
        if low < 0 or high >= vocab_size:
            raise RunError(
                f"A sample has the token {low if low < 0 else high}, and the model has {vocab_size}. "
                "Use samples that were made with this model's tokenizer."
            )
