"""Gated DeltaNet: linear attention, with a recurrent state for each sequence in place of a KV cache."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from slime.config.layout import ModelShard, Shard
from slime.layers.block import Block, Divisor, PassLayout
from slime.layers.weights import HfSlice, Size, StoredSlice, Weight, replicated, row_parallel, slice_of, weight_of

if TYPE_CHECKING:
    from torch import nn

    from slime.layers import inference
    from slime.layers.megatron.decoder import BuildContext

CHUNK_SIZE = 64  # tokens whose updates of the state are solved for together


@dataclass(frozen=True)
class GatedDeltaNet(Block):
    """Queries, keys and values pass a short causal convolution and the gated delta rule, and then a gated norm.

    A shared prompt hands its state to each response. Context parallelism splits the heads, since a recurrence needs
    all tokens in order.
    """

    hidden_size: int
    num_key_heads: int
    num_value_heads: int
    key_dim: int
    value_dim: int
    conv_size: int
    eps: float
    hf_grouped: bool = False  # Hugging Face stores two input projections, whose rows are grouped by key head

    hf_name = "linear_attn"
    first_gemm = "in_proj"
    rope = None

    @property
    def value_size(self) -> int:
        return self.num_value_heads * self.value_dim

    @property
    def qkv_sizes(self) -> tuple[int, int, int]:
        return self.num_key_heads * self.key_dim, self.num_key_heads * self.key_dim, self.value_size

    @property
    def projection_sizes(self) -> tuple[int, ...]:
        """The widths of the queries, keys and values, the output gate, the write strengths and the time steps."""
        return *self.qkv_sizes, self.value_size, self.num_value_heads, self.num_value_heads

    @property
    def hf_projections(self) -> dict[str, tuple[int, ...]]:
        """Hugging Face's input projections, each with the runs of its rows that tensor parallelism splits."""
        *_, gate, strengths, steps = self.projection_sizes
        if self.hf_grouped:
            return {"in_proj_qkvz": (sum(self.qkv_sizes) + gate,), "in_proj_ba": (strengths + steps,)}
        return {"in_proj_qkv": self.qkv_sizes, "in_proj_z": (gate,), "in_proj_b": (strengths,), "in_proj_a": (steps,)}

    @property
    def state_shapes(self) -> tuple[Size, Size]:
        """What an engine keeps of a request: the convolution's last inputs, and the recurrent state."""
        return (self.conv_size - 1, sum(self.qkv_sizes)), (self.num_value_heads, self.key_dim, self.value_dim)

    def cache_size(self, engine_tp_size: int) -> int:
        return 0

    def weights(self, shard: ModelShard) -> Iterator[Weight]:
        tensor, hidden = shard.tensor, (self.hidden_size,)
        inputs = [hf for name, rows in self.hf_projections.items() for hf in _runs(name, rows, hidden, tensor)]
        yield _fused("in_proj.weight", inputs, tensor)
        yield _fused("conv1d.weight", list(_runs("conv1d", self.qkv_sizes, (1, self.conv_size), tensor)), tensor)
        for name in "A_log", "dt_bias":
            yield row_parallel(name, name, (self.num_value_heads,), tensor)
        yield replicated("out_norm.weight", "norm.weight", (self.value_dim,), shard)
        yield row_parallel("out_proj.weight", "out_proj.weight", (self.hidden_size, self.value_size), tensor)

    def flags(self) -> dict[str, Any]:
        return {}

    def flops(self, length: int) -> int:
        gemms = self.hidden_size * (sum(self.projection_sizes) + self.value_size)
        # A token reads the state with its key, writes it, and reads it with its query.
        return 2 * (gemms + self.conv_size * sum(self.qkv_sizes) + 3 * self.key_dim * self.value_size)

    def saved_activations(self, layout: PassLayout) -> float:
        qkv, chunks = sum(self.qkv_sizes), self.num_value_heads * CHUNK_SIZE
        # The projections, the convolution's output, each chunk's inverse, and the norm's two inputs and its output.
        kept: float = sum(self.projection_sizes) + qkv + chunks + 3 * self.value_size
        if not layout.is_fused:
            kept += 4 * qkv + 5 * chunks + (8 + self.key_dim / CHUNK_SIZE) * self.value_size
        return kept / layout.shard.tensor.count

    def divisors(self, engine_tp_size: int) -> Iterator[Divisor]:
        what = "linear-attention key heads"
        yield Divisor("tensor_model_parallel_size", what, self.num_key_heads)
        yield Divisor("context_parallel_size", what, self.num_key_heads, split_by="tensor_model_parallel_size")
        yield Divisor("rollout_num_gpus_per_engine", what, self.num_key_heads)

    def build(self, context: "BuildContext") -> "nn.Module":
        from slime.layers.megatron.gated_delta_net import GatedDeltaNetModule

        return GatedDeltaNetModule(self, context)

    def build_inference(self) -> "inference.GatedDeltaNet":
        from slime.layers import inference

        return inference.GatedDeltaNet(self)


def _runs(module: str, rows: Sequence[int], columns: Size, shard: Shard) -> Iterator[HfSlice]:
    """Yield a rank's slice of each run of rows in a module's weight."""
    for index, count in enumerate(rows):
        own = slice_of(f"{module}.weight", (count, *columns), shard, 0)
        offset = sum(rows[:index]) + own.offset[0], *own.offset[1:]
        yield replace(own, whole_shape=(sum(rows), *columns), offset=offset)


def _fused(name: str, parts: Sequence[HfSlice], shard: Shard) -> Weight:
    """Return the matrix that holds a rank's `parts` in turn. A checkpoint holds each part of all ranks in turn."""
    slices, start, columns = [], 0, parts[0].shape[-1]
    for part in parts:
        rows = part.shape[0]
        slices.append(StoredSlice((rows, columns), (start + shard.index * rows, 0), (part,)))
        start += shard.count * rows
    return weight_of(slice_of(name, (start, columns), shard, 0), *slices)
