"""The route to engines with GPUs of their own: trainers broadcast each bucket to all ranks of all engines."""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from slime.core.collectives import from_all_ranks
from slime.core.errors import RunError
from slime.weight_sync.checksum import Sent
from slime.weight_sync.control import Loader
from slime.weight_sync.source import WeightSource


class BroadcastGroup:
    """A process group outside torch's registry, so that it can fail without harm to the process's other groups.

    All members create it together, at the store on `host`. Each wait ends after `seconds`.
    """

    def __init__(self, buffer: torch.Tensor, host: str, port: int, rank: int, size: int, seconds: float) -> None:
        self._buffer, self._timeout = buffer, timedelta(seconds=seconds)
        self._backend: Any = None
        with self._closed_on_failure():
            store = dist.TCPStore(host, port, timeout=self._timeout)
            store.set(f"here/{rank}", "")  # NCCL's own rendezvous has no deadline
            store.wait([f"here/{member}" for member in range(size)])
            self._backend = self._nccl(store, rank, size) if buffer.is_cuda else self._gloo(store, rank, size)
        self.broadcast(0, 1)  # NCCL connects on first use

    def broadcast(self, root: int, nbytes: int) -> None:
        """Broadcast the first `nbytes` of the buffer, and return when they may be read or overwritten."""
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, self._timeout
        with self._closed_on_failure():
            self._backend.broadcast([self._buffer[:nbytes]], options).wait()

    def close(self) -> None:
        """Leave the group without waiting. Members that wait for this one see its connections end."""
        backend, self._backend = self._backend, None
        if backend is not None and self._buffer.is_cuda:
            backend.abort()

    def _nccl(self, store: dist.Store, rank: int, size: int) -> Any:
        options = dist.ProcessGroupNCCL.Options()
        options._timeout = self._timeout
        # The group reads this once. A failure then raises in `wait`, where else a watchdog would end the process.
        with mock.patch.dict(os.environ, TORCH_NCCL_BLOCKING_WAIT="1"):
            return dist.ProcessGroupNCCL(store, rank, size, options)

    def _gloo(self, store: dist.TCPStore, rank: int, size: int) -> Any:
        gloo: Any = dist.ProcessGroupGloo
        with socket.create_connection((store.host, store.port), self._timeout.total_seconds()) as probe:
            own_address = probe.getsockname()[0]  # on the interface that leads to the trainers
        options = gloo._Options()
        options._timeout, options._devices = self._timeout, [gloo.create_device(hostname=own_address)]
        return gloo(store, rank, size, options)

    @contextlib.contextmanager
    def _closed_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (RuntimeError, OSError) as error:
            self.close()
            raise RunError(
                "The broadcast of the weights broke off: an engine has died, hangs or cannot be reached. "
                f"See the engines' logs. ({str(error).strip().splitlines()[0]})"
            ) from None


class Broadcaster:
    """The trainers' side of the route. The first replica sends, as the first ranks of the group.

    Creating one is a collective call. Nothing else here uses the trainers' own groups, so a failed sync spares them.
    """

    def __init__(self, source: WeightSource) -> None:
        self._source = source
        self._group: BroadcastGroup | None = None
        members = from_all_ranks(source.members)[0]
        self._senders = sorted({rank for ranks in members for rank in ranks})
        self._roots = [[self._senders.index(rank) for rank in ranks] for ranks in members]

    def offer(self) -> tuple[dict[str, Any], int]:
        """Return the manifest for the engines, and the number of trainers in the group."""
        return self._source.manifest(self._roots), len(self._senders)

    def join(self, rendezvous: dict[str, Any]) -> None:
        if self._group:
            self._group.close()
        if self._source.rank in self._senders:
            rank = self._senders.index(self._source.rank)
            self._group = BroadcastGroup(self._source.staging.bytes, rank=rank, **rendezvous)

    @torch.no_grad()
    def send(self, loader: Loader) -> Sent:
        """Broadcast the buckets in the order that `loader` needs, and return the sums of this rank's shards."""
        source = self._source
        if self._group:
            for index, bucket in enumerate(source.buckets[loader]):
                root = self._roots[bucket.group][bucket.owner]
                if self._senders[root] == source.rank:
                    source.pack(loader, index)
                self._group.broadcast(root, bucket.nbytes)
        return source.sums()
