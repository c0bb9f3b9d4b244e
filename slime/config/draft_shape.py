"""An Eagle3 draft's dimensions, from its `config.json`."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slime.config.shape import ModelShape, read_hf_config
from slime.core.errors import UsageError

_LEAST_LAYERS = 7


@dataclass(frozen=True)
class DraftShape:
    parameter_count: int  # its own: without the embedding, or a head, that it borrows from the target
    kv_width: int  # of its keys, over all its layers
    draft_vocab_size: int
    borrowed_tables: int  # the embedding and, if it uses the target's, the head


def draft_shape_from_hf(folder: Path) -> DraftShape:
    try:
        return draft_shape(read_hf_config(folder))
    except KeyError as error:
        raise UsageError(f"{folder / 'config.json'} lacks {error}. Name the folder of an Eagle3 draft.") from None


def draft_shape(config: dict[str, Any]) -> DraftShape:
    shapes = draft_weight_shapes(config)
    return DraftShape(
        parameter_count=sum(map(math.prod, shapes.values())),
        kv_width=sum(shape[0] for name, shape in shapes.items() if name.endswith("k_proj.weight")),
        draft_vocab_size=config.get("draft_vocab_size") or config["vocab_size"],
        borrowed_tables=1 + ("lm_head.weight" not in shapes and not config.get("tie_word_embeddings")),
    )


def new_draft_config(target: ModelShape, vocab_size: int | None) -> dict[str, Any]:
    """One layer as wide as the target's. Without a `vocab_size`, it borrows the target's head."""
    if vocab_size and vocab_size >= target.vocab_size:
        raise UsageError(f"--draft-vocab-size must be below the model's {target.vocab_size}. Leave it out to keep all.")
    if target.num_layers < _LEAST_LAYERS:
        raise UsageError(
            f"A draft reads three different layers, for which the model needs {_LEAST_LAYERS}; it has "
            f"{target.num_layers}. Use a deeper model, or no draft."
        )
    return {
        "architectures": ["LlamaForCausalLMEagle3"],
        "model_type": "llama",
        "num_hidden_layers": 1,
        "hidden_size": target.hidden_size,
        "intermediate_size": target.active_ffn_size,
        "num_attention_heads": target.num_attention_heads,
        "num_key_value_heads": target.num_query_groups,
        "head_dim": target.kv_channels,
        "hidden_act": "silu",
        "rms_norm_eps": target.norm_epsilon,
        "rope_theta": target.rotary_base,
        "max_position_embeddings": target.max_position_embeddings,
        "vocab_size": target.vocab_size,
        "draft_vocab_size": vocab_size,
        "tie_word_embeddings": False,
    }


def draft_weight_shapes(config: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    """The weights that the draft must bring, named as `draft_weight_name` names them."""
    hidden, inner, heads = config["hidden_size"], config["intermediate_size"], config["num_attention_heads"]
    head = config.get("head_dim") or hidden // heads
    query, key_value = heads * head, (config.get("num_key_value_heads") or heads) * head
    features = len(_listed_taps(config) or range(3)) * config.get("target_hidden_size", hidden)
    shapes: dict[str, tuple[int, ...]] = {"fc.weight": (hidden, features), "norm.weight": (hidden,)}
    if config.get("draft_vocab_size") and not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (config["draft_vocab_size"], hidden)
    for layer in range(config["num_hidden_layers"]):
        width = hidden if layer else 2 * hidden  # the first reads an embedding beside the features
        parts = {
            "hidden_norm": (hidden,),
            "input_layernorm": (hidden,),
            "post_attention_layernorm": (hidden,),
            "self_attn.q_proj": (query, width),
            "self_attn.k_proj": (key_value, width),
            "self_attn.v_proj": (key_value, width),
            "self_attn.o_proj": (hidden, query),
            "mlp.gate_proj": (inner, hidden),
            "mlp.up_proj": (inner, hidden),
            "mlp.down_proj": (hidden, inner),
        }
        shapes |= {f"layers.{layer}.{name}.weight": shape for name, shape in parts.items()}
    return shapes


def draft_weight_name(stored_name: str) -> str:
    """Published drafts spell the same weight in several ways."""
    return stored_name.removeprefix("model.").replace("midlayer.", "layers.0.")


def tapped_layers(config: dict[str, Any], target_layers: int) -> list[int]:
    """The layers of the target whose inputs the draft reads."""
    listed = _listed_taps(config)
    return sorted([layer + 1 for layer in listed] if listed else [2, target_layers // 2, target_layers - 3])


def _listed_taps(config: dict[str, Any]) -> list[int] | None:
    return (config.get("eagle_config") or {}).get("eagle_aux_hidden_state_layer_ids")
