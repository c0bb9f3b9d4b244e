"""A model's own MTP layer as the embedded engine's draft."""

from pathlib import Path

import torch
from torch import Tensor, nn

from slime.checkpoint.hf_weights import HuggingFaceWeights
from slime.core.errors import UsageError
from slime.layers.inference import Attend, Linear
from slime.layers.kernels.rope import cos_sin_cache, look_up
from slime.models import ModelSpec


class MTPDraft:
    """It guesses as an `Eagle3Draft` does, from the last layer's output. `model` has the tensors that are its own."""

    def __init__(self, folder: Path, target: ModelSpec, dtype: torch.dtype, length: int) -> None:
        if not target.mtp:
            raise UsageError(f"The model in {folder} has no MTP layer. Use an Eagle3 draft.")
        self.block, self.aux_layers = target.mtp.layer, [target.num_layers]
        self.model, source = target.mtp.build_inference(), HuggingFaceWeights(folder, target)
        self._rope = self.block.full_attention.rope
        self.model.register_buffer("cos_sin_cache", cos_sin_cache(self._rope, length, dtype))
        for weight in target.mtp_weights():
            for hf_slice in (hf_slice for stored in weight.slices for hf_slice in stored.hf_slices):
                own_dtype = torch.float32 if weight.is_buffer else dtype
                self.model.get_parameter(hf_slice.name).data = source.read(hf_slice).to(own_dtype, copy=True)

    def borrow(self, embedding: Linear, head: Linear, norm: nn.Module) -> None:
        """Share the target's embedding and head, and its last norm, which makes the first states."""
        self.embed_tokens, self.lm_head, self.fc = embedding, head, norm

    def follow(self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        rotation = look_up(self._rope, self.model.get_buffer("cos_sin_cache"), positions)
        return self.model(states, self.embed_tokens.weight[tokens], rotation, attend)

    def guess(self, states: Tensor) -> Tensor:
        return self.lm_head(states).argmax(-1)
