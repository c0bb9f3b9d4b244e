"""Offloads a rank's flat buffers from the GPU and brings them back. All views of them stay valid."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from slime.core.units import MIB, round_up
from slime.memory.process import settled_allocator_bytes
from slime.trainer.data_parallel import DataParallelPolicy

_SEGMENT_ALIGNMENT = 2 * MIB  # of the memory that torch takes from the driver


class H2DStream:
    """A stream for host-to-device copies that overlap with compute. They finish in the order of their sending."""

    def __init__(self, device: torch.device) -> None:
        self._accelerator = torch.get_device_module(device)
        self.stream = self._accelerator.Stream()

    def send(self, copies: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Start the (destination, source) copies. Wait for the returned event before using or freeing a destination."""
        self.stream.wait_stream(self._accelerator.current_stream())  # earlier work may still use that memory
        with self._accelerator.stream(self.stream):
            for destination, source in copies:
                destination.copy_(source, non_blocking=True)
            (copy_event := self._accelerator.Event()).record()
        return copy_event


class ReleasableBuffers:
    """Buffers whose memory can be released and allocated again, without keeping their content."""

    def __init__(self, flats: Sequence[torch.Tensor]) -> None:
        self._flats = flats

    @property
    def resident_bytes(self) -> int:
        return sum(flat.untyped_storage().nbytes() for flat in self._flats)

    def release(self) -> None:
        for flat in self._flats:
            flat.untyped_storage().resize_(0)
        settled_allocator_bytes()

    def allocate(self) -> None:
        if not self.resident_bytes:
            settled_allocator_bytes()  # release before acquire: cached blocks would add to the peak
            for flat in self._flats:
                # Torch would lend the end of the segment to a small tensor, which would keep all of it on the GPU.
                flat.untyped_storage().resize_(round_up(flat.nbytes, _SEGMENT_ALIGNMENT if flat.is_cuda else 1))


class OffloadedWeights(ReleasableBuffers):
    """Weights that can be offloaded: each rank backs up only its optimizer shard, and all-gathers the rest.

    `allocate` only reserves their memory. They are valid after `onload`, which all ranks call together.
    """

    def __init__(self, policy: DataParallelPolicy, host_bytes: torch.Tensor, h2d_stream: H2DStream) -> None:
        super().__init__([flat.param_data for flat in policy.flats])
        self._policy, self._h2d_stream = policy, h2d_stream
        self._is_loaded = True
        self._copy_event: Any = None
        shards = [
            bucket.param_data.chunk(flat.data_parallel_world_size)[flat.data_parallel_group.rank()]
            for flat in policy.flats
            for bucket in flat.buckets
        ]
        lengths = [len(shard) for shard in shards]
        self._backups = list(zip(shards, host_bytes.view(shards[0].dtype)[: sum(lengths)].split(lengths), strict=True))

    def back_up(self) -> None:
        if self._is_loaded:
            for shard, backup in self._backups:
                backup.copy_(shard)

    def backup_of(self, view: torch.Tensor) -> torch.Tensor:
        """Return the host copy of `view`, which is flat and lies in this rank's shard."""
        for shard, backup in self._backups:
            start = int(view.storage_offset() - shard.storage_offset())
            if view.untyped_storage() is shard.untyped_storage() and 0 <= start < len(shard):
                return backup[start : start + len(view)]
        raise ValueError("These weights are in another rank's shard.")

    def release(self) -> None:
        self.back_up()
        if self._copy_event:
            self._copy_event.synchronize()
        self._is_loaded, self._copy_event = False, None
        super().release()

    def prefetch(self) -> None:
        self.allocate()
        if not (self._is_loaded or self._copy_event):
            self._copy_event = self._h2d_stream.send(self._backups)

    def onload(self) -> None:
        if not self._is_loaded:
            self.prefetch()
            self._copy_event.wait()
            self._policy.start_param_sync(force_sync=True)
            self._is_loaded = True
