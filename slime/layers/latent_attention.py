"""Multi-head latent attention (MLA), as in DeepSeek-V3."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from slime.config.layout import ModelShard
from slime.layers.attention import Attention
from slime.layers.block import Block, Divisor, PassLayout
from slime.layers.rope import RoPE, YaRN
from slime.layers.weights import Size, Weight, column_parallel, replicated, row_parallel

if TYPE_CHECKING:
    from torch import nn

    from slime.layers import inference
    from slime.layers.megatron.decoder import BuildContext

LATENT_NORM_EPS = 1e-6  # whatever rms_norm_eps says, in DeepSeek's code and in transformers


@dataclass(frozen=True)
class LatentAttention(Block):
    """Keys and values are projections of a narrow latent. A KV cache holds that, and one rotary key for all heads.

    Tensor parallelism splits the heads. Each rank has the whole of the projections down to the latents.
    """

    hidden_size: int
    num_heads: int
    q_rank: int | None  # the width of the queries' latent, if they have one
    kv_rank: int
    nope_dim: int  # the channels of a query or key that do not rotate
    value_dim: int
    rope: RoPE

    hf_name = "self_attn"
    first_gemm = None
    state_shapes = ()
    window = None

    @property
    def qk_dim(self) -> int:
        return self.nope_dim + self.rope.dim

    @property
    def softmax_scale(self) -> float:
        yarn = self.rope.scaling
        gain = yarn.gain(yarn.mscale_all_dim) if isinstance(yarn, YaRN) else 1.0
        return gain**2 / math.sqrt(self.qk_dim)

    @property
    def expanded(self) -> Attention:
        """The plain attention that the trainer runs. Its kernels want one width, so narrower heads are padded."""
        hidden, heads = self.hidden_size, self.num_heads
        return Attention(hidden, hidden, heads, heads, max(self.qk_dim, self.value_dim), self.rope)

    @property
    def cache_shape(self) -> Size:
        """The shape of one token's entry in the KV cache, which serves as both key and value."""
        return 1, 1, self.kv_rank + self.rope.dim

    def cache_size(self, engine_tp_size: int) -> int:
        """Return the KV cache of one token on one engine rank. Each rank has all of it."""
        return self.kv_rank + self.rope.dim

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        hidden, heads, tensor = self.hidden_size, self.num_heads, shard.tensor
        if self.q_rank:
            yield replicated("linear_q_down_proj.weight", "q_a_proj.weight", (self.q_rank, hidden), shard)
            yield _latent_norm("q", self.q_rank, shard)
            yield column_parallel(
                "linear_q_up_proj.weight", "q_b_proj.weight", (heads * self.qk_dim, self.q_rank), tensor
            )
        else:
            yield column_parallel("linear_q_proj.weight", "q_proj.weight", (heads * self.qk_dim, hidden), tensor)
        down, up = (self.kv_rank + self.rope.dim, hidden), (heads * (self.nope_dim + self.value_dim), self.kv_rank)
        yield replicated("linear_kv_down_proj.weight", "kv_a_proj_with_mqa.weight", down, shard)
        yield _latent_norm("kv", self.kv_rank, shard)
        yield column_parallel("linear_kv_up_proj.weight", "kv_b_proj.weight", up, tensor)
        yield row_parallel("linear_proj.weight", "o_proj.weight", (hidden, heads * self.value_dim), tensor)

    def flags(self) -> dict[str, Any]:
        return self.rope.flags() | {
            "multi_latent_attention": True,
            "num_attention_heads": self.num_heads,
            "num_query_groups": self.num_heads,
            "q_lora_rank": self.q_rank,
            "kv_lora_rank": self.kv_rank,
            "qk_head_dim": self.nope_dim,
            "qk_pos_emb_head_dim": self.rope.dim,
            "v_head_dim": self.value_dim,
            "qk_layernorm": True,
            "rotary_interleaved": False,  # Megatron's MLA pairs neighbours without being told
        }

    def flops(self, length: int) -> int:
        return 2 * self._matrix_elements + length * self.num_heads * (self.qk_dim + self.value_dim)

    @functools.cached_property
    def _matrix_elements(self) -> int:
        return sum(weight.numel for weight in self.weights(ModelShard(range(1))) if len(weight.shape) > 1)

    def saved_activations(self, layout: PassLayout) -> float:
        latents = 2 * ((self.q_rank or 0) + self.kv_rank) / layout.sequence_parallel_size
        # The kernel keeps queries, keys, values and its output. Under context parallelism, those of all ranks' tokens.
        copies = 4 if layout.context_parallel_size == 1 else 2 + 4 * layout.context_parallel_size
        heads = copies * self.expanded.head_dim + self.value_dim
        return latents + self.num_heads * heads / layout.shard.tensor.count

    def divisors(self, engine_tp_size: int) -> Iterator[Divisor]:
        for option in "tensor_model_parallel_size", "rollout_num_gpus_per_engine":
            yield Divisor(option, "attention heads", self.num_heads)

    def build(self, context: "BuildContext") -> "nn.Module":
        from slime.layers.megatron.latent_attention import LatentAttentionModule

        return LatentAttentionModule(self, context)

    def build_inference(self) -> "inference.LatentAttention":
        from slime.layers import inference

        return inference.LatentAttention(self)


def _latent_norm(kind: str, size: int, shard: ModelShard) -> Weight:
    """Return a latent's norm, which checkpoints name after the GEMM that follows it."""
    weight = replicated(f"{kind}_layernorm.weight", f"{kind}_a_layernorm.weight", (size,), shard)
    return replace(weight, key=f"linear_{kind}_up_proj.layer_norm_weight")
