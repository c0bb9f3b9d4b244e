"""The policy: a model of any family, whose parameters have the names of the tensors in its files.

Importing transformers would take longer than the rest of the start-up, and its caches grow as they go.
"""

from collections.abc import Collection
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor, nn

from slime.checkpoint.hf_weights import weight_files
from slime.config.shape import ModelShape, shape_from_hf
from slime.core.errors import UsageError
from slime.engines.embedded.region import Region
from slime.layers.inference import Attend, Attention, Experts, Matrix, Mlp, Norm
from slime.models.rotary import rotary_cache


class _Layer(nn.Module):
    def __init__(self, shape: ModelShape, index: int) -> None:
        super().__init__()
        self.self_attn = Attention(shape, index, shape.hidden_size)
        self.mlp = Experts(shape) if shape.num_experts else Mlp(shape.hidden_size, shape.ffn_hidden_size)
        self.input_layernorm = Norm(shape.hidden_size, shape.norm_epsilon)
        self.post_attention_layernorm = Norm(shape.hidden_size, shape.norm_epsilon)

    def forward(self, hidden: Tensor, rotation: Tensor, attend: Attend) -> tuple[Tensor, Tensor | None]:
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), rotation, attend)
        inputs = self.post_attention_layernorm(hidden)
        outputs, experts = self.mlp(inputs) if isinstance(self.mlp, Experts) else (self.mlp(inputs), None)
        return hidden + outputs, experts


class _Decoder(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.embed_tokens = Matrix(shape.vocab_size, shape.hidden_size)
        self.layers = nn.ModuleList(_Layer(shape, index) for index in range(shape.num_layers))
        self.norm = Norm(shape.hidden_size, shape.norm_epsilon)


class Policy(nn.Module):
    """Takes positions below `length`. All its weights live in `region`."""

    def __init__(self, folder: Path, dtype: torch.dtype, length: int) -> None:
        super().__init__()
        self.shape = shape = shape_from_hf(folder)
        self.model = _Decoder(shape)
        untied = shape.untie_embeddings_and_output_weights
        self.lm_head = Matrix(shape.vocab_size, shape.hidden_size) if untied else self.model.embed_tokens
        self._rotary_cache = rotary_cache(shape, length, dtype)
        self.region = Region([weight.shape for weight in self.parameters()], dtype)
        for weight, home in zip(self.parameters(), self.region.tensors, strict=True):
            weight.data = home
        self._load(folder)

    def forward(
        self, tokens: Tensor, positions: Tensor, attend: Attend, taps: Collection[int]
    ) -> tuple[Tensor, Tensor, list[Tensor]]:
        """The last layer's output, the features for a draft, and the experts that each layer chose, if it has any.

        The features are the inputs of the layers in `taps`, side by side.
        """
        hidden, rotation = self.model.embed_tokens.weight[tokens], self._rotary_cache[positions]
        features, experts = [hidden[:, :0]], []
        for index, layer in enumerate(self.model.layers):
            if index in taps:
                features.append(hidden)
            hidden, chosen = layer(hidden, rotation, attend)
            if chosen is not None:
                experts.append(chosen)
        return hidden, torch.cat(features, 1), experts

    def logits(self, hidden: Tensor) -> Tensor:
        return self.lm_head(self.model.norm(hidden)).float()

    def _load(self, folder: Path) -> None:
        unset = dict(self.named_parameters())
        for path in weight_files(folder):
            with safe_open(path, "pt") as file:
                for name in unset.keys() & file.keys():
                    weight, stored = unset.pop(name), file.get_tensor(name)
                    if stored.shape != weight.shape:
                        raise UsageError(
                            f"{name} in {path} is {list(stored.shape)}, but config.json implies "
                            f"{list(weight.shape)}. Download the model again."
                        )
                    weight.copy_(stored)
        if unset:
            raise UsageError(f"The weights in {folder} lack {next(iter(unset))}. Download the model again.")
