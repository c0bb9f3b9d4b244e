"""The `Transport` interface, and how --rollout-data-transport finds an implementation."""

import inspect
from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from slime.core.errors import UsageError
from slime.core.plugins import load_function

_BUILT_IN = {
    "object-store": "slime.transport.object_store.ObjectStoreTransport",
    "nixl": "slime.transport.nixl.NixlTransport",
}


class Transport(ABC):
    """Moves bytes between Ray actors. The producer and each reader make one instance, without arguments.

    All arrays are flat, contiguous, writable uint8, and never empty.
    """

    # Extra Ray options for the actors at both ends.
    actor_options: ClassVar[dict[str, Any]] = {}
    # Whether readers read the payload where it lies. It is then left alone until `release`, and not just until `put`
    # returns.
    reads_in_place: ClassVar[bool] = False

    @classmethod  # noqa: B027
    def check(cls) -> None:
        """Raise UsageError if something is missing. This runs in the driver, before any actor starts."""

    @abstractmethod
    def put(self, payload: np.ndarray) -> Any:
        """Return a small picklable handle, with which any number of readers can `get` the payload."""

    @abstractmethod
    def get(self, handle: Any, into: np.ndarray, timeout: float) -> None:
        """Fill `into`, which has the payload's size, or raise within `timeout` seconds."""

    def release(self, handle: Any) -> None:  # noqa: B027
        """Free what `put` took. This runs in the producer, once the readers are done."""

    def register(self, buffer: np.ndarray) -> None:  # noqa: B027
        """Announce a reused buffer. Each `payload` and each `into` is the start of one."""

    def unregister(self, buffer: np.ndarray) -> None:  # noqa: B027
        """Retire a registered buffer, which is about to be replaced by a larger one."""


def transport_class(name: str) -> type[Transport]:
    if name not in _BUILT_IN and "." not in name:
        raise UsageError(
            f"--rollout-data-transport {name} is unknown. Give {', '.join(_BUILT_IN)}, or the dotted path of a class."
        )
    found = load_function(_BUILT_IN.get(name, name))
    if not (isinstance(found, type) and issubclass(found, Transport)):
        raise UsageError(f"--rollout-data-transport {name} must name a subclass of slime.transport.Transport.")
    if inspect.isabstract(found):
        missing = " and ".join(sorted(found.__abstractmethods__))
        raise UsageError(f"--rollout-data-transport {name} is incomplete. Define {missing}.")
    return found


def check_transport(name: str) -> None:
    """Raise UsageError if this transport cannot work here."""
    transport_class(name).check()


def actor_options(name: str) -> dict[str, Any]:
    """Return the transport's extra Ray options for the producer's actor and the readers'."""
    return dict(transport_class(name).actor_options)
