"""The producer's end of a transport: packs shards into reused buffers, and sends them."""

import os
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slime.core.batch import Batch
from slime.core.errors import RunError
from slime.transport.base import transport_class
from slime.transport.buffers import host_buffer
from slime.transport.packing import PackedShard

NONCE_BYTES = 16


@dataclass(frozen=True)
class Ticket:
    """A handle with which any number of readers can receive one shard, until its round is released."""

    rollout_id: int
    nbytes: int
    array_bytes: int
    stamp: bytes  # a nonce that also ends the payload, so that a reader can tell a short, stale or wrong payload
    handle: Any


class BatchSender:
    """Sends each round's shards, and reuses their buffers once the round is released. It is thread-safe."""

    def __init__(self, name: str) -> None:
        self._transport = transport_class(name)()
        self._lock = threading.Lock()
        self._free: list[np.ndarray] = []
        # With each ticket, the buffer that its readers read from, if they do.
        self._sent: dict[int, list[tuple[Ticket, np.ndarray | None]]] = {}
        self.held_bytes = 0

    def send(self, rollout_id: int, shards: Sequence[Batch]) -> list[Ticket]:
        """Pack and send the shards, and return a handle for each. They may be changed or dropped afterwards."""
        packed = [PackedShard(shard) for shard in shards]
        with self._lock:
            if rollout_id in self._sent:
                raise RunError(f"Round {rollout_id} was sent already. Release it before sending it again.")
            sent = self._sent[rollout_id] = []
            try:
                for shard in packed:
                    sent.append(self._put(rollout_id, shard))
            except BaseException:
                self._release(rollout_id)
                raise
            return [ticket for ticket, _ in sent]

    def release(self, rollout_id: int) -> None:
        """Free a round's buffers for reuse, once its readers are done. An unknown round is ignored."""
        with self._lock:
            self._release(rollout_id)

    def _put(self, rollout_id: int, shard: PackedShard) -> tuple[Ticket, np.ndarray | None]:
        nbytes, nonce = shard.nbytes + NONCE_BYTES, os.urandom(NONCE_BYTES)
        index = self._free_buffer_for(nbytes)
        payload = self._free[index][:nbytes]
        shard.write(payload)
        payload[-NONCE_BYTES:] = np.frombuffer(nonce, np.uint8)
        ticket = Ticket(rollout_id, nbytes, shard.array_bytes, nonce, self._transport.put(payload))
        return ticket, self._free.pop(index) if self._transport.reads_in_place else None

    def _free_buffer_for(self, nbytes: int) -> int:
        """Return the index of the smallest free buffer that fits. If none does, a new one replaces the largest."""
        self._free.sort(key=len)
        for index, size in enumerate(map(len, self._free)):
            if size >= nbytes:
                return index
        if self._free:
            self._transport.unregister(self._free[-1])
            self.held_bytes -= len(self._free.pop())
        buffer = host_buffer(nbytes)
        self._transport.register(buffer)
        self._free.append(buffer)
        self.held_bytes += len(buffer)
        return len(self._free) - 1

    def _release(self, rollout_id: int) -> None:
        for ticket, buffer in self._sent.pop(rollout_id, []):
            self._transport.release(ticket.handle)
            if buffer is not None:
                buffer[ticket.nbytes - NONCE_BYTES : ticket.nbytes] = 0  # a late reader must fail, not read a mixture
                self._free.append(buffer)
