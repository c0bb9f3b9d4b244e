"""Turns a round's samples into the columns of `slime.core.batch`."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from slime.core.batch import COLUMNS, Batch
from slime.core.errors import RunError
from slime.core.sample import Sample

SampleArrays = dict[str, np.ndarray]

_OPTIONAL_ARRAYS = (
    "rollout_log_probs",
    "teacher_log_probs",
    "rollout_top_p_token_ids",
    "rollout_top_p_token_offsets",
    "rollout_routed_experts",
)
_FIELD_OF_COLUMN = {"tokens": "tokens", "loss_masks": "loss_mask"} | {name: name for name in _OPTIONAL_ARRAYS}


def tensorize(sample: Sample) -> SampleArrays:
    """Check a sample's per-token fields and convert them to arrays. It is slow, so call it while others generate."""
    arrays = {}
    for column, field in _FIELD_OF_COLUMN.items():
        if (value := getattr(sample, field)) is not None:
            try:
                arrays[column] = COLUMNS[column].to_array(value)
            except ValueError as error:
                raise _bad_sample(sample, f"has an unusable {field}: {error}") from error
    _check_lengths(sample, arrays)
    if "loss_masks" not in arrays:
        arrays["loss_masks"] = np.ones(sample.response_length, COLUMNS["loss_masks"].wire)
    return arrays


def build_train_data(
    samples: Sequence[Sample], arrays: Sequence[SampleArrays], raw_rewards: Sequence[Any], rewards: Sequence[float]
) -> Batch:
    """Build the columns of a whole round. `arrays` holds what `tensorize` gave for each sample."""
    for name, values in ("converted samples", arrays), ("raw rewards", raw_rewards), ("rewards", rewards):
        if len(values) != len(samples):
            raise RunError(f"The round has {len(samples)} samples but {len(values)} {name}. Give one for each.")
    masks = [
        np.zeros_like(converted["loss_masks"]) if sample.remove_sample else converted["loss_masks"]
        for sample, converted in zip(samples, arrays, strict=True)
    ]
    trajectories = _trajectory_ids(samples)
    mask_sums: Counter[int] = Counter()
    for trajectory, mask in zip(trajectories, masks, strict=True):
        mask_sums[trajectory] += int(mask.sum())
    metadata = [sample.metadata or {} for sample in samples]
    data: Batch = {
        "tokens": [converted["tokens"] for converted in arrays],
        "loss_masks": masks,
        "response_lengths": [int(sample.response_length) for sample in samples],
        "total_lengths": [len(converted["tokens"]) for converted in arrays],
        "truncated": [int(sample.status is Sample.Status.TRUNCATED) for sample in samples],
        "sample_indices": [sample.index for sample in samples],
        "group_indices": [sample.group_index for sample in samples],
        "rollout_ids": trajectories,
        "rollout_mask_sums": np.array([mask_sums[trajectory] for trajectory in trajectories], np.float32),
        "rewards": [float(reward) for reward in rewards],
        "raw_reward": [entry.get("raw_reward", raw) for entry, raw in zip(metadata, raw_rewards, strict=True)],
    }
    for name in _OPTIONAL_ARRAYS:
        if any(name in converted for converted in arrays):
            data[name] = [_required(name, sample, converted) for sample, converted in zip(samples, arrays, strict=True)]
    optional = {
        "round_number": [entry.get("round_number") for entry in metadata],
        "multimodal_train_inputs": [sample.multimodal_train_inputs for sample in samples],
        "train_metadata": [sample.train_metadata for sample in samples],
    }
    data |= {name: values for name, values in optional.items() if any(value is not None for value in values)}
    if any("source_name" in entry for entry in metadata):
        data["source_names"] = [entry.get("source_name", "unknown") for entry in metadata]
    return data


def _check_lengths(sample: Sample, arrays: SampleArrays) -> None:
    total, response = len(arrays.get("tokens", ())), sample.response_length
    if not isinstance(response, int | np.integer) or not 0 <= response < total:
        raise _bad_sample(
            sample,
            f"has {total} tokens and a response_length of {response!r}, "
            "but tokens must hold a prompt of at least one token and then the response",
        )
    expected = {
        "loss_masks": (response, "one per response token"),
        "rollout_log_probs": (response, "one per response token"),
        "teacher_log_probs": (response, "one per response token"),
        "rollout_top_p_token_offsets": (response + 1, "one more than its response tokens"),
        "rollout_routed_experts": (total - 1, "one per token but the last"),
    }
    for column, (count, rule) in expected.items():
        if column in arrays and len(arrays[column]) != count:
            field = _FIELD_OF_COLUMN[column]
            raise _bad_sample(sample, f"has {len(arrays[column])} entries in {field} and needs {count}, {rule}")
    ids, offsets = arrays.get("rollout_top_p_token_ids"), arrays.get("rollout_top_p_token_offsets")
    if ids is None and offsets is None:
        return
    if ids is None or offsets is None or offsets[0] != 0 or offsets[-1] != len(ids) or (np.diff(offsets) < 0).any():
        raise _bad_sample(
            sample, "needs rollout_top_p_token_offsets that rise from 0 to the length of rollout_top_p_token_ids"
        )


def _required(name: str, sample: Sample, converted: SampleArrays) -> np.ndarray:
    if name in converted:
        return converted[name]
    if not sample.response_length and name != "rollout_routed_experts":  # nothing is missing from an empty response
        return COLUMNS[name].to_array([0] if name == "rollout_top_p_token_offsets" else [])
    raise _bad_sample(sample, f"has no {name}, though others of its round have: all need it, or none")


def _trajectory_ids(samples: Sequence[Sample]) -> list[int]:
    taken = {sample.rollout_id for sample in samples}
    unused = (number for number in itertools.count() if number not in taken)
    return [next(unused) if sample.rollout_id is None else sample.rollout_id for sample in samples]


def _bad_sample(sample: Sample, fault: str) -> RunError:
    return RunError(f"Sample {sample.index} (group {sample.group_index}) {fault}. Fix the function that made it.")
