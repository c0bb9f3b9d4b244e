"""The vision tower of Qwen3-VL and Qwen3.5, which turns an image's patches into the embeddings of its tokens."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from slime.config.layout import ModelShard
from slime.core.image_tokens import ImageTokens
from slime.layers.weights import Size, Weight, replicated

if TYPE_CHECKING:
    import torch

    from slime.data.image_batches import Image
    from slime.layers.vision_module import VisionModule

PASS_PATCHES = 4096  # that the tower reads at once. A larger image goes alone, and its blocks are recomputed


@dataclass(frozen=True)
class VisionTower:
    """Transformers' vision transformer, which each rank of the first pipeline stage holds whole."""

    depth: int
    hidden_size: int
    ffn_size: int
    output_size: int
    num_positions: int
    patch_shape: Size  # channels, frames, height and width
    num_heads: int
    activation: str
    deepstack: tuple[int, ...]  # these blocks' outputs are also added after the first decoder layers, one each
    tokens: ImageTokens = field(compare=False)
    sglang_obstacle: str | None = field(default=None, compare=False)  # why SGLang would misplace the images' tokens

    name = "visual"
    hf_name = "model.visual"

    @property
    def merged_patches(self) -> int:
        """The patches that make one token."""
        return self.tokens.merge_size**2

    @property
    def patch_values(self) -> int:
        return math.prod(self.patch_shape)

    @property
    def feature_size(self) -> int:
        """The elements that the tower gives for one token."""
        return (1 + len(self.deepstack)) * self.output_size

    def hf_shapes(self) -> dict[str, Size]:
        return {f"{self.hf_name}.{name}": shape for name, shape in self._shapes().items()}

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        for name, shape in self._shapes().items():
            weight = replicated(name, name, shape, shard)
            if len(shape) > 2:  # a checkpoint's slices are matrices
                [stored], matrix = weight.slices, (shape[0], math.prod(shape[1:]))
                slices = (replace(stored, shape=matrix, stored_offset=(0, 0)),)
                weight = replace(weight, stored_shape=matrix, slices=slices)
            is_linear = len(shape) == 2 and not name.startswith("pos_embed.")
            yield replace(weight.within(self.name, self.hf_name), is_linear=is_linear)

    def saved_activations(self, patches: int) -> int:
        """Return the most elements that the backward pass over so many patches keeps."""
        block, merger = 10 * self.hidden_size + 2 * self.ffn_size, 4 * self.hidden_size
        blocks = self.depth * block if patches <= PASS_PATCHES else self.depth * self.hidden_size + block
        return patches * (self.patch_values + blocks + (1 + len(self.deepstack)) * merger)

    def forward_activations(self, patches: int) -> int:
        """Return the most elements that exist at once in a forward pass. Queries and keys rotate in float32."""
        return patches * (self.patch_values + 16 * self.hidden_size + self.feature_size // self.merged_patches)

    def build(self, device: "torch.device") -> "VisionModule":
        """Build the module, for the trainer or the embedded engine. Its parameters take no memory yet."""
        from slime.layers.vision_module import VisionModule

        return VisionModule(self, device)

    def _shapes(self) -> dict[str, Size]:
        hidden, merged = self.hidden_size, self.hidden_size * self.merged_patches
        block = {
            "norm1": (hidden,),
            "attn.qkv": (3 * hidden, hidden),
            "attn.proj": (hidden, hidden),
            "norm2": (hidden,),
            "mlp.linear_fc1": (self.ffn_size, hidden),
            "mlp.linear_fc2": (hidden, self.ffn_size),
        }
        with_bias: dict[str, Size] = {
            "patch_embed.proj": (hidden, *self.patch_shape),
            **{f"blocks.{number}.{name}": shape for number in range(self.depth) for name, shape in block.items()},
        }
        mergers = {"merger": hidden} | {f"deepstack_merger_list.{n}": merged for n in range(len(self.deepstack))}
        for merger, norm_size in mergers.items():
            with_bias[f"{merger}.norm"] = (norm_size,)
            with_bias[f"{merger}.linear_fc1"] = (merged, merged)
            with_bias[f"{merger}.linear_fc2"] = (self.output_size, merged)
        shapes: dict[str, Size] = {"pos_embed.weight": (self.num_positions, hidden)}
        for name, shape in with_bias.items():
            shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
        return shapes


def in_passes(images: Sequence["Image"]) -> Iterator[list["Image"]]:
    """Yield the images in runs that the tower reads at once."""
    run: list[Image] = []
    for image in images:
        if run and sum(len(each.pixel_values) for each in (*run, image)) > PASS_PATCHES:
            yield run
            run = []
        run.append(image)
    if run:
        yield run
