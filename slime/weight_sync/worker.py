"""The engine's side of the worker RPC: the commands that a rank runs on its models."""

import contextlib
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from slime.core.errors import RunError
from slime.memory.fingerprint import ordered_fingerprints
from slime.memory.process import settled_allocator_bytes
from slime.weight_sync.equality_check import poison, unrestored
from slime.weight_sync.general_loader import LoadWeights
from slime.weight_sync.receiver import WeightReceiver
from slime.weight_sync.rpc import Connection, connect

_receivers: dict[torch.nn.Module, WeightReceiver] = {}  # they outlive a session, so each buffer is opened once


@torch.no_grad()
def serve_session(
    model: torch.nn.Module,
    role: str,
    extra_tensors: Mapping[str, torch.Tensor] | None = None,
    released: bool = False,
    rank: int = 0,
    load_weights: LoadWeights | None = None,
    contact: str = "",
) -> None:
    """Connect to the caller, and answer its commands. Never raise: in SGLang that would kill the server.

    A draft's audit also covers `extra_tensors`. `load_weights` is the engine's own loader, if it has one.
    `contact` comes with the trigger if the caller is on another node.
    """
    if model not in _receivers:
        _receivers[model] = WeightReceiver(model, load_weights, is_draft=role == "draft", rank=rank)
    try:
        with contextlib.closing(connect(rank, contact)) as connection:
            commands = _commands(model, role, extra_tensors or {}, released, load_weights, connection)
            connection.send({"result": role})
            while (message := connection.receive()) is not None:
                connection.send(_answer(commands, message))
    except OSError:
        traceback.print_exc()  # the caller is gone, and has its own error to report


def _commands(
    model: torch.nn.Module,
    role: str,
    extra_tensors: Mapping[str, torch.Tensor],
    released: bool,
    load_weights: LoadWeights | None,
    connection: Connection,
) -> dict[str, Callable[..., Any]]:
    receiver = _receivers[model]
    commands: dict[str, Callable[..., Any]] = {"allocator_bytes": settled_allocator_bytes}
    syncing: dict[str, Callable[..., Any]] = {
        "status": receiver.status,
        "prepare": receiver.prepare,
        "wants": receiver.wants,
        "follow": receiver.follow,
        "join": receiver.join,
        "receive_broadcast": receiver.receive_broadcast,
        "receive_files": receiver.receive_files,
        "receive_staged": partial(receiver.receive_staged, wait_for_sender=partial(_wait_for_next, connection)),
    }
    if role == "draft":
        commands["audit"] = lambda borrowed: _audit(model, set(borrowed), extra_tensors)
    else:
        commands["addresses"] = lambda: [weight.data_ptr() for weight in model.parameters()]
        syncing |= {"poison": partial(poison, model, load_weights), "unrestored": partial(unrestored, model)}
    return commands | (dict.fromkeys(syncing, _refuse_sync) if released else syncing)


def _answer(commands: Mapping[str, Callable[..., Any]], message: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": commands[message["command"]](**message["arguments"])}
    except RunError as error:
        return {"error": str(error)}
    except Exception:
        return {"error": traceback.format_exc()}


def _wait_for_next(connection: Connection) -> None:
    """Tell the sender that its staging buffer is free, and wait for its "next"."""
    connection.send({"result": None})
    if connection.receive() is None:
        raise RunError("The trainer closed the session in the middle of a sync.")


def _refuse_sync(**_: Any) -> None:
    raise RunError("The weights are released. Resume them before a sync.")


def _audit(model: torch.nn.Module, borrowed: set[int], extra_tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """Fingerprint a draft's own tensors. `borrowed` has the addresses of the target's, some of which it shares."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers()), **extra_tensors}
    own = {name: tensor for name, tensor in tensors.items() if tensor.data_ptr() not in borrowed}
    return {
        "borrowed": [name for name in tensors if name not in own],
        "fingerprints": dict(zip(own, ordered_fingerprints(list(own.values())), strict=True)),
        "nbytes": sum(tensor.nbytes for tensor in own.values()),
    }
