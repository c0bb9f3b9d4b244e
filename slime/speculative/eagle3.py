"""An Eagle3 draft, as the embedded engine runs it and as it is trained, in the format that SGLang loads.

It is one Llama layer. It reads a token's embedding beside a state, and its output is both the guess at the next token
and the next state. For a token of the target, the state is made from the target's auxiliary hidden states.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from slime.checkpoint.draft_check import check_draft, check_plain, draft_files
from slime.checkpoint.draft_folder import write_draft
from slime.checkpoint.safetensors_writer import StreamedTensor
from slime.layers import DecoderLayer
from slime.layers.inference import Attend, Linear
from slime.layers.kernels.rope import Rotation, cos_sin_cache, look_up
from slime.models import ModelSpec
from slime.models.eagle3 import aux_layers, draft_spec, draft_weight_name, plain_draft_layer
from slime.models.hf_config import read_hf_config

_SAVED_AT_ONCE = 1 << 22  # elements; the guard would take a whole matrix on the host for a leak
_NEARLY_ZERO = 0.01  # of a usual first weight, where the size of the input is not known


class _Layer(nn.Module):
    def __init__(self, block: DecoderLayer) -> None:
        super().__init__()
        self.input_layernorm = block.norm.build_inference()
        self.hidden_norm = block.norm.build_inference()
        self.self_attn = block.full_attention.build_inference()
        self.post_attention_layernorm = block.norm.build_inference()
        self.mlp = block.mlp.build_inference()

    def attention_inputs(self, embeddings: Tensor, states: Tensor) -> Tensor:
        return torch.cat([self.input_layernorm(embeddings), self.hidden_norm(states)], -1)

    def forward(self, embeddings: Tensor, states: Tensor, rotation: Rotation, attend: Attend) -> Tensor:
        states = states + self.self_attn(self.attention_inputs(embeddings, states), rotation, attend)
        return states + self.mlp(self.post_attention_layernorm(states))


class Eagle3Draft(nn.Module):
    """An Eagle3 draft for positions below `length`. It has no embedding, and no head if it uses the target's."""

    hot_token_id: Tensor  # the target's id of each token of the draft
    cos_sin_cache: Tensor
    embed_tokens: Linear
    lm_head: Linear

    def __init__(self, folder: Path, target: ModelSpec, dtype: torch.dtype, length: int) -> None:
        super().__init__()
        size, self._config = check_draft(folder, target).draft_vocab_size, read_hf_config(folder)
        check_plain(
            folder, target, "the embedded engine", "Use --rollout-engine sglang on a GPU, or a plain Eagle3 draft."
        )
        self.block = plain_draft_layer(folder)
        self.aux_layers = aux_layers(self._config, target.num_layers)
        own, hidden = draft_spec(self._config).hf_shapes(), target.hidden_size
        self.load_lm_head_from_target = "lm_head.weight" not in own  # SGLang's name, which the direct loader reads
        self.fc = Linear(hidden, len(self.aux_layers) * hidden)
        self.layers = nn.ModuleList([_Layer(self.block)])
        self.norm = self.block.norm.build_inference()
        if not self.load_lm_head_from_target:
            self.lm_head = Linear(size, hidden)
        stored = _read_tensors(folder)
        self.weights = {name: self.get_parameter(name) for name in own}
        for name, weight in self.weights.items():
            weight.data = stored[name].to(dtype, copy=True)  # a copy lets go of the file
        self._has_token_map = "d2t" in stored
        self.register_buffer("hot_token_id", torch.arange(size) + stored.get("d2t", 0))
        self.register_buffer("cos_sin_cache", cos_sin_cache(self.block.full_attention.rope, length, dtype))

    def borrow(self, embedding: Linear, head: Linear) -> None:
        """Share the target's embedding and head, which `follow` and `guess` need."""
        self.embed_tokens = embedding
        if self.load_lm_head_from_target:
            self.lm_head = head

    def forward(self, embeddings: Tensor, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Return the next states. `self.fc` makes the first ones from the target's auxiliary hidden states."""
        return self._layer(
            embeddings, states, look_up(self.block.full_attention.rope, self.cos_sin_cache, positions), attend
        )

    def follow(self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        return self(self.embed_tokens.weight[tokens], states, positions, attend)

    def guess(self, states: Tensor) -> Tensor:
        return self.hot_token_id[self.lm_head(self.norm(states)).argmax(-1)]

    def keys_and_values(self, embeddings: Tensor, states: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Return only the keys and values that `forward` would write to a cache."""
        inputs = self._layer.attention_inputs(embeddings, states)
        return self._layer.self_attn.keys_and_values(
            inputs, look_up(self.block.full_attention.rope, self.cos_sin_cache, positions)
        )

    @property
    def _layer(self) -> _Layer:
        [layer] = self.layers
        assert isinstance(layer, _Layer)
        return layer

    def rows_of(self, target_head: Tensor) -> Tensor:
        """Return the rows of the target's head for the draft's vocabulary."""
        return target_head[self.hot_token_id] if self._has_token_map else target_head

    @torch.no_grad()
    def initialize(self, target_norm: Tensor, target_head: Tensor, seed: int) -> None:
        """Initialize the weights at random, but copy the final norm and the head from the target."""
        generator = torch.Generator().manual_seed(seed)
        for weight in self.weights.values():
            random = torch.randn(weight.shape, generator=generator) / weight.shape[-1] ** 0.5
            weight.copy_(random if weight.dim() > 1 else torch.ones_like(random))
        self.fc.weight.mul_(_NEARLY_ZERO)
        # A token's embedding gets in only through attention. With queries that equal the keys, it does from the start.
        self._layer.self_attn.copy_keys_to_queries()
        self.norm.weight.copy_(target_norm)
        if not self.load_lm_head_from_target:
            self.lm_head.weight.copy_(self.rows_of(target_head))

    def save(self, folder: Path) -> None:
        weights = {name: _streamed(weight.data) for name, weight in self.weights.items()}
        write_draft(folder, self._config, weights, self.hot_token_id.cpu().numpy() if self._has_token_map else None)


def _streamed(tensor: Tensor) -> StreamedTensor:
    dtype = str(tensor.dtype).removeprefix("torch.")
    pieces = tensor.flatten().split(_SAVED_AT_ONCE)
    return StreamedTensor(
        dtype, tuple(tensor.shape), lambda: (piece.cpu().view(torch.uint8).numpy() for piece in pieces)
    )


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in draft_files(folder):
        tensors |= load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    return {draft_weight_name(name): tensor for name, tensor in tensors.items()}
