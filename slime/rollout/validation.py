"""What a sample must be like before it is trained on, wherever it came from."""

import math
import reprlib
from typing import Any

from slime.core.errors import RunError
from slime.core.sample import Sample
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


def trajectory_of(result: Any, source: Sample, origin: str) -> list[Sample]:
    """Checks what a generate function returned. `source` has the ids of the sample that it was given."""
    samples = result if isinstance(result, list) else [result]
    if not samples or not all(isinstance(sample, Sample) for sample in samples):
        raise RunError(f"{origin} must return a Sample or a list of them, not {reprlib.repr(result)}.")
    if len(samples) > 1 and (samples[0].rollout_id is None or len({sample.rollout_id for sample in samples}) > 1):
        raise RunError(f"{origin} returned several samples. Give them one rollout_id, such as the first one's index.")
    for sample in samples:
        sample.index = source.index if sample.index is None else sample.index
        sample.group_index = source.group_index if sample.group_index is None else sample.group_index
        if flaw := flaw_of(sample):
            raise RunError(f"{origin} returned a sample that cannot be trained on: {flaw}. It is {describe(sample)}")
    return samples


def reward_value(sample: Sample, reward_key: str | None, origin: str) -> float:
    reward: Any = sample.reward
    if isinstance(reward, dict):
        if reward_key not in reward:
            keys = ", ".join(map(str, reward))
            raise RunError(f"{origin} gave a dict with the keys {keys}. Name one of them with --reward-key.")
        reward = reward[reward_key]
    elif reward_key and reward is not None:
        raise RunError(f"{origin} gave {reprlib.repr(reward)}, not a dict. Leave --reward-key {reward_key} out.")
    if (number := _finite(reward)) is None:
        raise RunError(f"{origin} must give a finite number, but gave {reprlib.repr(reward)} to {describe(sample)}")
    return number


def _finite(value: Any) -> float | None:
    try:
        return float(value) if math.isfinite(value) else None  # unlike `float`, `isfinite` refuses text
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return None
