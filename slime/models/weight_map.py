"""The one mapping between Megatron's parameters, torch_dist keys and Hugging Face tensors. It works both ways."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from slime.config.shape import ModelShape

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class Weight:
    """A Megatron parameter. Its rows form `groups` equal runs, and each run holds a share of each part in turn."""

    name: str
    key: str  # in torch_dist, where the layers are stacked along a first axis
    shape: tuple[int, ...]
    parts: tuple[tuple[str, int], ...]  # Hugging Face names, with their rows. Rows left over are padding
    layer: int | None = None
    groups: int = 1

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def unpadded_rows(self) -> int:
        return sum(rows for _, rows in self.parts)

    def hf_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: (rows, *self.shape[1:]) for name, rows in self.parts}

    def hf_views(self, tensor: "torch.Tensor") -> dict[str, "torch.Tensor"]:
        """Views to read or write. With several groups, a view has a first axis for them."""
        rows = tensor[: self.unpadded_rows]
        if self.groups == 1:
            views = rows.split([count for _, count in self.parts])
        else:
            views = rows.unflatten(0, (self.groups, -1)).split([count // self.groups for _, count in self.parts], 1)
        return dict(zip(self.hf_shapes(), views, strict=True))


def model_weights(shape: ModelShape) -> list[Weight]:
    table = (shape.padded_vocab_size, shape.hidden_size)
    whole = [
        ("embedding.word_embeddings.weight", table, "model.embed_tokens.weight", shape.vocab_size),
        ("decoder.final_layernorm.weight", (shape.hidden_size,), "model.norm.weight", shape.hidden_size),
    ]
    if shape.untie_embeddings_and_output_weights:
        whole.append(("output_layer.weight", table, "lm_head.weight", shape.vocab_size))
    weights = [Weight(name, name, size, ((hf_name, rows),)) for name, size, hf_name, rows in whole]
    return weights + [weight for layer in range(shape.num_layers) for weight in _layer_weights(shape, layer)]


# Checkpoints name these norms as Transformer Engine does, which fuses each with the product after it.
_STORED_AS = {
    "input_layernorm.weight": "self_attention.linear_qkv.layer_norm_weight",
    "pre_mlp_layernorm.weight": "mlp.linear_fc1.layer_norm_weight",
}


def _layer_weights(shape: ModelShape, layer: int) -> list[Weight]:
    def weight(name: str, parts: dict[str, int], columns: int | None = None, groups: int = 1) -> Weight:
        rows, suffix = sum(parts.values()), name.rpartition(".")[2]
        return Weight(
            name=f"decoder.layers.{layer}.{name}",
            key=f"decoder.layers.{_STORED_AS.get(name, name)}",
            shape=(rows, columns) if columns else (rows,),
            parts=tuple((f"model.layers.{layer}.{part}.{suffix}", count) for part, count in parts.items()),
            layer=layer,
            groups=groups,
        )

    hidden, ffn, groups = shape.hidden_size, shape.ffn_hidden_size, shape.num_query_groups
    qkv = {
        "self_attn.q_proj": shape.query_width,
        "self_attn.k_proj": shape.kv_width,
        "self_attn.v_proj": shape.kv_width,
    }
    weights = [
        weight("input_layernorm.weight", {"input_layernorm": hidden}),
        weight("self_attention.linear_qkv.weight", qkv, hidden, groups),
        weight("self_attention.linear_proj.weight", {"self_attn.o_proj": hidden}, shape.query_width),
        weight("pre_mlp_layernorm.weight", {"post_attention_layernorm": hidden}),
        weight("mlp.linear_fc1.weight", {"mlp.gate_proj": ffn, "mlp.up_proj": ffn}, hidden),
        weight("mlp.linear_fc2.weight", {"mlp.down_proj": hidden}, ffn),
    ]
    if shape.add_qkv_bias:
        weights.append(weight("self_attention.linear_qkv.bias", qkv, groups=groups))
    if shape.qk_layernorm:
        weights += [
            weight(f"self_attention.{side}_layernorm.weight", {f"self_attn.{side}_norm": shape.kv_channels})
            for side in "qk"
        ]
    return weights
