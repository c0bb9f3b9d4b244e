"""Rotary positions and attention over a packed row. Megatron has these only through Transformer Engine."""

import itertools
import math
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import gather_from_sequence_parallel_region
from torch.nn.functional import scaled_dot_product_attention

from slime.algorithms.kernels import Kernels
from slime.backends.megatron_utils.compat import flash_attention
from slime.backends.megatron_utils.packing import PackedRow
from slime.config import ModelShape


def rotary_frequencies(shape: ModelShape) -> torch.Tensor:
    frequencies = 1.0 / shape.rotary_base ** (torch.arange(0, shape.kv_channels, 2).float() / shape.kv_channels)
    if (scaling := shape.rope_scaling) is None:
        return frequencies
    # Llama 3 slows the waves that turn only a few times within the original context, and blends in between.
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, kept)


class RowLayout(PackedSeqParams):
    """Computed once for a micro-batch. Megatron hands it to every layer, and again when it recomputes one."""

    def __init__(self, row: PackedRow, frequencies: torch.Tensor, dtype: torch.dtype, kernels: Kernels) -> None:
        super().__init__(
            qkv_format="thd",
            cu_seqlens_q=_edges(row.query_lengths, row.tokens.device),
            cu_seqlens_kv=_edges(row.key_lengths, row.tokens.device),
            max_seqlen_q=max(row.query_lengths),
            max_seqlen_kv=max(row.key_lengths),
        )
        self.row, self._kernels = row, kernels
        angles = row.positions[:, None, None] * frequencies
        self._cos = torch.cat([angles.cos()] * 2, -1).to(dtype)
        self._signed_sin = torch.cat([-angles.sin(), angles.sin()], -1).to(dtype)

    def rotate(self, heads: torch.Tensor) -> torch.Tensor:
        return self._kernels.rotate(heads, self._cos, self._signed_sin)


class PackedAttention(torch.nn.Module):
    """Megatron's `core_attention`. Tensors are [tokens, heads, width]."""

    def __init__(self, **_: Any) -> None:
        super().__init__()
        self._context_group = parallel_state.get_context_parallel_group()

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
        layout, row = packed_seq_params, packed_seq_params.row
        query, key = layout.rotate(query), layout.rotate(key)
        if self._context_group.size() > 1:
            both = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=self._context_group)
            key, value = both.unbind(1)
        if row.key_rows is not None:
            key, value = key[row.key_rows], value[row.key_rows]
        if query.is_cuda and query.dtype == torch.bfloat16:
            edges = layout.cu_seqlens_q, layout.cu_seqlens_kv
            return flash_attention(query, key, value.contiguous(), *edges, layout.max_seqlen_q, layout.max_seqlen_kv)
        # On a CPU too, float32 is the quicker.
        keys, values = key.float().split(row.key_lengths), value.float().split(row.key_lengths)
        return torch.cat(list(map(_attend, query.float().split(row.query_lengths), keys, values))).to(query.dtype)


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
