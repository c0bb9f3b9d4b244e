"""The trainer's end of a transport: fetches a shard into reused host memory, and copies it to the device once."""

import io
import pickle
import weakref
from typing import Any

import numpy as np
import torch

from slime.core.batch import Batch
from slime.core.errors import RunError
from slime.core.pages import pin_pages
from slime.core.units import round_up
from slime.transport.base import transport_class
from slime.transport.buffers import capacity_for, host_buffer
from slime.transport.packing import ALIGNMENT, Block, block_views
from slime.transport.sender import NONCE_BYTES, Ticket


class BatchReceiver:
    """Receives batches into reused buffers, so a batch is valid until the next `receive`.

    On a GPU, use a batch on the stream that was current when it was received.
    """

    def __init__(self, name: str, device: torch.device | str, timeout: float = 300) -> None:
        self._name, self._timeout = name, timeout
        self._transport = transport_class(name)()
        self._host = np.empty(0, np.uint8)
        # Blocks that were widened and, on a GPU, the copy of all blocks before them.
        self._work = torch.empty(0, dtype=torch.uint8, device=device)
        self._device = self._work.device  # with its index: the current GPU differs between threads
        self._copied = torch.cuda.Event() if self._work.is_cuda else None
        self._unpin: weakref.finalize | None = None

    @property
    def held_bytes(self) -> int:
        return len(self._host) + len(self._work) - self.held_device_bytes

    @property
    def held_device_bytes(self) -> int:
        return len(self._work) if self._work.is_cuda else 0

    def receive(self, ticket: Ticket) -> Batch:
        if self._copied is not None:
            self._copied.synchronize()  # the GPU may still be reading the last batch from the host buffer
        payload = self._fetch(ticket)
        reader = _ShardReader(payload[ticket.array_bytes : -NONCE_BYTES])
        arrays = torch.from_numpy(payload)[: ticket.array_bytes]
        if self._copied is None:
            return reader.read(arrays, arrays, self._work_buffer(reader.widened_bytes))
        copied = arrays[: reader.first_host_byte]
        work = self._work_buffer(len(copied) + reader.widened_bytes)
        on_gpu = work[: len(copied)].copy_(copied, non_blocking=True)
        self._copied.record(torch.cuda.current_stream(self._device))
        return reader.read(on_gpu, arrays, work[len(copied) :])

    def _fetch(self, ticket: Ticket) -> np.ndarray:
        if len(self._host) < ticket.nbytes:
            self._grow_host(ticket.nbytes)
        payload = self._host[: ticket.nbytes]
        payload[-NONCE_BYTES:] = 0
        failure = f"The batch of round {ticket.rollout_id} did not arrive over {self._name}"
        try:
            self._transport.get(ticket.handle, payload, self._timeout)
        except Exception as error:
            raise RunError(
                f"{failure}. The rollout manager may have died; see its log. {type(error).__name__}: {error}"
            ) from error
        if payload[-NONCE_BYTES:].tobytes() != ticket.stamp:
            raise RunError(f"{failure} intact. Its round was released too early, or the transport is at fault.")
        return payload

    def _grow_host(self, nbytes: int) -> None:
        if len(self._host):
            self._transport.unregister(self._host)
        if self._unpin:
            self._unpin()
        self._host = np.empty(0, np.uint8)  # the old one goes first
        buffer = host_buffer(nbytes)
        if self._copied is not None:
            with torch.cuda.device(self._device):
                pin_pages(buffer.ctypes.data, len(buffer))
            self._unpin = weakref.finalize(self, _unpin, buffer, self._copied, self._device)
            self._unpin.atexit = False
        self._transport.register(buffer)
        self._host = buffer

    def _work_buffer(self, nbytes: int) -> torch.Tensor:
        if len(self._work) < nbytes:
            self._work = self._work.new_empty(0)  # the old one goes first
            if self._work.is_cuda:
                self._work = self._work.new_empty(capacity_for(nbytes))
            else:
                self._work = torch.from_numpy(host_buffer(nbytes))
        return self._work


def _unpin(buffer: np.ndarray, copied: torch.cuda.Event, device: torch.device) -> None:
    copied.synchronize()
    with torch.cuda.device(device):
        torch.cuda.cudart().cudaHostUnregister(buffer.ctypes.data)


class _ShardReader:
    """Turns the bytes of a `PackedShard` back into a batch, whose tensors are views of a few large buffers."""

    def __init__(self, pickles: np.ndarray) -> None:
        self._file = io.BytesIO(pickles.data)
        self._blocks: dict[str, Block]
        self._blocks, self._column_count = pickle.load(self._file)
        self.widened_bytes = sum(map(_widened_bytes, self._blocks.values()))
        self.first_host_byte = min(
            (block.start for block in self._blocks.values() if block.stays_on_host), default=None
        )

    def read(self, arrays: torch.Tensor, on_host: torch.Tensor, widened: torch.Tensor) -> Batch:
        """Return the batch as views of `arrays`. Blocks that were sent in a narrower dtype are cast into `widened`."""
        views, used = {}, 0
        for name, block in self._blocks.items():
            source = on_host if block.stays_on_host else arrays
            flat = source[block.start : block.start + block.nbytes].view(getattr(torch, block.wire))
            if block.wire != block.dtype:
                end = used + _widened_bytes(block)
                flat, used = widened[used:end].view(getattr(torch, block.dtype))[: len(flat)].copy_(flat), end
            views[name] = list(flat.split_with_sizes(block.sizes))
            for index, shape in block.shapes.items():
                views[name][index] = views[name][index].view(shape)
        unpickler = _ViewPlacer(self._file, views)
        return dict(unpickler.load() for _ in range(self._column_count))


class _ViewPlacer(pickle.Unpickler):
    def __init__(self, file: io.BytesIO, views: dict[str, list[torch.Tensor]]) -> None:
        super().__init__(file)
        # No bound method: in the unpickler's memo it would make a cycle, which keeps outgrown buffers alive.
        self._look_up = lambda block, index=None: views[block] if index is None else views[block][index]

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._look_up if found is block_views else found


def _widened_bytes(block: Block) -> int:
    if block.wire == block.dtype:
        return 0
    return round_up(sum(block.sizes) * getattr(torch, block.dtype).itemsize, ALIGNMENT)
