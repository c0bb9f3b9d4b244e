"""The result type of a dynamic sampling filter."""

from dataclasses import dataclass


@dataclass
class DynamicFilterOutput:
    keep: bool
    reason: str | None = None  # names the metric that counts the drops
    keep_when_insufficient: bool = False  # rather than take more prompts
