"""Takes a trainer's flat buffers off the card and puts them back. All views of them stay valid."""

from collections.abc import Sequence
from typing import Any

import torch

from slime.core.units import MIB, round_up
from slime.memory.process import settled_allocator_bytes
from slime.trainer.data_parallel import DataParallelPolicy
from slime.trainer.uplink import Uplink

_SEGMENT_ALIGNMENT = 2 * MIB  # of the memory that torch takes from the driver


class Droppable:
    """Buffers whose content nobody needs while they are away."""

    def __init__(self, flats: Sequence[torch.Tensor]) -> None:
        self._flats = flats

    @property
    def resident_bytes(self) -> int:
        return sum(flat.untyped_storage().nbytes() for flat in self._flats)

    def leave(self) -> None:
        for flat in self._flats:
            flat.untyped_storage().resize_(0)
        settled_allocator_bytes()

    def enter(self) -> None:
        if not self.resident_bytes:
            settled_allocator_bytes()  # release before acquire: cached blocks would add to the peak
            for flat in self._flats:
                # Torch would lend the end of the segment to a small tensor, which would keep all of it on the card.
                flat.untyped_storage().resize_(round_up(flat.nbytes, _SEGMENT_ALIGNMENT if flat.is_cuda else 1))


class SleepingWeights(Droppable):
    """Each trainer keeps on the host only the share that it steps, and gets the rest back from its peers.

    `enter` only takes their room. They are there after `fill`, which all trainers call together.
    """

    def __init__(self, policy: DataParallelPolicy, host_bytes: torch.Tensor, uplink: Uplink) -> None:
        super().__init__([flat.param_data for flat in policy.flats])
        self._policy, self._uplink = policy, uplink
        self._is_filled = True
        self._arrival: Any = None
        shares = [
            bucket.param_data.chunk(flat.data_parallel_world_size)[flat.data_parallel_group.rank()]
            for flat in policy.flats
            for bucket in flat.buckets
        ]
        lengths = [len(share) for share in shares]
        self._backups = list(zip(shares, host_bytes.view(shares[0].dtype)[: sum(lengths)].split(lengths), strict=True))

    def back_up(self) -> None:
        if self._is_filled:
            for share, backup in self._backups:
                backup.copy_(share)

    def backup_of(self, view: torch.Tensor) -> torch.Tensor:
        """`view` is flat, and lies in this trainer's share."""
        for share, backup in self._backups:
            start = int(view.storage_offset() - share.storage_offset())
            if view.untyped_storage() is share.untyped_storage() and 0 <= start < len(share):
                return backup[start : start + len(view)]
        raise ValueError("These weights are in another trainer's share.")

    def leave(self) -> None:
        self.back_up()
        if self._arrival:
            self._arrival.synchronize()
        self._is_filled, self._arrival = False, None
        super().leave()

    def begin_filling(self) -> None:
        self.enter()
        if not (self._is_filled or self._arrival):
            self._arrival = self._uplink.send(self._backups)

    def fill(self) -> None:
        if not self._is_filled:
            self.begin_filling()
            self._arrival.wait()
            self._policy.start_param_sync(force_sync=True)
            self._is_filled = True
