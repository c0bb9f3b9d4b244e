"""Attention over a packed row, with rotary positions. Megatron has it only through Transformer Engine."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from megatron.core.transformer.attention import SelfAttention
from torch.nn.functional import scaled_dot_product_attention

from slime.data.packing import PackedRow
from slime.layers.kernels.attention import flash_attention
from slime.layers.kernels.plain import Kernels
from slime.layers.kernels.rope import Rotation
from slime.layers.kernels.tiled_attention import Block, BlockAttention


class RowLayout(PackedSeqParams):
    """Computed once for a micro-batch. Megatron hands it to every layer, and again when it recomputes one."""

    def __init__(self, row: PackedRow, frequencies: torch.Tensor, dtype: torch.dtype, blocks: list[Block]) -> None:
        super().__init__(
            qkv_format="thd",
            cu_seqlens_q=_edges(row.query_lengths, row.tokens.device),
            cu_seqlens_kv=_edges(row.key_lengths, row.tokens.device),
            max_seqlen_q=max(row.query_lengths),
            max_seqlen_kv=max(row.key_lengths),
        )
        self.row, self._blocks = row, blocks
        self.rotation = Rotation.at(row.positions, frequencies, dtype)

    def attend(self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        """Tensors are [tokens, heads, width]."""
        if self._blocks:
            return BlockAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), self._blocks)
        if (group := parallel_state.get_context_parallel_group()).size() > 1:
            key, value = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=group).unbind(1)
        row = self.row
        if query.is_cuda and query.dtype == torch.bfloat16:
            sizes = self.cu_seqlens_q, self.cu_seqlens_kv, self.max_seqlen_q, self.max_seqlen_kv
            with gathered(row.key_rows, key, value.contiguous()) as (key, value):
                return flash_attention(query, key, value, *sizes)
        if row.key_rows is not None:
            key, value = key[row.key_rows], value[row.key_rows]
        # On a CPU too, float32 is the quicker.
        keys, values = key.float().split(row.key_lengths), value.float().split(row.key_lengths)
        return torch.cat(list(map(_attend, query.float().split(row.query_lengths), keys, values))).to(query.dtype)


class PackedAttention(torch.nn.Module):
    """Megatron's `core_attention`, for layers that keep Megatron's own forward."""

    def __init__(self, **_: Any) -> None:
        super().__init__()

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        _mask: None,
        *,
        packed_seq_params: RowLayout,
        **_: Any,
    ) -> torch.Tensor:
        rotation = packed_seq_params.rotation
        return packed_seq_params.attend(rotation.apply(query), rotation.apply(key), value)


def self_attention(
    attention: SelfAttention, kernels: Kernels, hidden: torch.Tensor, *, packed_seq_params: RowLayout, **_: Any
) -> tuple[torch.Tensor, None]:
    """Stands in for Megatron's forward, so that one kernel can split, norm and rotate the heads."""
    sizes = (
        len(packed_seq_params.row.tokens),
        attention.num_query_groups_per_partition,
        -1,
        attention.config.kv_channels,
    )
    norms = (getattr(norm, "weight", None) for norm in (attention.q_layernorm, attention.k_layernorm))
    mixed, epsilon = attention.linear_qkv(hidden)[0].view(sizes), attention.config.layernorm_epsilon
    heads = kernels.heads(mixed, next(norms), next(norms), epsilon, packed_seq_params.rotation)
    return attention.linear_proj(packed_seq_params.attend(*heads).flatten(1)[:, None])


@contextlib.contextmanager
def gathered(rows: torch.Tensor | None, *tensors: torch.Tensor) -> Iterator[Sequence[torch.Tensor]]:
    """Those rows of each. A backward pass gathers them again, or each layer would keep a prompt for each response."""
    if rows is None:
        yield tensors
        return
    copies = [tensor[rows] for tensor in tensors]
    sources = {copy.data_ptr(): tensor.detach() for copy, tensor in zip(copies, tensors, strict=True)}

    def keep(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | EllipsisType]:
        return (sources[tensor.data_ptr()], rows) if tensor.data_ptr() in sources else (tensor.detach(), ...)

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept[0][kept[1]]):
        yield copies


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    context = len(key) - len(query)
    mask = query.new_ones(len(query), len(key), dtype=torch.bool).tril_(context) if context else None
    if query.is_cuda:  # the only float32 kernel that saves memory there cannot share heads
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    result = scaled_dot_product_attention(query, key, value, mask, is_causal=not context, enable_gqa=not query.is_cuda)
    return result[0].transpose(0, 1)


def _edges(lengths: list[int], device: torch.device) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
