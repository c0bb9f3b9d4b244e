"""Workarounds for Ray."""

import ray


def forget_borrowed(reference: ray.ObjectRef) -> None:
    """Ray 2.61 never drops a reader's metadata of a direct transfer, so the reader would grow with each round."""
    manager = ray._private.worker.global_worker.rdt_manager
    if not manager.rdt_store.is_primary_copy(reference.hex()):
        with manager._lock:
            manager._managed_rdt_metadata.pop(reference.hex(), None)
