"""Grouped-query attention with rotary positions."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from slime.config.layout import ModelShard
from slime.layers.block import Block, Divisor, PassLayout
from slime.layers.rope import RoPE
from slime.layers.weights import (
    Size,
    StoredSlice,
    Weight,
    column_parallel,
    replicated,
    row_parallel,
    slice_of,
    weight_of,
)

if TYPE_CHECKING:
    from torch import nn

    from slime.layers import inference
    from slime.layers.megatron.decoder import BuildContext


@dataclass(frozen=True)
class Attention(Block):
    input_size: int
    hidden_size: int  # of the output
    num_heads: int
    num_kv_heads: int
    head_dim: int
    rope: RoPE
    qkv_bias: bool = False
    qk_norm_eps: float | None = None  # set if each head's queries and keys go through an RMS norm
    window: int | None = None  # a sliding window: how many tokens a query sees, its own included
    qk_norm_zero_centered: bool = False
    has_output_gate: bool = False  # each head's query is followed by a sigmoid gate for its output

    hf_name = "self_attn"
    first_gemm = "linear_qkv"
    state_shapes = ()  # an engine keeps nothing for a request beyond its tokens' keys and values

    @property
    def q_size(self) -> int:
        return self.num_heads * self.head_dim

    @property
    def q_proj_size(self) -> int:
        return 2 * self.q_size if self.has_output_gate else self.q_size

    @property
    def kv_size(self) -> int:
        return self.num_kv_heads * self.head_dim

    @property
    def cache_shape(self) -> Size:
        """The shape of one token's entry in the KV cache."""
        return 2, self.num_kv_heads, self.head_dim

    def cache_size(self, engine_tp_size: int) -> int:
        """Return the KV cache of one token on one engine rank. With more ranks than KV heads, heads are copied."""
        return 2 * self.kv_size // min(engine_tp_size, self.num_kv_heads)

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        yield self._qkv("weight", (self.input_size,), shard)
        if self.qkv_bias:
            yield self._qkv("bias", (), shard)
        yield row_parallel("linear_proj.weight", "o_proj.weight", (self.hidden_size, self.q_size), shard.tensor)
        if self.qk_norm_eps is not None:
            yield replicated("q_layernorm.weight", "q_norm.weight", (self.head_dim,), shard)
            yield replicated("k_layernorm.weight", "k_norm.weight", (self.head_dim,), shard)

    def flags(self) -> dict[str, Any]:
        return self.rope.flags() | {
            "num_attention_heads": self.num_heads,
            "num_query_groups": self.num_kv_heads,
            "kv_channels": self.head_dim,
            "rotary_percent": self.rope.dim / self.head_dim,
            "add_qkv_bias": self.qkv_bias,
            "qk_layernorm": self.qk_norm_eps is not None,
            "attention_output_gate": self.has_output_gate,
        }

    def flops(self, length: int) -> int:
        gemms = self.input_size * (self.q_proj_size + 2 * self.kv_size) + self.q_size * self.hidden_size
        return 2 * (gemms + self._twice_mean_keys(length) * self.q_size)

    def saved_activations(self, layout: PassLayout) -> float:
        has_kernel = self.rope.dim == self.head_dim and not self.rope.interleaved
        unfused = 0 if layout.is_fused and has_kernel else 1
        # Context parallelism gathers all keys and values, and each of a rank's two slices takes those before it.
        kv_copies = unfused + 4 * layout.context_parallel_size
        # A gate keeps its sigmoid, the gated output, and the projection that the queries are a view of.
        q_copies = 3 + unfused + (3 if self.has_output_gate else 0)
        return (q_copies * self.q_size + kv_copies * self.kv_size) / layout.shard.tensor.count

    def divisors(self, engine_tp_size: int) -> Iterator[Divisor]:
        yield Divisor("tensor_model_parallel_size", "key and value heads", self.num_kv_heads)
        yield Divisor("rollout_num_gpus_per_engine", "query heads", self.num_heads)
        if engine_tp_size % self.num_kv_heads:  # else the engine copies them
            yield Divisor("rollout_num_gpus_per_engine", "key and value heads", self.num_kv_heads)

    def build(self, context: "BuildContext") -> "nn.Module":
        from slime.layers.megatron.attention import AttentionModule

        return AttentionModule(self, context)

    def build_inference(self) -> "inference.Attention":
        from slime.layers import inference

        return inference.Attention(self)

    def _twice_mean_keys(self, length: int) -> int:
        """Return twice the mean number of keys that a query of a causal sequence sees."""
        window = min(self.window or length, length)
        return 2 * window - window * window // max(length, 1)

    def _qkv(self, kind: str, columns: Size, shard: ModelShard) -> Weight:
        """Return Megatron's fused QKV weight or bias: for each KV head, its queries, its key and its value."""
        rows = {"q_proj": self.q_proj_size, "k_proj": self.kv_size, "v_proj": self.kv_size}
        hf = tuple(slice_of(f"{name}.{kind}", (count, *columns), shard.tensor, 0) for name, count in rows.items())
        stored = slice_of(f"linear_qkv.{kind}", (sum(rows.values()), *columns), shard.tensor, 0)
        return weight_of(stored, StoredSlice(stored.shape, stored.offset, hf, self.num_kv_heads // shard.tensor.count))


@dataclass(frozen=True)
class WideNormAttention(Attention):
    """MiniMax-M2's attention, in which one norm spans the queries of all heads, and one their keys."""

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        yield from Attention.weights(replace(self, qk_norm_eps=None), shard)
        for name, size in ("q_norm.weight", self.q_size), ("k_norm.weight", self.kv_size):
            yield column_parallel(name, name, (size,), shard.tensor)

    def build(self, context: "BuildContext") -> "nn.Module":
        from slime.layers.megatron.attention import WideNormAttentionModule

        return WideNormAttentionModule(self, context)

    def build_inference(self) -> "inference.Attention":
        from slime.layers import inference

        return inference.WideNormAttention(self)
