"""The route to engines with GPUs of their own: one process group of trainers and of all ranks of all engines.

The trainers broadcast each bucket, or, if that is faster, send each rank only its slices in an `exchange`.
"""

import contextlib
import os
import socket
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from slime.core.errors import RunError
from slime.weight_sync.checksum import Sent
from slime.weight_sync.control import Loader
from slime.weight_sync.exchange import Exchange, by_rank, faster_exchanges
from slime.weight_sync.schedule import Rounds, Wants, schedules_of
from slime.weight_sync.source import WeightSource


class BroadcastGroup:
    """A process group outside torch's registry, so that it can fail without harm to the process's other groups.

    All members create it together, at the store on `host`. Each wait ends after `seconds`.
    """

    def __init__(self, buffer: torch.Tensor, host: str, port: int, rank: int, size: int, seconds: float) -> None:
        self._buffer, self._size, self._timeout = buffer, size, timedelta(seconds=seconds)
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

    def all_to_all(self, inbox: torch.Tensor, outbox: torch.Tensor, received: list[int], sent: list[int]) -> None:
        options = dist.AllToAllOptions()
        options.timeout = self._timeout
        with self._closed_on_failure():
            self._backend.alltoall_base(inbox, outbox, received, sent, options).wait()

    def receive(self, sizes: Mapping[int, int]) -> None:
        """Take part in a round of an exchange, which fills the buffer with this many bytes from each rank."""
        received = by_rank(sizes, self._size)
        self.all_to_all(self._buffer[: sum(received)], self._buffer.new_empty(0), received, [0] * self._size)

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
    """The trainers' side of the route. They are the first ranks of the group.

    The transfer does not use the trainers' own groups, so a failed sync spares them.
    """

    def __init__(self, source: WeightSource, may_exchange: bool = False) -> None:
        """With `may_exchange`, all trainers join the group. Otherwise only the first replica does."""
        self._source = source
        self._group: BroadcastGroup | None = None
        self._exchanges: dict[Loader, Exchange] = {}
        taking_part = [own if may_exchange else own[:1] for own in source.replicas]
        self._senders = sorted({rank for own in taking_part for ranks in own for rank in ranks})
        self._roots = [[self._senders.index(rank) for rank in own[0]] for own in source.replicas]

    def offer(self) -> tuple[dict[str, Any], int]:
        """Return the manifest for the engines, and the number of trainers in the group."""
        return self._source.manifest(self._roots), len(self._senders)

    def join(self, rendezvous: dict[str, Any]) -> None:
        if self._group:
            self._group.close()
        if self._source.rank in self._senders:
            rank = self._senders.index(self._source.rank)
            self._group = BroadcastGroup(self._source.staging.bytes, rank=rank, **rendezvous)

    def plan(self, wants: Mapping[int, Mapping[Loader, Wants]]) -> dict[int, dict[Loader, Rounds]]:
        """Plan the exchanges for the `wants` of each engine rank of the group. Rank 0 returns each one's schedules."""
        source, size = self._source, len(self._senders) + len(wants)
        schedules: dict[int, dict[Loader, Rounds]] = {rank: {} for rank in wants}
        self._exchanges = {}
        for loader, rounds, wanted in faster_exchanges(source, wants, sum(shard.nbytes for shard in source.shards)):
            self._exchanges[loader] = Exchange(source, loader, rounds, wanted, size)
            for rank, schedule in schedules_of(rounds).items():
                schedules[rank][loader] = schedule
        return {} if source.rank else schedules

    @torch.no_grad()
    def send(self, loader: Loader) -> Sent:
        """Send the weights as `loader` needs them, and return the sums of this rank's shards."""
        source = self._source
        source.refresh()
        if self._group and loader in self._exchanges:
            for _ in self._exchanges[loader].run(self._group.all_to_all):
                pass
        elif self._group:
            for index, bucket in enumerate(source.buckets[loader]):
                root = self._roots[bucket.group][bucket.owner]
                if self._senders[root] == source.rank:
                    source.pack(loader, index)
                self._group.broadcast(root, bucket.nbytes)
        return source.sums()
