"""An Eagle3 draft for the embedded engine, in the format that SGLang loads.

It is one Llama layer. It reads a token's embedding beside a state, and its output is both the guess at the next token
and the next state. For a token that the target has produced, the state is made from the target's own features.
"""

from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from slime.config.draft_shape import draft_weight_name, draft_weight_shapes, tapped_layers
from slime.config.shape import ModelShape, read_hf_config, shape_from_hf
from slime.core.errors import UsageError
from slime.models.draft_check import check_draft, draft_files
from slime.models.inference_layers import Attend, Attention, Matrix, Mlp, Norm, rotary_cache

_VARIANTS = ("bias", "fc_norm", "use_aux_norm", "norm_before_fc", "norm_output")


class _Layer(nn.Module):
    def __init__(self, shape: ModelShape) -> None:
        super().__init__()
        self.input_layernorm = Norm(shape.hidden_size, shape.norm_epsilon)
        self.hidden_norm = Norm(shape.hidden_size, shape.norm_epsilon)
        self.self_attn = Attention(shape, 0, 2 * shape.hidden_size)
        self.post_attention_layernorm = Norm(shape.hidden_size, shape.norm_epsilon)
        self.mlp = Mlp(shape.hidden_size, shape.ffn_hidden_size)

    def forward(self, embeddings: Tensor, states: Tensor, rotation: Tensor, attend: Attend) -> Tensor:
        both = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(states)], -1)
        states = states + self.self_attn(both, rotation, attend)
        return states + self.mlp(self.post_attention_layernorm(states))


class Eagle3Draft(nn.Module):
    """Borrows the target's `embedding`, and its `head` too if the draft has none. Takes positions below `length`."""

    hot_token_id: Tensor  # the target's id of each token of the draft
    cos_sin_cache: Tensor

    def __init__(self, folder: Path, target: ModelShape, embedding: Matrix, head: Matrix, length: int) -> None:
        super().__init__()
        size, config = check_draft(folder, target).draft_vocab_size, read_hf_config(folder)
        variants = [key for key in _VARIANTS if config.get(key) or (config.get("eagle_config") or {}).get(key)]
        if variants or config["num_hidden_layers"] != 1:
            raise UsageError(
                f"The draft in {folder} has {', '.join(variants) or 'several layers'}, which the embedded engine "
                "does not support. Use --rollout-engine sglang on a GPU, or a plain Eagle3 draft."
            )
        self.shape, self.taps = shape_from_hf(folder), tapped_layers(config, target.num_layers)
        own, hidden, dtype = draft_weight_shapes(config), target.hidden_size, embedding.weight.dtype
        self.embed_tokens = embedding
        self.fc = Matrix(hidden, len(self.taps) * hidden)
        self.layers = nn.ModuleList([_Layer(self.shape)])
        self.norm = Norm(hidden, self.shape.norm_epsilon)
        self.lm_head = Matrix(size, hidden) if "lm_head.weight" in own else head
        stored = _read_tensors(folder)
        for name in own:
            self.get_parameter(name).data = stored[name].to(dtype, copy=True)  # a copy lets go of the file
        self.register_buffer("hot_token_id", torch.arange(size) + stored.get("d2t", 0))
        self.register_buffer("cos_sin_cache", rotary_cache(self.shape, length, dtype))

    def forward(self, tokens: Tensor, states: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The next states. `self.fc` turns the target's features into first ones."""
        return self.layers[0](self.embed_tokens.weight[tokens], states, self.cos_sin_cache[positions], attend)

    def guess(self, states: Tensor) -> Tensor:
        return self.hot_token_id[self.lm_head(self.norm(states)).argmax(-1)]


def _read_tensors(folder: Path) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    for path in draft_files(folder):
        tensors |= load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    return {draft_weight_name(name): tensor for name, tensor in tensors.items()}
