"""Transformers' own vision tower, as the trainer and the embedded engine run it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig
from transformers.models.qwen3_vl.modeling_qwen3_vl import Qwen3VLVisionModel

from slime.data.image_batches import Image
from slime.layers.vision import PASS_PATCHES, VisionTower

# cuDNN would make a plan for each new size of image.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class VisionModule(Qwen3VLVisionModel):
    """Qwen3-VL's tower. Qwen3.5's is the same without DeepStack."""

    def __init__(self, block: VisionTower, device: torch.device) -> None:
        channels, frames, patch_size, _ = block.patch_shape
        config = Qwen3VLVisionConfig(
            depth=block.depth,
            hidden_size=block.hidden_size,
            hidden_act=block.activation,
            intermediate_size=block.ffn_size,
            num_heads=block.num_heads,
            in_channels=channels,
            patch_size=patch_size,
            spatial_merge_size=block.tokens.merge_size,
            temporal_patch_size=frames,
            out_hidden_size=block.output_size,
            num_position_embeddings=block.num_positions,
            deepstack_visual_indexes=list(block.deepstack),
            attn_implementation="sdpa",
        )
        with torch.device("meta"):
            super().__init__(config)
        for module in self.modules():
            for name, parameter in list(module.named_parameters(recurse=False)):
                setattr(module, name, nn.Parameter(torch.empty(()).expand(parameter.shape)))
        for name, buffer in self._rotary_buffers().items():
            setattr(self.rotary_pos_emb, name, buffer.to(device))
        self.patch_embed.forward = functools.partial(_embed_patches, self.patch_embed.proj)
        for layer in self.blocks:
            layer.forward = functools.partial(_run_block, layer.forward)

    def features(self, images: Sequence[Image]) -> list[Tensor]:
        """Return the embeddings of the images' tokens, and then what DeepStack adds after each of the first layers."""
        weight = self.pos_embed.weight
        pixels = torch.cat([image.pixel_values.to(weight.device).to(weight.dtype) for image in images])
        grids = torch.tensor([(1, *image.grid) for image in images]).to(weight.device, non_blocking=True)
        output = self(pixels, grid_thw=grids, return_dict=True)
        return [output.pooler_output, *output.deepstack_features]

    def _rotary_buffers(self) -> dict[str, Tensor]:
        """Compute the buffers that the meta device has left empty."""
        rotary = self.rotary_pos_emb
        return dict(type(rotary)(rotary.dim).named_buffers())


def _embed_patches(convolution: nn.Conv3d, patches: Tensor) -> Tensor:
    """Apply a convolution whose kernel covers a whole patch as the matrix product that it is, which is faster."""
    return nn.functional.linear(patches, convolution.weight.flatten(1), convolution.bias)


def _run_block(forward: Callable[..., Tensor], hidden: Tensor, **options: Any) -> Tensor:
    def run(hidden: Tensor) -> Tensor:
        with sdpa_kernel(_ATTENTION_KERNELS):
            return forward(hidden, **options)

    recomputes = torch.is_grad_enabled() and len(hidden) > PASS_PATCHES
    return checkpoint(run, hidden, use_reentrant=False) if recomputes else run(hidden)
