"""Runs the vision tower once for each image of a step, however many micro-batches have that image.

The decoder reads an image's features as leaves, which collect the gradient of all its uses. After the last, the tower
reads the image again and takes that gradient back. So the tower's activations never lie beside the decoder's.
"""

import functools
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from slime.config.layout import Shard
from slime.data.image_batches import Image, PackedImages
from slime.data.packing import PackedSequence
from slime.layers.vision import in_passes

if TYPE_CHECKING:  # transformers' models take seconds to import
    from slime.layers.vision_module import VisionModule


@dataclass
class _Held:
    features: list[Tensor]  # as `VisionModule.features` gives them, in float32
    awaited: int = 0  # backward passes of the decoder that will add to their gradients


class ImageFeatures:
    """The features of the images that one rank's micro-batches use."""

    def __init__(
        self, tower: "VisionModule", layers: Sequence[torch.nn.Module], tensor: Shard, sequence_parallel: bool
    ) -> None:
        self._tower, self._tensor, self._sequence_parallel = tower, tensor, sequence_parallel
        self._held: dict[Image, _Held] = {}
        self.begin([])
        for level, layer in enumerate(layers[: len(tower.deepstack_visual_indexes)], 1):
            layer.register_forward_hook(functools.partial(self._add_deepstack, level), with_kwargs=True)

    def begin(self, micro_batches: Sequence[PackedSequence]) -> None:
        """Forget all features, and note which images these micro-batches will use."""
        self._held.clear()
        self._uses: defaultdict[Image, deque[int]] = defaultdict(deque)
        for number, packed in enumerate(micro_batches):
            for image in packed.images.images if packed.images else ():
                self._uses[image].append(number)
        # Features that wait for a later micro-batch take at most as many tokens as one has.
        self._idle_tokens = max((len(packed.tokens) for packed in micro_batches), default=0)

    def embed(self, embedded: Tensor, packed: PackedImages | None) -> Tensor:
        """Return a micro-batch's embeddings, [tokens, 1, hidden], with its images' in place of their placeholders."""
        images = packed.images if packed else []
        self._release(self._dispensable(images))
        if not packed:
            return embedded
        self._compute([image for image in images if image not in self._held])
        for image in images:
            if self._uses[image]:
                self._uses[image].popleft()
        embedded = embedded.index_copy(0, *self._rows_and_features(packed, 0, embedded))
        if embedded.requires_grad:
            self._await(images, 1)
            embedded.register_hook(lambda _: self._await(images, -1))
        return embedded

    def before(self, finalize: Callable[..., None]) -> Callable[..., None]:
        """Return Megatron's last step of a backward pass, preceded by the tower's."""

        def both(*arguments: Any, **options: Any) -> None:
            self._finish_backward()
            finalize(*arguments, **options)

        return both

    def _finish_backward(self) -> None:
        """Complete the tower's gradient, and sum it over the tensor-parallel ranks, which all call this."""
        self._release(list(self._held))
        if self._tensor.count > 1:  # also where each has it all: a GPU's sums vary, and the copies must stay equal
            for parameter in self._trained:
                dist.all_reduce(parameter.main_grad, group=parallel_state.get_tensor_model_parallel_group())

    @property
    def _trained(self) -> list[Any]:
        return [parameter for parameter in self._tower.parameters() if parameter.requires_grad]

    def _compute(self, images: list[Image]) -> None:
        trains = torch.is_grad_enabled() and bool(images and self._trained)
        for run in in_passes(images):
            with torch.no_grad():
                levels = [level.split([image.tokens for image in run]) for level in self._tower.features(run)]
            for image, *own in zip(run, *levels, strict=True):
                self._held[image] = _Held([item.to(torch.float32, copy=True).requires_grad_(trains) for item in own])

    def _dispensable(self, needed: list[Image]) -> list[Image]:
        """Return the images that will not be used again, and those that wait longest if too many wait."""
        idle = [image for image, held in self._held.items() if not held.awaited and image not in needed]
        waiting = sorted((image for image in idle if self._uses[image]), key=lambda image: self._uses[image][0])
        while sum(image.tokens for image in waiting) > self._idle_tokens:
            waiting.pop()
        return [image for image in idle if image not in waiting]

    def _release(self, images: list[Image]) -> None:
        """Drop these images' features, after a backward pass through the tower with the gradient that they have."""
        gradients = {image: [leaf.grad for leaf in self._held.pop(image).features] for image in images}
        copies = 1 if self._sequence_parallel else self._tensor.count  # of the same gradient, on the other ranks
        for run in in_passes([image for image in images if gradients[image][0] is not None]):
            by_level: Any = zip(*(gradients.pop(image) for image in run), strict=True)
            # A model with fewer layers than DeepStack levels leaves the last unused.
            levels = [torch.cat(parts) / copies for parts in by_level if parts[0] is not None]
            with torch.enable_grad():
                pairs = zip(self._tower.features(run), levels, strict=False)
                trained = [(output, gradient.to(output.dtype)) for output, gradient in pairs if output.requires_grad]
            torch.autograd.backward([output for output, _ in trained], [gradient for _, gradient in trained])

    def _await(self, images: list[Image], change: int) -> None:
        for image in images:
            self._held[image].awaited += change

    def _add_deepstack(self, level: int, _layer: Any, _inputs: Any, options: dict[str, Any], output: Any) -> Any:
        if not (packed := options["packed_seq_params"].packed.images):
            return output
        hidden, *rest = output
        return hidden.index_add(0, *self._rows_and_features(packed, level, hidden)), *rest

    def _rows_and_features(self, packed: PackedImages, level: int, hidden: Tensor) -> tuple[Tensor, Tensor]:
        """Return the rows of `hidden` that are images' tokens, and their features of one level."""
        sources = packed.sources
        if self._sequence_parallel:
            sources = sources.chunk(self._tensor.count)[self._tensor.index]
        rows = (sources >= 0).nonzero().squeeze(1)
        rows, sources = (index.to(hidden.device, non_blocking=True) for index in (rows, sources[rows]))
        features = torch.cat([self._held[image].features[level] for image in packed.images])
        return rows, features.index_select(0, sources).to(hidden.dtype)[:, None]
