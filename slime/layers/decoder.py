"""A pre-norm decoder layer: attention and then an MLP, each added to the residual stream."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from slime.config.layout import ModelShard
from slime.layers.attention import Attention
from slime.layers.block import Block, Divisor, PassLayout
from slime.layers.gated_delta_net import GatedDeltaNet
from slime.layers.latent_attention import LatentAttention
from slime.layers.mlp import MLP, MoE
from slime.layers.norm import RMSNorm
from slime.layers.weights import Weight

if TYPE_CHECKING:
    from torch import nn

    from slime.layers import inference
    from slime.layers.megatron.decoder import BuildContext

_LINEAR = re.compile(r"\.(linear_\w+|in_proj|out_proj)\.weight$")  # Megatron's names; a router is none


class Child(NamedTuple):
    """A block of a layer, with the names that Megatron and Hugging Face give it."""

    name: str
    hf_name: str
    block: Block
    fused_into: str | None = None  # checkpoints name such a norm after the GEMM that Transformer Engine fuses it with


@dataclass(frozen=True)
class DecoderLayer(Block):
    norm: RMSNorm  # each of the layer's norms is like this one
    attention: Attention | LatentAttention | GatedDeltaNet
    mlp: MLP | MoE
    # Sandwich norms, on a branch's output before it joins the residual stream.
    has_post_attention_norm: bool = False
    has_post_mlp_norm: bool = False

    @property
    def full_attention(self) -> Attention:
        """The attention of a layer that is known to have a KV cache, such as a draft's. MLA counts as expanded."""
        assert not isinstance(self.attention, GatedDeltaNet)
        return self.attention.expanded if isinstance(self.attention, LatentAttention) else self.attention

    def children(self) -> Iterator[Child]:
        gemm = self.attention.first_gemm
        yield Child("input_layernorm", "input_layernorm", self.norm, f"self_attention.{gemm}" if gemm else None)
        yield Child("self_attention", self.attention.hf_name, self.attention)
        fused_into = "mlp.linear_fc1" if isinstance(self.mlp, MLP) else None
        yield Child("pre_mlp_layernorm", "post_attention_layernorm", self.norm, fused_into)
        yield Child("mlp", self.mlp.hf_name, self.mlp)
        if self.has_post_attention_norm:
            yield Child("post_self_attn_layernorm", "post_self_attn_layernorm", self.norm)
        if self.has_post_mlp_norm:
            yield Child("post_mlp_layernorm", "post_mlp_layernorm", self.norm)

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        for child in self.children():
            for weight in child.block.weights(shard):
                named = weight.within(child.name, child.hf_name)
                named = replace(named, is_linear=bool(_LINEAR.search(named.name)))
                yield replace(named, key=f"{child.fused_into}.layer_norm_weight") if child.fused_into else named

    def flags(self) -> dict[str, Any]:
        own = {"post_self_attn_layernorm": self.has_post_attention_norm, "post_mlp_layernorm": self.has_post_mlp_norm}
        return self.norm.flags() | self.attention.flags() | self.mlp.flags() | own

    def flops(self, length: int) -> int:
        return self.attention.flops(length) + self.mlp.flops(length)

    def saved_activations(self, layout: PassLayout) -> float:
        return sum(child.block.saved_activations(layout) for child in self.children())

    def divisors(self, engine_tp_size: int) -> Iterator[Divisor]:
        for child in self.children():
            yield from child.block.divisors(engine_tp_size)

    def build(self, context: "BuildContext") -> "nn.Module":
        from slime.layers.megatron.decoder import DecoderLayerModule

        return DecoderLayerModule(self, context)

    def build_inference(self) -> "inference.DecoderLayer":
        from slime.layers import inference

        return inference.DecoderLayer(self)
