"""The policy: a model of any family, whose parameters have the names of the tensors in its files.

Importing transformers would take longer than the rest of the start-up, and its caches grow as they go.
"""

import functools
from collections.abc import Collection
from pathlib import Path

import torch
from torch import Tensor, nn

from slime.checkpoint.hf_weights import HuggingFaceWeights
from slime.config.layout import Shard
from slime.engines.embedded.kv_cache import DecodePass, PromptPass
from slime.engines.embedded.region import Region
from slime.layers.inference import Linear
from slime.layers.kernels.rope import cos_sin_cache, look_up
from slime.layers.weights import slice_of
from slime.models import ModelSpec, load_spec


class _Decoder(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.embed_tokens = Linear(spec.vocab_size, spec.hidden_size)
        self.layers = nn.ModuleList(layer.build_inference() for layer in spec.layers)
        self.norm = spec.norm.build_inference()


class Policy(nn.Module):
    """The model, for positions below `length`. All its weights live in `region`."""

    def __init__(self, folder: Path, dtype: torch.dtype, length: int) -> None:
        super().__init__()
        self.spec = spec = load_spec(folder)
        self.model = _Decoder(spec)
        self.lm_head = self.model.embed_tokens if spec.head.is_tied else Linear(spec.vocab_size, spec.hidden_size)
        ropes = {layer.attention.rope for layer in spec.layers}
        self._cos_sin_caches = {rope: cos_sin_cache(rope, length, dtype) for rope in ropes}
        self.region = Region([weight.shape for weight in self.parameters()], dtype)
        for weight, view in zip(self.parameters(), self.region.tensors, strict=True):
            weight.data = view
        self._load(folder)

    def forward(
        self, tokens: Tensor, step: PromptPass | DecodePass, aux_layers: Collection[int]
    ) -> tuple[Tensor, Tensor, dict[int, Tensor]]:
        """Return the last layer's output, the inputs of `aux_layers` side by side, and the chosen experts by layer."""
        hidden = self.model.embed_tokens.weight[tokens]
        rotations = {rope: look_up(rope, cache, step.positions) for rope, cache in self._cos_sin_caches.items()}
        aux_hidden, experts = [hidden[:, :0]], {}
        for number, (block, layer) in enumerate(zip(self.spec.layers, self.model.layers, strict=True)):
            if number in aux_layers:
                aux_hidden.append(hidden)
            hidden, chosen = layer(hidden, rotations[block.attention.rope], functools.partial(step.attend, number))
            if chosen is not None:
                experts[number] = chosen
        return hidden, torch.cat(aux_hidden, 1), experts

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.model.norm(hidden)).float()

    def _load(self, folder: Path) -> None:
        source = HuggingFaceWeights(folder, self.spec)
        for name, weight in self.named_parameters():
            weight.copy_(source.read(slice_of(name, tuple(weight.shape), Shard(), 0)))
