"""The reference model: a second set of weights that the policy's modules run on for a while."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from slime.config import ModelShape
from slime.core.units import round_up
from slime.memory.host import SharedBuffer, open_shared_buffer
from slime.memory.sizes import WEIGHT_ALIGNMENT
from slime.models.checkpoint_io import load_weights
from slime.models.weight_map import Weight


class ReferenceWeights:
    """Of one trainer's slice: the experts in one flat buffer, and all else in another."""

    def __init__(self, source: Path, shape: ModelShape, weights: Sequence[Weight], dtype: torch.dtype) -> None:
        self._source, self._shape, self._dtype = source, shape, dtype
        kinds = ([weight for weight in weights if weight.is_expert == is_expert] for is_expert in (False, True))
        self._kinds = [kind for kind in kinds if kind]
        self._flats: list[torch.Tensor] = []
        self._owned: list[SharedBuffer] = []
        self.borrowed_bytes = 0  # mapped here, but another trainer's

    def load_on(self, device: torch.device) -> None:
        for kind in self._kinds:
            self._flats.append(torch.zeros(sum(_lengths(kind)), dtype=self._dtype, device=device))
            load_weights(self._source, self._shape, _views(kind, self._flats[-1]))

    def load_shared(self, node: int, pin: bool) -> None:
        """All trainers call this. Of those on a node that need the same buffer, the first loads it."""
        for kind in self._kinds:
            key = node, [(weight.name, weight.blocks[0].stored_offset) for weight in kind]
            first, path = _from_all(key).index(key), None
            if first == dist.get_rank():
                self._owned.append(buffer := SharedBuffer(sum(_lengths(kind)) * self._dtype.itemsize, pin))
                load_weights(self._source, self._shape, _views(kind, buffer.bytes.view(self._dtype)))
                path = buffer.path
            paths = _from_all(path)
            self._flats.append((buffer.bytes if path else open_shared_buffer(paths[first], pin)).view(self._dtype))
            self.borrowed_bytes += 0 if path else self._flats[-1].nbytes

    def tensors(self, device: torch.device | None = None) -> dict[Weight, torch.Tensor]:
        tensors: dict[Weight, torch.Tensor] = {}
        for kind, flat in zip(self._kinds, self._flats, strict=True):
            tensors |= _views(kind, flat.to(device, non_blocking=True))
        return tensors

    @contextlib.contextmanager
    def in_place_of(self, parameters: Mapping[Weight, torch.Tensor], device: torch.device) -> Iterator[None]:
        """The policy's weights stay where they are, and nothing is copied back."""
        own = {weight: parameter.data for weight, parameter in parameters.items()}
        try:
            for weight, tensor in self.tensors(device).items():
                parameters[weight].data = tensor
            yield
        finally:
            for weight, tensor in own.items():
                parameters[weight].data = tensor


def _lengths(weights: Sequence[Weight]) -> list[int]:
    return [round_up(weight.numel, WEIGHT_ALIGNMENT) for weight in weights]


def _views(weights: Sequence[Weight], flat: torch.Tensor) -> dict[Weight, torch.Tensor]:
    runs = zip(weights, flat.split(_lengths(weights)), strict=True)
    return {weight: run[: weight.numel].view(weight.shape) for weight, run in runs}


def _from_all(value: Any) -> list[Any]:
    values: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
