"""A frozen model, the reference or a teacher: another set of weights that the policy's modules run on for a while."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from slime.checkpoint.weights import load_weights
from slime.core.collectives import from_all_trainers
from slime.core.units import round_up
from slime.layers.block import WEIGHT_ALIGNMENT
from slime.layers.weights import Weight
from slime.memory.host import SharedBuffer, open_shared_buffer
from slime.models import ModelSpec
from slime.trainer.model import PolicyModel
from slime.trainer.uplink import Uplink


class ReferenceWeights:
    """Of one trainer's slice: the experts in one flat buffer, and all else in another."""

    def __init__(self, source: Path, spec: ModelSpec, weights: Sequence[Weight], dtype: torch.dtype) -> None:
        self.source, self._spec, self._dtype = source, spec, dtype
        kinds = ([weight for weight in weights if weight.is_expert == is_expert] for is_expert in (False, True))
        self._kinds = [kind for kind in kinds if kind]
        self._flats: list[torch.Tensor] = []
        self._owned: list[SharedBuffer] = []
        self._written: dict[Weight, torch.Tensor] = {}  # by this trainer
        self.borrowed_bytes = 0  # mapped here, but another trainer's
        self.travels = False  # from the host to a card, for each use

    def load_on(self, device: torch.device) -> None:
        for kind in self._kinds:
            self._flats.append(torch.zeros(sum(_lengths(kind)), dtype=self._dtype, device=device))
            self._load(_views(kind, self._flats[-1]))

    def load_shared(self, node: int, pin: bool) -> None:
        """All trainers call this. Of those on a node that need the same buffer, the first loads it."""
        self.travels = pin
        for kind in self._kinds:
            key = node, [(weight.name, weight.slices[0].stored_offset) for weight in kind]
            first, path = from_all_trainers(key).index(key), ""
            if first == dist.get_rank():
                self._owned.append(buffer := SharedBuffer(sum(_lengths(kind)) * self._dtype.itemsize, pin))
                self._load(_views(kind, buffer.bytes.view(self._dtype)))
                path = buffer.path
            paths = from_all_trainers(path)
            self._flats.append((buffer.bytes if path else open_shared_buffer(paths[first], pin)).view(self._dtype))
            self.borrowed_bytes += 0 if path else self._flats[-1].nbytes

    def tensors(self) -> dict[Weight, torch.Tensor]:
        return self._views(self._flats)

    def copy_from(self, parameters: Mapping[Weight, torch.Tensor]) -> None:
        """All trainers call this, and none returns before all buffers are written."""
        from_all_trainers(None)
        for weight, tensor in self._written.items():
            tensor.copy_(parameters[weight].data)
        from_all_trainers(None)

    @contextlib.contextmanager
    def in_place_of(self, model: PolicyModel, uplink: Uplink, at_once: bool) -> Iterator[None]:
        """The policy's weights stay where they are, and nothing is copied back.

        From the host, these come while the model runs, and each layer waits for its own, unless they come `at_once`.
        """
        own = {weight: parameter.data for weight, parameter in model.weights.items()}
        device, homes = next(iter(own.values())).device, self.tensors()
        rooms = [torch.empty_like(flat, device=device) if self.travels else flat for flat in self._flats]
        tensors = self._views(rooms)
        with contextlib.ExitStack() as stack:
            stack.callback(_point, model, own)
            _point(model, tensors)
            for layer, weights in _in_order_of_use(model, at_once) if self.travels else ():
                arrival = uplink.send((tensors[weight], homes[weight]) for weight in weights)
                stack.callback(arrival.wait)
                if layer is None:
                    arrival.wait()
                else:
                    stack.enter_context(layer.register_forward_pre_hook(functools.partial(_wait, arrival)))
            yield

    def _views(self, flats: Sequence[torch.Tensor]) -> dict[Weight, torch.Tensor]:
        pairs = zip(self._kinds, flats, strict=True)
        return {weight: view for kind, flat in pairs for weight, view in _views(kind, flat).items()}

    def _load(self, tensors: dict[Weight, torch.Tensor]) -> None:
        load_weights(self.source, self._spec, tensors)
        self._written |= tensors


def _in_order_of_use(model: PolicyModel, at_once: bool) -> list[tuple[Any, list[Weight]]]:
    """The weights that must be there at the start, and before each layer. The last one's include all after it."""
    if at_once:
        return [(None, list(model.weights))]
    left = {parameter: weight for weight, parameter in model.weights.items()}
    *layers, last = model.decoder.layers
    groups = [(None, [left.pop(model.embedding.word_embeddings.weight)])] if model.pre_process else []
    groups += [(layer, list(map(left.pop, layer.parameters()))) for layer in layers]
    return [*groups, (last, list(left.values()))]


def _wait(arrival: Any, *_: object) -> None:
    arrival.wait()


def _point(model: PolicyModel, tensors: Mapping[Weight, torch.Tensor]) -> None:
    for weight, tensor in tensors.items():
        model.weights[weight].data = tensor


def _lengths(weights: Sequence[Weight]) -> list[int]:
    return [round_up(weight.numel, WEIGHT_ALIGNMENT) for weight in weights]


def _views(weights: Sequence[Weight], flat: torch.Tensor) -> dict[Weight, torch.Tensor]:
    runs = zip(weights, flat.split(_lengths(weights)), strict=True)
    return {weight: run[: weight.numel].view(weight.shape) for weight, run in runs}
