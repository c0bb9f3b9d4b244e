"""The engine's side of the door."""

import os
import socket
import traceback
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from slime.core.errors import RunError
from slime.engines.lifeline import DOOR_VARIABLE
from slime.memory.fingerprint import ordered_fingerprints
from slime.memory.process import settled_allocator_bytes
from slime.weight_sync.poison import scramble, unrestored
from slime.weight_sync.receiver import WeightReceiver
from slime.weight_sync.wire import Wire

# They outlive a visit, so that each staging area is opened once.
_receivers = {"target": WeightReceiver(), "draft": WeightReceiver(is_draft=True)}


@torch.no_grad()
def visit(
    model: torch.nn.Module,
    role: str,
    loose_tensors: Mapping[str, torch.Tensor] | None = None,
    released: bool = False,
    rank: int = 0,
) -> None:
    """Serves one caller. Never raises: in SGLang that would kill the server. `loose_tensors` are audited too."""
    commands: dict[str, Callable[..., Any]] = {"allocator_bytes": settled_allocator_bytes}
    syncing = _sync_commands(model, _receivers[role])
    if role == "draft":
        commands["audit"] = lambda borrowed: _audit(model, set(borrowed), loose_tensors or {})
    else:
        commands["addresses"] = lambda: [weight.data_ptr() for weight in model.parameters()]
        syncing |= {"scramble": partial(scramble, model), "unrestored": partial(unrestored, model)}
    commands |= dict.fromkeys(syncing, _refuse_sync) if released else syncing
    wire = Wire(connection := socket.socket(socket.AF_UNIX))
    try:
        connection.connect(f"{os.environ[DOOR_VARIABLE]}{rank}")
        wire.send({"result": role})
        while (message := wire.receive()) is not None:
            wire.send(_answer(commands, message))
    except OSError:
        traceback.print_exc()  # the caller is gone, and has its own error to report
    finally:
        wire.close()


def _sync_commands(model: torch.nn.Module, receiver: WeightReceiver) -> dict[str, Callable[..., Any]]:
    def receive() -> Any:
        receiver.receive()
        return receiver.fingerprints(model)

    return {
        "prepared_for": lambda: receiver.sender_id,
        "prepare": partial(receiver.prepare, model),
        "copy_bucket": receiver.copy_bucket,
        "fingerprints": partial(receiver.fingerprints, model),
        "join": receiver.join,
        "receive": receive,
    }


def _answer(commands: Mapping[str, Callable[..., Any]], message: dict[str, Any]) -> dict[str, Any]:
    try:
        return {"result": commands[message["command"]](**message["arguments"])}
    except RunError as error:
        return {"error": str(error)}
    except Exception:
        return {"error": traceback.format_exc()}


def _refuse_sync(**_: Any) -> None:
    raise RunError("The weights are released. Resume them before a sync.")


def _audit(model: torch.nn.Module, borrowed: set[int], loose_tensors: Mapping[str, torch.Tensor]) -> dict[str, Any]:
    """`borrowed` holds the addresses of the target's weights: a draft shares the embedding, and may share the head."""
    tensors = {**dict(model.named_parameters()), **dict(model.named_buffers()), **loose_tensors}
    own = {name: tensor for name, tensor in tensors.items() if tensor.data_ptr() not in borrowed}
    return {
        "borrowed": [name for name in tensors if name not in own],
        "fingerprints": dict(zip(own, ordered_fingerprints(list(own.values())), strict=True)),
        "nbytes": sum(tensor.nbytes for tensor in own.values()),
    }
