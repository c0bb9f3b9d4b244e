"""What a dynamic filter says of a group."""

from dataclasses import dataclass


@dataclass
class DynamicFilterOutput:
    keep: bool
    reason: str | None = None  # names the metric that counts the drops
    keep_when_insufficient: bool = False  # rather than take more prompts
