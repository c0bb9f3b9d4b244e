"""Moves each rank's batch from the rollout manager to the trainers. Importing this does not import torch."""

from typing import TYPE_CHECKING, Any

from slime.transport.base import Transport, actor_options, check_transport
from slime.transport.sender import BatchSender, Ticket

if TYPE_CHECKING:
    from slime.transport.receiver import BatchReceiver

__all__ = ["BatchReceiver", "BatchSender", "Ticket", "Transport", "actor_options", "check_transport"]


def __getattr__(name: str) -> Any:
    if name != "BatchReceiver":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from slime.transport.receiver import BatchReceiver

    return BatchReceiver
