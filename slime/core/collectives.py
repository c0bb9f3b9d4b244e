"""Collectives on Python objects among the training ranks. Needs no Megatron."""

from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


def from_all_ranks(own: T) -> list[T]:
    """All-gather a Python object through the CPU, and return each rank's value in rank order."""
    found = [own] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(found) > 1:
        dist.all_gather_object(found, own)
    return found
