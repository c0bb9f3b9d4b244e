"""Ray Direct Transport over NIXL: readers copy a shard straight out of the producer's memory."""

import os
import time
import weakref
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any, ClassVar
from unittest import mock

import numpy as np
import ray

from slime.core.errors import UsageError
from slime.core.network import ucx_devices
from slime.transport.base import Transport

if TYPE_CHECKING:
    import torch

_OLDEST_RAY = (2, 61)
_NIXL_BUILDS = ("nixl_cu13", "nixl_cu12", "nixl_rocm")
_PROGRESS_WAIT_MICROSECONDS = 10_000


class NixlTransport(Transport):
    actor_options: ClassVar[dict[str, Any]] = {"enable_tensor_transport": True}
    reads_in_place = True

    def __init__(self) -> None:
        self._deregister: dict[int, weakref.finalize] = {}
        os.environ.setdefault("UCX_NET_DEVICES", ucx_devices(ray.util.get_node_ip_address()))
        _start_quiet_agent()

    @classmethod
    def check(cls) -> None:
        if tuple(map(int, ray.__version__.split(".")[:2])) < _OLDEST_RAY:
            oldest = ".".join(map(str, _OLDEST_RAY))
            raise UsageError(
                f"--rollout-data-transport nixl needs Ray {oldest} or later, and this is {ray.__version__}. "
                f"Run: pip install 'ray[default]>={oldest}'"
            )
        # Importing nixl would import torch.
        if not find_spec("nixl") or not any(map(find_spec, _NIXL_BUILDS)):
            raise UsageError("--rollout-data-transport nixl needs NIXL on every node. Run: pip install 'nixl>=1.5.1'")

    def put(self, payload: np.ndarray) -> ray.ObjectRef:
        # Each process that unpickles the inner reference keeps its metadata for good. Wrapped, it passes the driver by.
        return ray.put([ray.put(_as_tensor(payload), _tensor_transport="nixl")])

    def get(self, handle: ray.ObjectRef, into: np.ndarray, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        [reference] = ray.get(handle, timeout=timeout)
        target = _as_tensor(into)
        try:
            ray.experimental.set_target_for_ref(reference, [target])
            arrived = ray.get(reference, timeout=max(deadline - time.monotonic(), 0))
        finally:
            _forget_borrowed(reference)
        if arrived is not target:  # within the producer's own process, Ray returns the source
            target.copy_(arrived)

    def register(self, buffer: np.ndarray) -> None:
        # Else Ray registers for each transfer, and then reconnects each time, which leaks a socket at both ends.
        tensor = _as_tensor(buffer)
        ray.experimental.register_nixl_memory(tensor)
        # Ray knows a registration by its address, so it must not outlive the memory.
        deregister = weakref.finalize(self, ray.experimental.deregister_nixl_memory, tensor)
        deregister.atexit = False
        self._deregister[buffer.ctypes.data] = deregister

    def unregister(self, buffer: np.ndarray) -> None:
        self._deregister.pop(buffer.ctypes.data)()


def _as_tensor(array: np.ndarray) -> "torch.Tensor":
    import torch

    return torch.from_numpy(array)


def _start_quiet_agent() -> None:
    """Start this process's NIXL agent, if it has none, with a progress thread that waits for events.

    NIXL 1.5's Python API gives that thread no time to wait, so it would spin on a core for good. With a wait, traffic
    still wakes it at once.
    """
    import nixl._bindings as bindings
    from ray.experimental.rdt.util import get_tensor_transport_manager

    make_agent = bindings.nixlAgent

    def make_quiet_agent(name: str, config: Any) -> Any:
        config.pthrDelay = _PROGRESS_WAIT_MICROSECONDS
        return make_agent(name, config)

    with mock.patch.object(bindings, "nixlAgent", make_quiet_agent):
        get_tensor_transport_manager("NIXL").get_nixl_agent()


def _forget_borrowed(reference: ray.ObjectRef) -> None:
    """Drop a reader's metadata of a direct transfer. Ray 2.61 never does, so the reader would grow with each round."""
    manager = ray._private.worker.global_worker.rdt_manager
    if not manager.rdt_store.is_primary_copy(reference.hex()):
        with manager._lock:
            manager._managed_rdt_metadata.pop(reference.hex(), None)
