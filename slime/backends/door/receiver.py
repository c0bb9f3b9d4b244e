"""Copies buckets of weights from the staging area into an engine's parameters."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from slime.core.errors import RunError
from slime.memory.fingerprint import word_sums
from slime.memory.staging import Staging, open_staging, staged_views

# SGLang keeps these projections stacked in one matrix.
_STACKS = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


class WeightReceiver:
    def __init__(self) -> None:
        self.sender_id: str | None = None  # whose buckets these are
        self._staging: Staging | None = None
        self._buckets: list[tuple[list[torch.Tensor], list[torch.Tensor]]] = []

    def prepare(
        self,
        model: torch.nn.Module,
        sender_id: str,
        staging: dict[str, Any],
        dtype: str,
        shapes: dict[str, list[int]],
        buckets: list[list[tuple[str, int, list[int]]]],
    ) -> None:
        """Checks that the sender's tensors are exactly the model's, before anything is written.

        A piece of a bucket is (Hugging Face name, first element, shape).
        """
        element_type = getattr(torch, dtype)
        homes = _find_homes(model, shapes, element_type)
        self.sender_id, self._buckets = None, []
        if self._staging is None or self._staging.handle != staging:
            self._staging = open_staging(staging)
        self._buckets = [
            (
                [homes[name][start : start + math.prod(shape)].view(shape) for name, start, shape in pieces],
                staged_views(self._staging, element_type, [shape for _, _, shape in pieces]),
            )
            for pieces in buckets
        ]
        self.sender_id = sender_id

    def copy_bucket(self, index: int) -> None:
        destinations, sources = self._buckets[index]
        for destination, source in zip(destinations, sources, strict=True):
            destination.copy_(source, non_blocking=True)
        if destinations[0].is_cuda:
            torch.cuda.synchronize()  # the sender refills the staging area as soon as we answer

    def fingerprints(self, model: torch.nn.Module) -> list[int]:
        """Of each piece, read back from the model."""
        pieces = [destination for destinations, _ in self._buckets for destination in destinations]
        written = {piece.untyped_storage().data_ptr() for piece in pieces}
        for name, weight in model.named_parameters():
            if weight.untyped_storage().data_ptr() not in written:
                raise RunError(f"{name} has moved since the first sync, so this one did not reach it.")
        return word_sums(pieces)


def _find_homes(model: torch.nn.Module, shapes: dict[str, list[int]], dtype: torch.dtype) -> dict[str, torch.Tensor]:
    """For each tensor that is sent, the flat range of a parameter that it fills."""
    parameters = dict(model.named_parameters())
    homes: dict[str, torch.Tensor] = {}
    filled_rows: Counter[str] = Counter()
    for name, shape in shapes.items():
        owner, first_row = _locate(name, parameters, shapes)
        weight = parameters[owner].data
        home = weight[first_row : first_row + shape[0]]
        if list(home.shape) != shape or home.dtype != dtype:
            raise RunError(
                f"{name} is sent as {shape} in {dtype}, but {owner} is {list(weight.shape)} in {home.dtype}."
            )
        homes[name] = home.view(-1)
        filled_rows[owner] += shape[0]
    for name, weight in parameters.items():
        # SGLang pads the rows of the embedding and the head.
        rows = getattr(model.get_submodule(name.rpartition(".")[0]), "org_vocab_size", len(weight))
        if filled_rows[name] != rows:
            raise RunError(f"The sync brings {filled_rows[name]} rows for {name}, which has {rows}.")
    return homes


def _locate(name: str, parameters: dict[str, torch.nn.Parameter], shapes: dict[str, list[int]]) -> tuple[str, int]:
    if name in parameters:
        return name, 0
    for stack, parts in _STACKS.items():
        for position, part in enumerate(parts):
            if f".{part}." in name and name.replace(part, stack) in parameters:
                return name.replace(part, stack), _rows(shapes, [name.replace(part, p) for p in parts[:position]])
    raise RunError(f"The model has no tensor named {name}.")


def _rows(shapes: dict[str, list[int]], names: Sequence[str]) -> int:
    return sum(shapes[name][0] for name in names if name in shapes)
