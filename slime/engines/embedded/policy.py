"""The policy: a model of any family, whose parameters have the names of the tensors in its files.

Importing transformers would take longer than the rest of the start-up, and its caches grow as they go.
"""

import functools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn

from slime.checkpoint.hf_weights import HuggingFaceWeights, as_stored
from slime.config.layout import Shard
from slime.core.errors import UsageError
from slime.data.image_batches import Image, PackedImages
from slime.engines.embedded.kv_cache import DecodePass, PromptPass
from slime.engines.embedded.region import Region
from slime.layers import GatedDeltaNet, VisionTower
from slime.layers.fp8 import is_quantized, is_scale, scale_name
from slime.layers.inference import Advance, Fp8Linear, Linear, place
from slime.layers.kernels.fp8 import E4M3, dequantize_blocks, quantize_weight
from slime.layers.kernels.rope import Rotation, cos_sin_cache, inverse_frequencies, look_up
from slime.layers.vision import in_passes
from slime.layers.weights import hf_shapes, slice_of
from slime.models import ModelSpec, load_spec


class _Decoder(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.embed_tokens = Linear(spec.vocab_size, spec.hidden_size)
        self.layers = nn.ModuleList(layer.build_inference() for layer in spec.layers)
        self.norm = spec.norm.build_inference()


class Policy(nn.Module):
    """The model, for positions below `length`. All its weights live in `region`."""

    def __init__(
        self,
        folder: Path,
        dtype: torch.dtype,
        length: int,
        keeps_head_tied: bool = False,
        reads_images: bool = False,
        fp8: bool = False,
    ) -> None:
        super().__init__()
        self.spec = spec = load_spec(folder) if keeps_head_tied else as_stored(load_spec(folder), folder)
        place(self, spec.hf_prefix, _Decoder(spec))
        self.lm_head = self.decoder.embed_tokens if spec.head.is_tied else Linear(spec.vocab_size, spec.hidden_size)
        if reads_images and not spec.vision:
            raise UsageError(f"--enable-multimodal needs a model with a vision tower, and {folder} has none.")
        if reads_images and spec.vision:
            place(self, spec.vision.hf_name, spec.vision.build(torch.device("cpu")).requires_grad_(False))
        else:
            for name, shape in spec.frozen_shapes().items():  # never run, but synced as in SGLang
                place(self, name, nn.Parameter(torch.empty(shape), requires_grad=False))
        ropes = {layer.attention.rope for layer in spec.layers if layer.attention.rope}
        self._cos_sin_caches = {rope: cos_sin_cache(rope, length, dtype) for rope in ropes}
        own_dtypes = dict.fromkeys(hf_shapes(weight for weight in spec.weights() if weight.is_buffer), torch.float32)
        self._quantized: dict[str, Fp8Linear] = {}
        for name in filter(is_quantized, spec.hf_shapes() if fp8 else ()):
            path = name.removesuffix(".weight")
            self._quantized[name] = Fp8Linear(cast(Linear, self.get_submodule(path)))
            place(self, path, self._quantized[name])
            own_dtypes |= {name: E4M3, scale_name(name): torch.float32}
        tensors = [*self.parameters(), *(linear.dequantized for linear in self._quantized.values())]
        dtypes = [own_dtypes.get(name, dtype) for name, _ in self.named_parameters()] + [dtype] * len(self._quantized)
        self.region = Region([weight.shape for weight in tensors], dtypes)
        for weight, view in zip(tensors, self.region.tensors, strict=True):
            weight.data = view
        self.load(folder)

    @property
    def decoder(self) -> _Decoder:
        return cast(_Decoder, self.get_submodule(self.spec.hf_prefix))

    def forward(
        self,
        tokens: Tensor,
        step: PromptPass | DecodePass,
        aux_layers: Collection[int],
        recur: Callable[[int, Advance, Tensor], Tensor] | None = None,
        images: PackedImages | None = None,
    ) -> tuple[Tensor, Tensor, dict[int, Tensor]]:
        """Return the last layer's output, the inputs of `aux_layers` side by side, and the chosen experts by layer."""
        hidden = self.decoder.embed_tokens.weight[tokens]
        rotations = {rope: look_up(rope, cache, step.positions) for rope, cache in self._cos_sin_caches.items()}
        deepstack: list[Tensor] = []
        if images:
            rows = (images.sources >= 0).nonzero().squeeze(1)
            hidden[rows], *deepstack = self._image_features(images.images, images.sources[rows])
            for rope in rotations:
                rotations[rope] = Rotation.at(images.rope_positions, inverse_frequencies(rope), hidden.dtype, rope)
        aux_hidden, experts = [hidden[:, :0]], {}
        for number, (block, layer) in enumerate(zip(self.spec.layers, self.decoder.layers, strict=True)):
            if number in aux_layers:
                aux_hidden.append(hidden)
            if isinstance(block.attention, GatedDeltaNet):
                assert recur, "a recurrent layer needs its states"
                hidden, chosen = layer(hidden, functools.partial(recur, number))
            else:
                hidden, chosen = layer(hidden, rotations[block.attention.rope], functools.partial(step.attend, number))
            if number < len(deepstack):
                hidden = hidden.index_add(0, rows, deepstack[number])
            if chosen is not None:
                experts[number] = chosen
        if self.spec.num_layers in aux_layers:
            aux_hidden.append(hidden)
        return hidden, torch.cat(aux_hidden, 1), experts

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.decoder.norm(hidden)).float()

    def _image_features(self, images: list[Image], rows: Tensor) -> list[Tensor]:
        """Return these rows of each of the tower's outputs."""
        tower: Any = self.get_submodule(VisionTower.hf_name)
        return [torch.cat(parts)[rows] for parts in zip(*map(tower.features, in_passes(images)), strict=True)]

    def load(self, folder: Path) -> None:
        source = HuggingFaceWeights(folder, self.spec)
        for name, weight in self.named_parameters():
            if linear := self._quantized.get(name):
                values, scales = quantize_weight(source.read_whole(name).to(linear.dequantized.dtype))
                weight.copy_(values)
                linear.weight_scale_inv.copy_(scales)
            elif not is_scale(name):
                weight.copy_(source.read(slice_of(name, tuple(weight.shape), Shard(), 0)))
        self.dequantize()

    def dequantize(self) -> None:
        """Compute, from new FP8 weights, the matrices that the GEMMs read."""
        for linear in self._quantized.values():
            linear.dequantized.copy_(dequantize_blocks(linear.weight, linear.weight_scale_inv))
