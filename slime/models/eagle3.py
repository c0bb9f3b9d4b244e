"""The architecture of an Eagle3 draft: Llama layers that read a target model's auxiliary hidden states."""

import functools
import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from slime.config.layout import ModelShard
from slime.core.errors import UsageError
from slime.layers import DecoderLayer, RoPE
from slime.layers.weights import Size, hf_shapes
from slime.models.hf_config import HfConfig, read_hf_config
from slime.models.spec import ModelSpec

_LEAST_LAYERS = 7


@dataclass(frozen=True)
class DraftSpec:
    layers: tuple[DecoderLayer, ...]
    aux_size: int  # of the target's auxiliary hidden states, side by side
    draft_vocab_size: int
    has_head: bool
    borrowed_embeddings: int  # the target's embedding and, if the draft uses it, the target's head

    @functools.cached_property
    def parameter_count(self) -> int:
        """The number of the draft's own parameters, without those that it borrows."""
        return sum(map(math.prod, self.hf_shapes().values()))

    def hf_shapes(self) -> dict[str, Size]:
        """Return the weights that the draft must bring, named as `draft_weight_name` names them."""
        hidden = self.layers[0].norm.size
        shapes: dict[str, Size] = {"fc.weight": (hidden, self.aux_size), "norm.weight": (hidden,)}
        if self.has_head:
            shapes["lm_head.weight"] = (self.draft_vocab_size, hidden)
        for number, layer in enumerate(self.layers):
            own = {"hidden_norm.weight": (hidden,)} | hf_shapes(layer.weights(ModelShard(range(1))))
            # Norms first: a new draft draws its random weights in this order.
            shapes |= {f"layers.{number}.{name}": own[name] for name in sorted(own, key=lambda name: len(own[name]))}
        return shapes

    def cache_size(self, engine_tp_size: int) -> int:
        return sum(layer.full_attention.cache_size(engine_tp_size) for layer in self.layers)

    def chain_activations(self, chains: float, keys: float) -> float:
        """Return the elements that training keeps of one step of so many chains, which attend to so many keys."""
        layer = self.layers[0]
        per_chain = 10 * layer.norm.size + 5 * layer.mlp.active_ffn_size + 2 * keys
        return chains * per_chain + 2 * keys * layer.full_attention.q_size


def load_draft_spec(folder: Path) -> DraftSpec:
    return draft_spec(read_hf_config(folder), folder / "config.json")


def draft_spec(values: dict[str, Any], source: object = "The draft's config") -> DraftSpec:
    """Return a draft's sizes. SGLang runs variants that we cannot, so this reads only what the sizes follow from."""
    config = HfConfig(values | {"hidden_act": None, "mlp_bias": None}, source, "Name the folder of an Eagle3 draft.")
    hidden, head_dim = config.size("hidden_size"), config.head_dim()
    layer = DecoderLayer(config.norm(), config.attention(head_dim, RoPE(head_dim, base=10000.0)), config.mlp())
    # The first layer reads a token's embedding beside the state.
    first = replace(layer, attention=replace(layer.full_attention, input_size=2 * hidden))
    is_tied = config.get("tie_word_embeddings", False)
    has_head = bool(config.get("draft_vocab_size", None)) and not is_tied
    return DraftSpec(
        layers=(first, *[layer] * (config.size("num_hidden_layers") - 1)),
        aux_size=len(_listed_aux_layers(values) or range(3)) * config.size("target_hidden_size", hidden),
        draft_vocab_size=config.get("draft_vocab_size", None) or config.size("vocab_size"),
        has_head=has_head,
        borrowed_embeddings=1 if has_head or is_tied else 2,
    )


def plain_draft_layer(folder: Path) -> DecoderLayer:
    """Return the one layer of a draft that slime runs itself. It is Llama's, whatever the `model_type` says."""
    config = HfConfig(read_hf_config(folder), folder / "config.json")
    config.expect(hidden_act="silu", attention_bias=False, mlp_bias=False, use_sliding_window=False)
    [layer] = load_draft_spec(folder).layers
    return replace(layer, attention=replace(layer.full_attention, rope=config.rope(layer.full_attention.head_dim)))


def new_draft_config(target: ModelSpec, vocab_size: int | None) -> dict[str, Any]:
    """Return the config of a draft of one layer as wide as the target's. Without `vocab_size`, it borrows the head."""
    if vocab_size and vocab_size >= target.vocab_size:
        raise UsageError(f"--draft-vocab-size must be below the model's {target.vocab_size}. Leave it out to keep all.")
    if target.num_layers < _LEAST_LAYERS:
        raise UsageError(
            f"A draft reads three different layers, for which the model needs {_LEAST_LAYERS}; it has "
            f"{target.num_layers}. Use a deeper model, or no draft."
        )
    layer = target.last_attention_layer
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "intermediate_size": layer.mlp.active_ffn_size,
        "num_attention_heads": layer.full_attention.num_heads,
        "num_key_value_heads": layer.full_attention.num_kv_heads,
        "head_dim": layer.full_attention.head_dim,
        "hidden_act": "silu",
        "rms_norm_eps": layer.norm.eps,
        "rope_theta": layer.full_attention.rope.base,
        "max_position_embeddings": target.max_position_embeddings,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": vocab_size,
        "tie_word_embeddings": False,
    }


def draft_weight_name(stored_name: str) -> str:
    """Return the one name of a weight that published drafts spell in several ways."""
    return stored_name.removeprefix("model.").replace("midlayer.", "layers.0.")


def aux_layers(config: dict[str, Any], target_layers: int) -> list[int]:
    """Return the layers of the target whose inputs are the draft's auxiliary hidden states."""
    listed = _listed_aux_layers(config)
    return sorted([layer + 1 for layer in listed] if listed else [2, target_layers // 2, target_layers - 3])


def _listed_aux_layers(config: dict[str, Any]) -> list[int] | None:
    return (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
