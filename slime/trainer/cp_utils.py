"""THUDM/slime's helpers for context parallelism. Plugins always see whole responses here, so there is nothing to do."""

from typing import Any, TypeVar

T = TypeVar("T")


def all_gather_with_cp(tensor: T, total_length: int, response_length: int, *_: Any, **__: Any) -> T:
    return tensor


def slice_log_prob_with_cp(log_prob: T, total_length: int, response_length: int, *_: Any, **__: Any) -> T:
    return log_prob
