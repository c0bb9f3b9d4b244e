"""Takes a trainer's flat buffers off the card and puts them back. All views of them stay valid."""

import torch
import torch.distributed as dist

from slime.core.units import MIB, round_up
from slime.memory.process import settled_allocator_bytes

_SEGMENT_ALIGNMENT = 2 * MIB  # of the memory that torch takes from the driver


class Droppable:
    """A buffer whose content nobody needs while it is away."""

    def __init__(self, flat: torch.Tensor) -> None:
        self._flat, self._storage = flat, flat.untyped_storage()

    @property
    def resident_bytes(self) -> int:
        return self._storage.nbytes()

    def leave(self) -> None:
        self._storage.resize_(0)
        settled_allocator_bytes()

    def enter(self) -> None:
        if not self.resident_bytes:
            settled_allocator_bytes()  # release before acquire: cached blocks would add to the peak
            # Torch would lend the end of the segment to a small tensor, which would keep all of it on the card.
            self._storage.resize_(round_up(self._flat.nbytes, _SEGMENT_ALIGNMENT if self._flat.is_cuda else 1))


class SleepingWeights(Droppable):
    """The trainers' weights are all the same, so each keeps only its share on the host and gets the rest back."""

    def __init__(self, flat: torch.Tensor, host_bytes: torch.Tensor, group: dist.ProcessGroup) -> None:
        super().__init__(flat)
        self._group, self._share = group, flat.chunk(group.size())[group.rank()]
        self._backup = host_bytes[: self._share.nbytes].view(flat.dtype)

    def leave(self) -> None:
        if self.resident_bytes:
            self._backup.copy_(self._share)
            super().leave()

    def enter(self) -> None:
        if not self.resident_bytes:
            super().enter()
            self._share.copy_(self._backup, non_blocking=True)
            if self._group.size() > 1:
                dist.all_gather_into_tensor(self._flat, self._share, group=self._group)
