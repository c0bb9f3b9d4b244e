"""The trainer's MTP layer, with Megatron's names."""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from slime.layers.megatron.attention import AttentionMetadata
from slime.layers.megatron.decoder import BuildContext, unallocated
from slime.layers.mtp import MTP


class MTPModule(nn.Module):
    def __init__(self, block: MTP, context: BuildContext) -> None:
        super().__init__()
        self._hidden_first, size = block.hidden_first, block.hidden_size
        self.enorm, self.hnorm, self.final_layernorm = (block.layer.norm.build(context) for _ in range(3))
        self.eh_proj = unallocated(size, 2 * size, sequence_parallel=context.config.sequence_parallel)
        self.transformer_layer = block.layer.build(context)

    def forward(self, hidden: Tensor, embeddings: Tensor, metadata: AttentionMetadata) -> Tensor:
        both = [self.enorm(embeddings), self.hnorm(hidden)]
        inputs = linear(torch.cat(both[::-1] if self._hidden_first else both, -1), self.eh_proj.weight)
        return self.final_layernorm(self.transformer_layer(inputs, attention_mask=None, packed_seq_params=metadata)[0])
