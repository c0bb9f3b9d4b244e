"""The default transport: one object per shard in Ray's object store."""

import numpy as np
import ray

from slime.transport.base import Transport


class ObjectStoreTransport(Transport):
    """Sends a shard with `ray.put`. Ray frees the object when the last handle to it is gone."""

    def put(self, payload: np.ndarray) -> ray.ObjectRef:
        return ray.put(payload)

    def get(self, handle: ray.ObjectRef, into: np.ndarray, timeout: float) -> None:
        np.copyto(into, ray.get(handle, timeout=timeout))
