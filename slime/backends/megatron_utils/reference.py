"""A frozen model, the reference or a teacher: another set of weights that the policy's modules run on for a while."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch
import torch.distributed as dist

from slime.backends.megatron_utils.process_group import from_all_trainers
from slime.config import ModelShape
from slime.core.units import round_up
from slime.memory.host import SharedBuffer, open_shared_buffer
from slime.memory.sizes import WEIGHT_ALIGNMENT
from slime.models.checkpoint_io import load_weights
from slime.models.weight_map import Weight


class ReferenceWeights:
    """Of one trainer's slice: the experts in one flat buffer, and all else in another."""

    def __init__(self, source: Path, shape: ModelShape, weights: Sequence[Weight], dtype: torch.dtype) -> None:
        self.source, self._shape, self._dtype = source, shape, dtype
        kinds = ([weight for weight in weights if weight.is_expert == is_expert] for is_expert in (False, True))
        self._kinds = [kind for kind in kinds if kind]
        self._flats: list[torch.Tensor] = []
        self._owned: list[SharedBuffer] = []
        self._written: dict[Weight, torch.Tensor] = {}  # by this trainer
        self.borrowed_bytes = 0  # mapped here, but another trainer's

    def load_on(self, device: torch.device) -> None:
        for kind in self._kinds:
            self._flats.append(torch.zeros(sum(_lengths(kind)), dtype=self._dtype, device=device))
            self._load(_views(kind, self._flats[-1]))

    def load_shared(self, node: int, pin: bool) -> None:
        """All trainers call this. Of those on a node that need the same buffer, the first loads it."""
        for kind in self._kinds:
            key = node, [(weight.name, weight.blocks[0].stored_offset) for weight in kind]
            first, path = from_all_trainers(key).index(key), None
            if first == dist.get_rank():
                self._owned.append(buffer := SharedBuffer(sum(_lengths(kind)) * self._dtype.itemsize, pin))
                self._load(_views(kind, buffer.bytes.view(self._dtype)))
                path = buffer.path
            paths = from_all_trainers(path)
            self._flats.append((buffer.bytes if path else open_shared_buffer(paths[first], pin)).view(self._dtype))
            self.borrowed_bytes += 0 if path else self._flats[-1].nbytes

    def tensors(self, device: torch.device | None = None) -> dict[Weight, torch.Tensor]:
        tensors: dict[Weight, torch.Tensor] = {}
        for kind, flat in zip(self._kinds, self._flats, strict=True):
            tensors |= _views(kind, flat.to(device, non_blocking=True))
        return tensors

    def copy_from(self, parameters: Mapping[Weight, torch.Tensor]) -> None:
        """All trainers call this, and none returns before all buffers are written."""
        from_all_trainers(None)
        for weight, tensor in self._written.items():
            tensor.copy_(parameters[weight].data)
        from_all_trainers(None)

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

    def _load(self, tensors: dict[Weight, torch.Tensor]) -> None:
        load_weights(self.source, self._shape, tensors)
        self._written |= tensors


def _lengths(weights: Sequence[Weight]) -> list[int]:
    return [round_up(weight.numel, WEIGHT_ALIGNMENT) for weight in weights]


def _views(weights: Sequence[Weight], flat: torch.Tensor) -> dict[Weight, torch.Tensor]:
    runs = zip(weights, flat.split(_lengths(weights)), strict=True)
    return {weight: run[: weight.numel].view(weight.shape) for weight, run in runs}
