"""The group in which trainers broadcast to engines that have GPUs of their own."""

import contextlib
import os
import socket
from collections.abc import Iterator
from datetime import timedelta
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from slime.core.errors import RunError


class BroadcastGroup:
    """Unknown to torch's registry, so it can fail and be dropped without harm to the process's other groups.

    All members make it together, at the store on `host`. Each wait ends after `seconds`.
    """

    def __init__(self, buffer: torch.Tensor, host: str, port: int, rank: int, size: int, seconds: float) -> None:
        self._buffer, self._timeout = buffer, timedelta(seconds=seconds)
        self._backend: Any = None
        with self._closed_on_failure():
            store = dist.TCPStore(host, port, timeout=self._timeout)
            store.set(f"here/{rank}", "")  # NCCL's own meeting has no deadline
            store.wait([f"here/{member}" for member in range(size)])
            self._backend = self._nccl(store, rank, size) if buffer.is_cuda else self._gloo(store, rank, size)
        self.broadcast(0, 1)  # NCCL connects on first use

    def broadcast(self, root: int, nbytes: int) -> None:
        """Of the start of the buffer. Returns when that may be read or refilled."""
        options = dist.BroadcastOptions()
        options.rootRank, options.timeout = root, self._timeout
        with self._closed_on_failure():
            self._backend.broadcast([self._buffer[:nbytes]], options).wait()

    def close(self) -> None:
        """Waits for nobody. Members that wait for this one see its connections end."""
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
