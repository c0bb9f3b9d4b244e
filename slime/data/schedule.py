"""Splits a round into optimizer steps and micro-batches, and assigns those to the data-parallel ranks."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from slime.config import Config
from slime.core.batch import COLUMNS, IMAGES, Batch, Layout
from slime.core.errors import RunError
from slime.data.balance import balanced_parts
from slime.data.micro_batches import MicroBatch, SampleSizes, pack_by_tokens, split_to_multiple

_REQUIRED = ("tokens", "loss_masks", "response_lengths", "rollout_ids")


def split_round(train_data: Batch, config: Config, flops: Callable[[int], int]) -> list[Batch]:
    """Return a shard for each data-parallel rank. `flops` gives a forward pass's cost for a sequence's length."""
    _check_columns(train_data)
    training, dp_size = config.training, config.data_parallel_size
    if config.reads_images and IMAGES in train_data:
        from slime.data.image_batches import share_images  # the driver imports this module, and no torch

        train_data = train_data | {IMAGES: share_images(train_data[IMAGES])}
    sizes = _sample_sizes(train_data, config, functools.cache(flops))
    steps = _cut_into_steps(train_data["rollout_ids"], training.global_batch_size, dp_size)
    plans = [_plan_step(step, sizes, config) for step in steps]
    mask_sums = [int(COLUMNS["loss_masks"].to_array(mask).sum()) for mask in train_data["loss_masks"]]
    token_counts = [sum(mask_sums[sample] for sample in step) for step in steps]
    columns = {name: _as_sent(name, values) for name, values in train_data.items()}
    shards = []
    for rank in range(dp_size):
        batches = [batch for plan in plans for batch in plan[rank]]
        partition = [sample for batch in batches for sample in batch]
        local = itertools.count()
        shards.append(
            {name: _take(name, values, partition, len(sizes.tokens)) for name, values in columns.items()}
            | {
                "total_lengths": list(sizes.tokens),
                "partition": partition,
                "micro_batch_indices": [[next(local) for _ in batch] for batch in batches],
                "num_microbatches": [len(plan[rank]) for plan in plans],
                "global_batch_sizes": [training.global_batch_size] * len(steps),
                "step_token_counts": list(token_counts),
            }
        )
    return shards


def _check_columns(train_data: Batch) -> None:
    if missing := [name for name in _REQUIRED if name not in train_data]:
        raise RunError(f"The round lacks {', '.join(missing)}. Fix the function that made it.")
    count = len(train_data["tokens"])
    for name in COLUMNS.keys() & train_data.keys():
        if COLUMNS[name].layout is Layout.SCHEDULE:
            raise RunError(f"The round has a column {name}, which the schedule would overwrite. Rename it.")
        if _length(train_data[name]) != count:
            raise RunError(f"The column {name} must have one entry for each of the round's {count} samples.")
    for name in train_data.keys() & {"loss_masks", "rollout_log_probs", "teacher_log_probs"}:
        for tokens, length, values in zip(
            *(train_data[key] for key in ("tokens", "response_lengths", name)), strict=True
        ):
            if not len(values) == length < len(tokens):
                raise RunError(
                    f"A sample of {len(tokens)} tokens has a response of {length}, and {len(values)} entries in "
                    f"{name}. It needs a prompt, and one entry for each token of the response."
                )


def _sample_sizes(train_data: Batch, config: Config, flops: Callable[[int], int]) -> SampleSizes:
    tokens = [len(sample) for sample in train_data["tokens"]]
    prompts = [total - int(response) for total, response in zip(tokens, train_data["response_lengths"], strict=True)]
    # A custom loss gets whole samples, and that plugin may change any token.
    plugins = config.trainer_plugins
    is_plain = plugins.custom_loss_function_path or plugins.rollout_data_postprocess_path
    return SampleSizes(
        tokens=tokens,
        prompts=range(len(tokens)) if is_plain else _prompt_keys(train_data, prompts, config),
        prompt_tokens=prompts,
        flops=[flops(length) for length in tokens],
        prompt_flops=[flops(length) for length in prompts],
    )


def _prompt_keys(train_data: Batch, lengths: list[int], config: Config) -> list[Hashable]:
    """Return a key for each sample, equal for those that can share their prompt in a packed sequence."""
    groups = _as_list(train_data.get("group_indices", [None] * len(lengths)))
    names = [name for name in ("tokens", "rollout_routed_experts") if name in train_data]
    images = train_data.get(IMAGES) if config.reads_images else None

    def key(sample: int, length: int) -> Hashable:
        arrays = (COLUMNS[name].to_array(train_data[name][sample][: length - 1]) for name in names)
        own_images = tuple(map(id, images[sample]["pixel_values"])) if images and images[sample] else ()
        return groups[sample], length, own_images, *(hash(array.tobytes()) for array in arrays)

    return [sample if groups[sample] is None or size < 2 else key(sample, size) for sample, size in enumerate(lengths)]


def _cut_into_steps(trajectory_ids: Sequence[int], step_size: int, dp_size: int) -> list[list[int]]:
    """Split the samples into optimizer steps, leaving out the trajectories after the last full step."""
    samples_of: dict[int, list[int]] = {}
    for sample, trajectory in enumerate(_as_list(trajectory_ids)):
        samples_of.setdefault(trajectory, []).append(sample)
    trajectories = list(samples_of.values())
    if len(trajectories) < step_size:
        raise RunError(
            f"The round has {len(trajectories)} trajectories, and a step takes {step_size}. Lower --global-batch-size, "
            "or check that only samples of one trajectory share a Sample.rollout_id."
        )
    starts = range(0, len(trajectories) - step_size + 1, step_size)
    steps = [list(itertools.chain.from_iterable(trajectories[start : start + step_size])) for start in starts]
    if (fewest := min(map(len, steps))) < dp_size:
        raise RunError(f"A step of {fewest} samples cannot feed {dp_size} ranks. Raise --global-batch-size.")
    return steps


def _plan_step(step: list[int], sizes: SampleSizes, config: Config) -> list[list[MicroBatch]]:
    """Return each rank's micro-batches for one step."""
    training, dp_size = config.training, config.data_parallel_size
    if training.use_dynamic_batch_size:
        assert training.max_tokens_per_gpu is not None
        batches = pack_by_tokens(
            step, sizes, training.max_tokens_per_gpu * config.parallel.context_parallel_size, dp_size
        )
    else:
        size = training.micro_batch_size
        batches = [step[start : start + size] for start in range(0, len(step), size)]
    batches = [sorted(batch) for batch in split_to_multiple(batches, sizes, dp_size)]
    if config.reads_images:  # a group's micro-batches stay together, so that one rank gets its images, and only once
        batches.sort(key=lambda batch: batch[0] if batch else len(sizes.tokens))
    if training.balance_data:
        parts = balanced_parts([sizes.work(batch) for batch in batches], dp_size)
        return [[batches[index] for index in (sorted(part) if config.reads_images else part)] for part in parts]
    if config.reads_images:
        count = len(batches) // dp_size
        return [batches[rank * count : (rank + 1) * count] for rank in range(dp_size)]
    return [batches[rank::dp_size] for rank in range(dp_size)]


def _as_sent(name: str, values: Any) -> Any:
    is_listed = name in COLUMNS and COLUMNS[name].layout in (Layout.VALUES, Layout.WHOLE_ROUND)
    return _as_list(values) if is_listed else values


def _take(name: str, values: Any, partition: list[int], count: int) -> Any:
    """Return a rank's shard of a column. A plugin's column is split if it has an entry per sample, else sent whole."""
    if (name in COLUMNS and COLUMNS[name].layout is Layout.WHOLE_ROUND) or _length(values) != count:
        return values
    return [values[sample] for sample in partition] if isinstance(values, list | tuple) else values[partition]


def _length(values: Any) -> int | None:
    return len(values) if isinstance(values, list | tuple) or getattr(values, "ndim", 0) > 0 else None


def _as_list(values: Any) -> list[Any]:
    if isinstance(values, list):
        return values
    return list(values) if isinstance(values, tuple) else values.tolist()
