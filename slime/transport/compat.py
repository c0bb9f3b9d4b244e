"""Workarounds for Ray and NIXL."""

from typing import Any
from unittest import mock

import ray

_PROGRESS_WAIT_MICROSECONDS = 10_000


def start_quiet_agent() -> None:
    """NIXL 1.5's Python API gives the progress thread no time to wait for events, so it would spin on a core for good.

    With a wait, traffic still wakes the thread at once. Does nothing if this process has its agent already.
    """
    import nixl._bindings as bindings
    from ray.experimental.rdt.util import get_tensor_transport_manager

    make_agent = bindings.nixlAgent

    def make_quiet_agent(name: str, config: Any) -> Any:
        config.pthrDelay = _PROGRESS_WAIT_MICROSECONDS
        return make_agent(name, config)

    with mock.patch.object(bindings, "nixlAgent", make_quiet_agent):
        get_tensor_transport_manager("NIXL").get_nixl_agent()


def forget_borrowed(reference: ray.ObjectRef) -> None:
    """Ray 2.61 never drops a reader's metadata of a direct transfer, so the reader would grow with each round."""
    manager = ray._private.worker.global_worker.rdt_manager
    if not manager.rdt_store.is_primary_copy(reference.hex()):
        with manager._lock:
            manager._managed_rdt_metadata.pop(reference.hex(), None)
