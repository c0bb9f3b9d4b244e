"""The trainer's MLA, which expands the latents into the keys and values of plain attention."""

from typing import Any

import torch
from megatron.core import tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import pad

from slime.layers.latent_attention import LATENT_NORM_EPS, LatentAttention
from slime.layers.megatron.attention import AttentionMetadata, CoreAttention
from slime.layers.megatron.decoder import BuildContext, RMSNormModule, column_linear, row_linear, unallocated


class LatentAttentionModule(nn.Module):
    def __init__(self, block: LatentAttention, context: BuildContext) -> None:
        super().__init__()
        config, hidden, heads = context.config, block.hidden_size, block.num_heads
        self._block, self._is_sequence_parallel = block, config.sequence_parallel
        if block.q_rank:
            self.linear_q_down_proj = unallocated(block.q_rank, hidden, sequence_parallel=config.sequence_parallel)
            self.q_layernorm = RMSNormModule(config, block.q_rank, LATENT_NORM_EPS)
            self.linear_q_up_proj = column_linear(config, block.q_rank, heads * block.qk_dim)
        else:
            self.linear_q_proj = column_linear(config, hidden, heads * block.qk_dim)
        down_size = block.kv_rank + block.rope.dim
        self.linear_kv_down_proj = unallocated(down_size, hidden, sequence_parallel=config.sequence_parallel)
        self.kv_layernorm = RMSNormModule(config, block.kv_rank, LATENT_NORM_EPS)
        self.linear_kv_up_proj = column_linear(config, block.kv_rank, heads * (block.nope_dim + block.value_dim))
        self.core_attention = CoreAttention(block.expanded, context)
        self.linear_proj = row_linear(config, heads * block.value_dim, hidden)

    def forward(self, hidden: Tensor, *, packed_seq_params: AttentionMetadata, **_: Any) -> tuple[Tensor, None]:
        block, width = self._block, self._block.expanded.head_dim
        rotation = self.core_attention.rotation(packed_seq_params)
        query = self._queries(hidden).squeeze(1).unflatten(1, (-1, block.qk_dim))
        query = torch.cat([query[..., : block.nope_dim], rotation.apply(query[..., block.nope_dim :])], -1)
        query = query * (block.softmax_scale * width**0.5)  # the kernels divide by the root of the width

        latent, rotary_key = self.linear_kv_down_proj(hidden).split([block.kv_rank, block.rope.dim], -1)
        if self._is_sequence_parallel:
            rotary_key = tensor_parallel.gather_from_sequence_parallel_region(rotary_key)
        else:
            rotary_key = tensor_parallel.copy_to_tensor_model_parallel_region(rotary_key)
        expanded = self.linear_kv_up_proj(self.kv_layernorm(latent))[0].view(*query.shape[:2], -1)
        key, value = expanded.split([block.nope_dim, block.value_dim], -1)
        key = torch.cat([key, rotation.apply(rotary_key).expand(-1, key.shape[1], -1)], -1)

        query, key, value = (pad(heads, (0, width - heads.shape[-1])) for heads in (query, key, value))
        outputs = self.core_attention.attend(query, key, value, packed_seq_params)
        return self.linear_proj(outputs[..., : block.value_dim].flatten(1)[:, None])

    def _queries(self, hidden: Tensor) -> Tensor:
        if not self._block.q_rank:
            return self.linear_q_proj(hidden)[0]
        return self.linear_q_up_proj(self.q_layernorm(self.linear_q_down_proj(hidden)))[0]
