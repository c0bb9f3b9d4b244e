"""Splits a rank's shard into optimizer steps of packed micro-batches, and skips samples that cannot matter."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from megatron.core import parallel_state

from slime.algorithms.objectives import may_skip_zero_rewards, needs_masked_tokens
from slime.algorithms.responses import Responses
from slime.config import Config
from slime.config.layout import Shard
from slime.core.batch import Batch
from slime.core.collectives import from_all_ranks
from slime.data.image_batches import place_images
from slime.data.packing import PackedSequence, Sequences, pack
from slime.memory.sizes import draft_batch_budget
from slime.models import ModelSpec
from slime.models.layout import uses_sequence_parallel
from slime.trainer.process_group import max_over_ranks, sum_over_ranks


@dataclass(frozen=True)
class Step:
    micro_batches: list[PackedSequence]  # one without samples only keeps pace with other ranks
    divisor: int  # of the loss, summed over all shards
    total_weight: float  # of this shard's samples in that sum
    kept_weight: float  # of those that are in the micro-batches
    sample_weights: Sequence[float] = ()  # in that sum, of each of the shard's samples


def plan_steps(
    data: Batch, config: Config, spec: ModelSpec, whole_samples: bool = False, for_draft: bool = False
) -> list[Step]:
    """Return the optimizer steps of this rank's shard. All ranks call this.

    With `whole_samples`, every token counts as a response token. With `for_draft`, samples without a gradient stay as
    far as the draft can use them.
    """
    parallel, per_token = config.parallel, config.algorithm.calculate_per_token_loss
    pack_for_rank = functools.partial(
        pack,
        context=Shard(parallel_state.get_context_parallel_rank(), parallel.context_parallel_size),
        multiple=parallel.tensor_model_parallel_size if uses_sequence_parallel(parallel, spec) else 1,
    )
    sequences, responses = _sequences(data, config, spec, whole_samples), Responses(data["loss_masks"])
    sums = responses.sums(responses.mask)
    weights = (sums if per_token else sums / data["rollout_mask_sums"].clamp(min=1)).tolist()
    has_work = responses.lengths if needs_masked_tokens(config) else weights
    has_gradient = data["rewards"] if may_skip_zero_rewards(config) else has_work
    schedule, steps = iter(data["micro_batch_indices"]), []
    divisors = data["step_token_counts"] if per_token else _count_step_trajectories(data, sums.tolist())
    for count, divisor in zip(data["num_microbatches"], divisors, strict=True):
        planned = list(itertools.islice(schedule, count))
        samples = [sample for micro_batch in planned for sample in micro_batch if has_work[sample]]
        # One sample stays in any case, so that each step measures the train-rollout log-prob gap.
        needed = {sample for sample in samples if has_gradient[sample]} or set(samples[:1])
        if for_draft:
            needed = _topped_up(needed, samples, data, config, len(divisors))
        kept = ([sample for sample in micro_batch if sample in needed] for micro_batch in planned)
        micro_batches = [pack_for_rank(sequences, micro_batch) for micro_batch in kept if micro_batch]
        # Ranks that exchange tokens for their experts must run as many passes, and each step ends in a collective.
        passes = max_over_ranks(len(micro_batches)) if spec.num_experts else len(micro_batches)
        if missing := max(1, passes) - len(micro_batches):
            micro_batches += [replace(pack_for_rank(_filler(spec, sums.device), [0]), samples=[])] * missing
        total_weight, kept_weight = (sum(weights[sample] for sample in some) for some in (samples, needed))
        steps.append(Step(micro_batches, max(divisor, 1), total_weight, kept_weight, weights))
    return steps


def count_step_tokens(data: Batch, config: Config) -> list[int]:
    """Recompute the column `step_token_counts` after the masks have changed. All ranks call this."""
    responses = Responses(data["loss_masks"])
    counts = responses.sums(responses.mask).double().cpu()
    totals = sum_over_ranks(torch.stack([counts[samples].sum() for samples in _samples_by_step(data)]))
    return [round(total / config.parallel.trainers_per_shard) for total in totals]


def _count_step_trajectories(data: Batch, mask_sums: list[float]) -> list[int]:
    """Return each step's batch size, less its wholly masked trajectories. A trajectory may lie on several ranks."""
    own = [
        [(data["rollout_ids"][sample], mask_sums[sample]) for sample in samples] for samples in _samples_by_step(data)
    ]
    counts = []
    for size, *shards in zip(data["global_batch_sizes"], *from_all_ranks(own), strict=True):
        samples = list(itertools.chain(*shards))
        masked = {trajectory for trajectory, _ in samples} - {trajectory for trajectory, tokens in samples if tokens}
        counts.append(size - len(masked))
    return counts


def _samples_by_step(data: Batch) -> list[list[int]]:
    schedule = iter(data["micro_batch_indices"])
    return [list(itertools.chain(*itertools.islice(schedule, count))) for count in data["num_microbatches"]]


def _topped_up(needed: set[int], samples: list[int], data: Batch, config: Config, steps: int) -> set[int]:
    kept, lacking, budget = set(), config.draft.round_tokens / steps, draft_batch_budget(config) / steps
    for sample in sorted(samples, key=lambda sample: sample not in needed):
        if sample in needed or (lacking > 0 and budget > 0):
            kept.add(sample)
            lacking, budget = lacking - len(data["loss_masks"][sample]), budget - len(data["tokens"][sample])
    return kept


def _sequences(data: Batch, config: Config, spec: ModelSpec, whole_samples: bool) -> Sequences:
    tokens, masks, experts = data["tokens"], data["loss_masks"], data.get("rollout_routed_experts")
    images = place_images(data, spec.tower.tokens, spec.tower.patch_values) if spec.tower else None
    if whole_samples:  # packing drops each sample's last token, so each gets one more
        longer = [[torch.cat([item, item[-1:]]) for item in column] for column in (tokens, experts or [])]
        return Sequences(longer[0], list(map(torch.ones_like, tokens)), range(len(tokens)), longer[1] or None, images)
    masks = list(map(torch.ones_like, masks)) if needs_masked_tokens(config) else masks
    return Sequences(tokens, masks, data.get("group_indices") or range(len(masks)), experts, images)


def _filler(spec: ModelSpec, device: torch.device) -> Sequences:
    zeros = functools.partial(torch.zeros, dtype=torch.int64, device=device)
    return Sequences([zeros(2)], [zeros(1)], [0], [zeros(1, spec.num_layers, spec.router_top_k)])
