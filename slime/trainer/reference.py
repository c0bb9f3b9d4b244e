"""A frozen model, the reference or a teacher: another set of weights that the policy's modules run on for a while."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from slime.checkpoint.weights import load_weights
from slime.core.collectives import from_all_ranks
from slime.core.units import round_up
from slime.layers.block import WEIGHT_ALIGNMENT
from slime.layers.weights import Weight
from slime.memory.host import SharedBuffer, open_shared_buffer
from slime.models import ModelSpec
from slime.trainer.model import PolicyModel
from slime.trainer.offload import H2DStream


class ReferenceWeights:
    """One rank's shard of a frozen model: the experts in one flat buffer, and all else in another."""

    def __init__(self, source: Path, spec: ModelSpec, weights: Sequence[Weight], dtype: torch.dtype) -> None:
        self.source, self._spec, self._dtype = source, spec, dtype
        self._buffers = {weight: torch.zeros(weight.shape) for weight in weights if weight.is_buffer}  # on the host
        if self._buffers:
            load_weights(source, spec, self._buffers)
        weights = [weight for weight in weights if not weight.is_buffer]
        kinds = ([weight for weight in weights if weight.is_expert == is_expert] for is_expert in (False, True))
        self._kinds = [kind for kind in kinds if kind]
        self._flats: list[torch.Tensor] = []
        self._owned: list[SharedBuffer] = []
        self._written = dict(self._buffers)  # by this rank
        self.borrowed_bytes = 0  # mapped here, but another rank's
        self.is_offloaded = False  # if so, each use copies it from the host to the GPU

    def load_on(self, device: torch.device) -> None:
        for kind in self._kinds:
            self._flats.append(torch.zeros(sum(_lengths(kind)), dtype=self._dtype, device=device))
            self._load(_views(kind, self._flats[-1]))

    def load_shared(self, node: int, pin: bool) -> None:
        """Load into shared host memory, once for the ranks of a node that need the same shard. All ranks call this."""
        self.is_offloaded = pin
        for is_expert in False, True:  # a pipeline stage may lack one of the two, and must still take part
            kind = next((kind for kind in self._kinds if kind[0].is_expert == is_expert), [])
            key = node, [(weight.key, weight.name, weight.slices[0].stored_offset) for weight in kind]
            first, path = from_all_ranks(key).index(key), ""
            if kind and first == dist.get_rank():
                self._owned.append(buffer := SharedBuffer(sum(_lengths(kind)) * self._dtype.itemsize, pin))
                self._load(_views(kind, buffer.bytes.view(self._dtype)))
                path = buffer.path
            paths = from_all_ranks(path)
            if not kind:
                continue
            self._flats.append((buffer.bytes if path else open_shared_buffer(paths[first], pin)).view(self._dtype))
            self.borrowed_bytes += 0 if path else self._flats[-1].nbytes

    def tensors(self) -> dict[Weight, torch.Tensor]:
        return self._views(self._flats) | self._buffers

    def copy_from(self, parameters: Mapping[Weight, torch.Tensor]) -> None:
        """Overwrite the weights with `parameters`. All ranks call this, and none returns before all are done."""
        from_all_ranks(None)
        for weight, tensor in self._written.items():
            tensor.copy_(parameters[weight].data)
        from_all_ranks(None)

    @contextlib.contextmanager
    def in_place_of(self, model: PolicyModel, h2d_stream: H2DStream, at_once: bool) -> Iterator[None]:
        """Run `model` on these weights within the context. Its own stay where they are.

        Offloaded weights are copied while the model runs, and each layer waits for its own, unless `at_once` is set.
        """
        own = {weight: parameter.data for weight, parameter in model.tensors.items()}
        device, sources = next(iter(own.values())).device, self.tensors()
        buffers = [torch.empty_like(flat, device=device) if self.is_offloaded else flat for flat in self._flats]
        tensors = self._views(buffers) | {weight: tensor.to(device) for weight, tensor in self._buffers.items()}
        with contextlib.ExitStack() as stack:
            stack.callback(_point, model, own)
            _point(model, tensors)
            if self.is_offloaded:
                for layer, weights in _in_order_of_use(model, at_once):
                    copy_event = h2d_stream.send(
                        (tensors[weight], sources[weight]) for weight in weights if weight in sources
                    )
                    stack.callback(copy_event.wait)
                    if layer is None:
                        copy_event.wait()
                    else:
                        stack.enter_context(layer.register_forward_pre_hook(functools.partial(_wait, copy_event)))
            yield

    def _views(self, flats: Sequence[torch.Tensor]) -> dict[Weight, torch.Tensor]:
        pairs = zip(self._kinds, flats, strict=True)
        return {weight: view for kind, flat in pairs for weight, view in _views(kind, flat).items()}

    def _load(self, tensors: dict[Weight, torch.Tensor]) -> None:
        load_weights(self.source, self._spec, tensors)
        self._written |= tensors


class AdapterReference:
    """LoRA's reference: the policy without its adapters or, after `copy_from`, with those of that time."""

    def __init__(self) -> None:
        self._copies: dict[Weight, torch.Tensor] = {}

    def copy_from(self, model: PolicyModel) -> None:
        self._copies.clear()  # first, so that there are never two sets
        self._copies = {weight: model.tensors[weight].data.clone() for weight in model.adapters.weights}

    @contextlib.contextmanager
    def in_place_of(self, model: PolicyModel) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(_point, model, {weight: model.tensors[weight].data for weight in self._copies})
            _point(model, self._copies)
            if not self._copies:
                stack.enter_context(model.adapters.disabled())
            yield


def _in_order_of_use(model: PolicyModel, at_once: bool) -> list[tuple[Any, list[Weight]]]:
    """Group the weights by the layer that waits for them, or None for the start. The last group has all the rest."""
    if at_once:
        return [(None, list(model.weights))]
    left = {parameter: weight for weight, parameter in model.weights.items()}
    *layers, last = model.decoder.layers
    first = [model.embedding.word_embeddings.weight] if model.pre_process else []
    first += model.visual.parameters() if model.image_features else []
    groups = [(None, list(map(left.pop, first)))] if first else []
    groups += [(layer, list(map(left.pop, layer.parameters()))) for layer in layers]
    return [*groups, (last, list(left.values()))]


def _wait(copy_event: Any, *_: object) -> None:
    copy_event.wait()


def _point(model: PolicyModel, tensors: Mapping[Weight, torch.Tensor]) -> None:
    for weight, tensor in tensors.items():
        model.tensors[weight].data = tensor


def _lengths(weights: Sequence[Weight]) -> list[int]:
    return [round_up(weight.numel, WEIGHT_ALIGNMENT) for weight in weights]


def _views(weights: Sequence[Weight], flat: torch.Tensor) -> dict[Weight, torch.Tensor]:
    runs = zip(weights, flat.split(_lengths(weights)), strict=True)
    return {weight: run[: weight.numel].view(weight.shape) for weight, run in runs}
