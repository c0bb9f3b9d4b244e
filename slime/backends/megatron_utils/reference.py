"""The reference model: a second set of weights that the policy's modules run on for a while."""

import contextlib
from collections.abc import Iterator, Mapping

import torch

from slime.config import ModelShape
from slime.core.units import round_up
from slime.memory.sizes import WEIGHT_ALIGNMENT
from slime.models.weight_map import Weight, model_weights


class ReferenceWeights:
    """`flat` is on the card, or is the host copy that the trainers of a node share."""

    def __init__(self, shape: ModelShape, flat: torch.Tensor) -> None:
        self._weights, self.flat = model_weights(shape), flat

    def tensors(self, flat: torch.Tensor | None = None) -> dict[Weight, torch.Tensor]:
        flat = self.flat if flat is None else flat
        tensors, start = {}, 0
        for weight in self._weights:
            tensors[weight] = flat[start : start + weight.numel].view(weight.shape)
            start += round_up(weight.numel, WEIGHT_ALIGNMENT)
        return tensors

    @contextlib.contextmanager
    def in_place_of(self, parameters: Mapping[Weight, torch.Tensor], device: torch.device) -> Iterator[None]:
        """The policy's weights stay where they are, and nothing is copied back."""
        own = {weight: parameter.data for weight, parameter in parameters.items()}
        try:
            for weight, tensor in self.tensors(self.flat.to(device, non_blocking=True)).items():
                parameters[weight].data = tensor
            yield
        finally:
            for weight, tensor in own.items():
                parameters[weight].data = tensor
