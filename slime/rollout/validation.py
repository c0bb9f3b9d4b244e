"""Validates samples before they are trained on, wherever they came from."""

import math
import reprlib
from argparse import Namespace
from typing import Any

from slime.core.errors import RunError
from slime.core.sample import SOURCE_NAME, Sample
from slime.rollout.groups import flatten
from slime.rollout.hooks import describe


def flaw_of(sample: Sample) -> str | None:
    if sample.index is None or sample.group_index is None:
        return "it has no index or no group_index"
    if sample.status is Sample.Status.ABORTED:
        return "it was aborted"
    length = sample.response_length
    if not 0 <= length < len(sample.tokens):
        return f"its {len(sample.tokens)} tokens are not a prompt and then a response of {length}"
    for name in ("loss_mask", "rollout_log_probs"):
        if (values := getattr(sample, name)) is not None and len(values) != length:
            return f"{name} has {len(values)} entries for a response_length of {length}"
    return None


def untrainable(origin: str, flaw: str, sample: Sample) -> RunError:
    return RunError(f"{origin} returned a sample that cannot be used: {flaw}. It is {describe(sample)}")


def check_groups(groups: Any, origin: str) -> None:
    is_nested = isinstance(groups, list | tuple) and all(isinstance(group, list | tuple) for group in groups)
    is_filled = is_nested and groups and all(group and all(map(flatten, group)) for group in groups)
    if not is_filled or not all(isinstance(sample, Sample) for sample in flatten(groups)):
        raise RunError(f"{origin} must give a list of groups, each a list of samples, not {reprlib.repr(groups)}.")


def trajectory_of(
    result: Any, source: Sample, origin: str, is_trained: bool = True, may_be_aborted: bool = True
) -> list[Sample]:
    """Check what a plugin made of one sample, and return it as a list. `source` has the ids of that sample."""
    samples = result if isinstance(result, list) else [result]
    if not samples or not all(isinstance(sample, Sample) for sample in samples):
        raise RunError(f"{origin} must return a Sample or a list of them, not {reprlib.repr(result)}.")
    if len(samples) > 1 and (samples[0].rollout_id is None or len({sample.rollout_id for sample in samples}) > 1):
        raise RunError(f"{origin} returned several samples. Give them one rollout_id, such as the first one's index.")
    for sample in samples:
        sample.index = source.index if sample.index is None else sample.index
        sample.group_index = source.group_index if sample.group_index is None else sample.group_index
        if name := (source.metadata or {}).get(SOURCE_NAME):
            sample.metadata = {} if sample.metadata is None else sample.metadata
            sample.metadata.setdefault(SOURCE_NAME, name)
        is_excused = not is_trained or (may_be_aborted and sample.status is Sample.Status.ABORTED)
        if not is_excused and (flaw := flaw_of(sample)):
            raise untrainable(origin, flaw, sample)
    return samples


def check_reward_of(sample: Sample, args: Namespace, origin: str) -> None:
    """Check that a sample's reward is usable. With a plugin that post-processes rewards, any value is."""
    if not getattr(args, "custom_reward_post_process_path", None):
        reward_value(sample, sample.source_args(args).reward_key, origin)


def reward_value(sample: Sample, reward_key: str | None, origin: str) -> float:
    reward: Any = sample.reward
    if isinstance(reward, dict):
        if reward_key not in reward:
            keys = ", ".join(map(str, reward))
            raise RunError(f"{origin} gave a dict with the keys {keys}. Name one of them with --reward-key.")
        reward = reward[reward_key]
    elif reward_key and reward is not None:
        raise RunError(f"{origin} gave {reprlib.repr(reward)}, not a dict. Leave --reward-key {reward_key} out.")
    if (number := finite(reward)) is None:
        raise RunError(f"{origin} must give a finite number, but gave {reprlib.repr(reward)} to {describe(sample)}")
    return number


def finite_list(values: Any, origin: str, count: int | None = None) -> list[float]:
    values = values.tolist() if hasattr(values, "tolist") else values
    is_list = isinstance(values, list | tuple)
    numbers = [number for value in values if (number := finite(value)) is not None] if is_list else []
    if not numbers or len(numbers) != len(values) or count not in (None, len(numbers)):
        raise RunError(f"{origin} must give a finite number for each sample, not {reprlib.repr(values)}.")
    return numbers


def finite(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None  # unlike `float`, `isfinite` refuses text
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
