"""The vision tower of a vision-language model. It is not trained, and passes unchanged to the engines."""

from dataclasses import dataclass

from slime.layers.weights import Size


@dataclass(frozen=True)
class VisionTower:
    """Qwen3.5's vision transformer."""

    depth: int
    hidden_size: int
    ffn_size: int
    output_size: int
    num_positions: int
    patch_shape: Size  # channels, frames, height and width
    merged_patches: int  # that make one token

    hf_name = "model.visual"

    def hf_shapes(self) -> dict[str, Size]:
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
            "merger.norm": (hidden,),
            "merger.linear_fc1": (merged, merged),
            "merger.linear_fc2": (self.output_size, merged),
        }
        shapes: dict[str, Size] = {f"{self.hf_name}.pos_embed.weight": (self.num_positions, hidden)}
        for name, shape in with_bias.items():
            shapes |= {f"{self.hf_name}.{name}.weight": shape, f"{self.hf_name}.{name}.bias": shape[:1]}
        return shapes
