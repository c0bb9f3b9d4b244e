"""The trainer's attention over packed sequences, which Megatron has only through Transformer Engine."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from types import EllipsisType
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
)
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from torch.nn.functional import scaled_dot_product_attention

from slime.data.packing import PackedSequence
from slime.layers.attention import Attention, WideNormAttention
from slime.layers.block import Block
from slime.layers.kernels.attention import causal_mask, flash_attention, has_fast_dense_attention
from slime.layers.kernels.padded_attention import Padding
from slime.layers.kernels.rope import Rotation, inverse_frequencies
from slime.layers.kernels.tiled_attention import Tile, TiledAttention, are_faster, cut_into_tiles
from slime.layers.megatron.decoder import BuildContext, norm_module, unallocated
from slime.layers.rope import RoPE


class AttentionMetadata(PackedSeqParams):
    """The layout of one micro-batch. Megatron hands it to every layer, and again when it recomputes one."""

    def __init__(self, packed: PackedSequence) -> None:
        super().__init__(
            qkv_format="thd",
            cu_seqlens_q=_cu_seqlens(packed.query_lengths, packed.tokens.device),
            cu_seqlens_kv=_cu_seqlens(packed.key_lengths, packed.tokens.device),
            max_seqlen_q=max(packed.query_lengths),
            max_seqlen_kv=max(packed.key_lengths),
        )
        self.packed = packed
        # The first layer that needs an entry computes it for all that are like it.
        self.rotations: dict[RoPE, Rotation] = {}
        self.tiles: dict[Attention, list[Tile]] = {}
        self.paddings: dict[Attention, Padding | None] = {}
        self.recurrent_orders: dict[Block, Any] = {}


class CoreAttention(torch.nn.Module):
    """Megatron's `core_attention`, with the rotary positions. Tensors are [tokens, heads, head dim]."""

    def __init__(self, block: Attention, context: BuildContext) -> None:
        super().__init__()
        tp_size = context.shard.tensor.count
        self._block, self._dtype, self._heads = block, context.config.params_dtype, block.num_heads // tp_size
        self._frequencies = inverse_frequencies(block.rope).to(context.device)
        has_kernel = has_fast_dense_attention(context.device, block.num_kv_heads // tp_size, block.head_dim)
        self._may_tile = context.may_use_cudnn and has_kernel

    def forward(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        _mask: None,
        *,
        packed_seq_params: AttentionMetadata,
        **_: Any,
    ) -> torch.Tensor:
        """Rotate and attend, for a provider's layers, which keep Megatron's own forward."""
        rotation = self.rotation(packed_seq_params)
        return self.attend(rotation.apply(query), rotation.apply(key), value, packed_seq_params)

    def rotation(self, metadata: AttentionMetadata) -> Rotation:
        rope = self._block.rope
        if rope not in metadata.rotations:
            metadata.rotations[rope] = Rotation.at(metadata.packed.rope_positions, self._frequencies, self._dtype, rope)
        return metadata.rotations[rope]

    def attend(
        self, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, metadata: AttentionMetadata
    ) -> torch.Tensor:
        packed = metadata.packed
        if self._block not in metadata.tiles:
            metadata.tiles[self._block] = self._tiles(packed)
        if tiles := metadata.tiles[self._block]:
            return TiledAttention.apply(query.contiguous(), key.contiguous(), value.contiguous(), tiles)
        if (group := parallel_state.get_context_parallel_group()).size() > 1:
            key, value = gather_from_sequence_parallel_region(torch.stack([key, value], 1), group=group).unbind(1)
        if query.is_cuda and query.dtype == torch.bfloat16:
            sizes = metadata.cu_seqlens_q, metadata.cu_seqlens_kv, metadata.max_seqlen_q, metadata.max_seqlen_kv
            with gathered(packed.key_rows, key, value.contiguous()) as (key, value):
                return flash_attention(query, key, value, *sizes, self._block.window)
        if query.is_cpu and self._block not in metadata.paddings:
            metadata.paddings[self._block] = Padding.of(packed.query_lengths, packed.key_lengths, self._block.window)
        if padding := metadata.paddings.get(self._block):
            return padding.attend(query, key, value, packed.key_rows)
        if packed.key_rows is not None:
            key, value = key[packed.key_rows], value[packed.key_rows]
        # On a CPU too, float32 is the quicker.
        keys, values = key.float().split(packed.key_lengths), value.float().split(packed.key_lengths)
        segments = zip(query.float().split(packed.query_lengths), keys, values, strict=True)
        return torch.cat([_attend(*segment, self._block.window) for segment in segments]).to(query.dtype)

    def _tiles(self, packed: PackedSequence) -> list[Tile]:
        """Return the tiles for cuDNN, or none if the variable-length kernel is to take the whole micro-batch."""
        window = self._block.window
        if not self._may_tile or (window and max(packed.key_lengths) > window):
            return []
        tiles = cut_into_tiles(packed.query_lengths, packed.key_lengths)
        return tiles if are_faster(tiles, packed.query_lengths, packed.key_lengths, self._heads) else []


class AttentionModule(SelfAttention):
    """Megatron's SelfAttention, with a forward in which one kernel splits, normalises and rotates the heads."""

    def __init__(self, block: Attention, context: BuildContext) -> None:
        norm = None if block.qk_norm_eps is None else norm_module(block.qk_norm_zero_centered)
        submodules = SelfAttentionSubmodules(
            linear_qkv=ColumnParallelLinear,
            core_attention=IdentityOp,
            linear_proj=RowParallelLinear,
            q_layernorm=norm,
            k_layernorm=norm,
        )
        super().__init__(context.config_for(block), submodules, context.layer_number, AttnMaskType.causal)
        self.core_attention = CoreAttention(block, context)
        self._block, self._kernels = block, context.kernels

    def forward(self, hidden: torch.Tensor, *, packed_seq_params: AttentionMetadata, **_: Any) -> tuple[Any, None]:
        block, tokens = self._block, len(packed_seq_params.packed.tokens)
        mixed = self.linear_qkv(hidden)[0].view(tokens, self.num_query_groups_per_partition, -1, block.head_dim)
        rotation, gate = self.core_attention.rotation(packed_seq_params), None
        if block.has_output_gate or block.qk_norm_zero_centered:  # the kernel knows neither
            query, key, value = (part.flatten(1, 2) for part in mixed.split([mixed.shape[2] - 2, 1, 1], 2))
            if block.has_output_gate:
                query, gate = query.unflatten(1, (-1, 2)).unbind(2)
            if block.qk_norm_eps is not None:
                query, key = self.q_layernorm(query), self.k_layernorm(key)
            query, key = rotation.apply(query), rotation.apply(key)
        else:
            q_norm, k_norm = (getattr(norm, "weight", None) for norm in (self.q_layernorm, self.k_layernorm))
            query, key, value = self._kernels.heads(mixed, q_norm, k_norm, block.qk_norm_eps or 0.0, rotation)
        output = self.core_attention.attend(query, key, value, packed_seq_params)
        if gate is not None:
            output = output * gate.sigmoid()
        return self.linear_proj(output.flatten(1)[:, None])


class WideNormAttentionModule(AttentionModule):
    """Tensor parallelism splits the norms with the heads, so the ranks add up their sums of squares."""

    def __init__(self, block: WideNormAttention, context: BuildContext) -> None:
        super().__init__(replace(block, qk_norm_eps=None), context)
        self._eps, ranks = block.qk_norm_eps or 0.0, context.shard.tensor.count
        self.q_norm, self.k_norm = unallocated(block.q_size // ranks), unallocated(block.kv_size // ranks)

    def forward(self, hidden: torch.Tensor, *, packed_seq_params: AttentionMetadata, **_: Any) -> tuple[Any, None]:
        block, tokens = self._block, len(packed_seq_params.packed.tokens)
        mixed = self.linear_qkv(hidden)[0].view(tokens, self.num_query_groups_per_partition, -1, block.head_dim)
        query, key, value = (part.flatten(1, 2) for part in mixed.split([mixed.shape[2] - 2, 1, 1], 2))
        squares = torch.stack(
            [torch.linalg.vector_norm(part, dim=(1, 2), dtype=torch.float32) ** 2 for part in (query, key)]
        )
        squares = copy_to_tensor_model_parallel_region(reduce_from_tensor_model_parallel_region(squares))
        rotation = self.core_attention.rotation(packed_seq_params)
        query = rotation.apply(self._normalized(query, squares[0] / block.q_size, self.q_norm.weight))
        key = rotation.apply(self._normalized(key, squares[1] / block.kv_size, self.k_norm.weight))
        return self.linear_proj(self.core_attention.attend(query, key, value, packed_seq_params).flatten(1)[:, None])

    def _normalized(self, heads: torch.Tensor, mean_squares: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return (heads * (mean_squares + self._eps).rsqrt()[:, None, None]).to(heads.dtype) * weight.view(
            heads.shape[1:]
        )


@contextlib.contextmanager
def gathered(rows: torch.Tensor | None, *tensors: torch.Tensor) -> Iterator[Sequence[torch.Tensor]]:
    """Yield `rows` of each tensor. The backward pass gathers again, or layers would keep a prompt per response."""
    if rows is None:
        yield tensors
        return
    copies = [tensor[rows] for tensor in tensors]
    sources = {copy.data_ptr(): tensor.detach() for copy, tensor in zip(copies, tensors, strict=True)}

    def keep(tensor: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | EllipsisType]:
        return (sources[tensor.data_ptr()], rows) if tensor.data_ptr() in sources else (tensor.detach(), ...)

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept[0][kept[1]]):
        yield copies


def _attend(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: int | None) -> torch.Tensor:
    mask = causal_mask(query, key, window)
    if query.is_cuda:  # the only float32 kernel that saves memory there cannot share heads
        key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    query, key, value = (tensor.transpose(0, 1)[None] for tensor in (query, key, value))
    result = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None, enable_gqa=not query.is_cuda)
    return result[0].transpose(0, 1)


def _cu_seqlens(lengths: list[int], device: torch.device) -> torch.Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32).to(device, non_blocking=True)
