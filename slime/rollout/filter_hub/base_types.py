"""The result of a dynamic sampling filter, and how a rollout function reads it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass
class DynamicFilterOutput:
    keep: bool
    reason: str | None = None  # names the metric that counts the drops
    keep_when_insufficient: bool = False  # rather than take more prompts


def call_dynamic_filter(fn: Callable[..., Any] | None, *args: Any, **kwargs: Any) -> DynamicFilterOutput:
    """Call a filter, which may return a plain truth value. Without one, the group is kept."""
    result = fn(*args, **kwargs) if fn else True
    return result if isinstance(result, DynamicFilterOutput) else DynamicFilterOutput(bool(result))


def should_drop_dynamic_filter_output(
    output: DynamicFilterOutput, *, remaining_batch_size: int, target_data_size: int
) -> bool:
    return not (output.keep or (output.keep_when_insufficient and remaining_batch_size <= target_data_size))
