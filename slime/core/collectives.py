"""Python values between trainers. Needs no Megatron."""

from typing import TypeVar

import torch.distributed as dist

T = TypeVar("T")


def from_all_trainers(own: T) -> list[T]:
    """What each trainer has, by rank. It goes through the host."""
    found = [own] * (dist.get_world_size() if dist.is_initialized() else 1)
    if len(found) > 1:
        dist.all_gather_object(found, own)
    return found
