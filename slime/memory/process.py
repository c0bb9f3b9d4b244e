"""A process tidies up its own memory, so that a reading of it means something."""

import torch

from slime.memory.heap import trim_heap


def settled_allocator_bytes() -> int:
    """Gives cached memory back to the driver and the system, and returns the card memory that torch has handed out."""
    trim_heap()
    if not torch.cuda.is_initialized():
        return 0
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_allocated()
