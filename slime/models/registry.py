"""Finds the model families, and turns a model's folder into its `ModelSpec`."""

import copy
import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from slime.config.families import Family, switch_families
from slime.core.errors import UsageError
from slime.layers import DecoderLayer
from slime.models.hf_config import HfConfig, read_hf_config, text_config
from slime.models.spec import ModelSpec


@dataclass(frozen=True)
class ModelFamily:
    """An architecture. Each file in `families/` has one as `FAMILY`, and is named after its `model_type`."""

    architecture: str  # its class in transformers and SGLang
    read: Callable[[HfConfig], ModelSpec]
    tiny: Mapping[str, Any] = field(default_factory=dict)  # what its tiny preset sets beyond the common keys
    spec_flag: tuple[str, ...] = ()  # the words of --spec in THUDM/slime's scripts for it
    # The means of a random checkpoint's tensors, by the end of their names. That of all others is 0.
    random_means: Mapping[str, float] = field(default_factory=lambda: {"norm.weight": 1.0})
    transformers_type: str | None = None  # if transformers lacks this `model_type`, one that computes the same
    text_type: str | None = None  # if transformers cannot load its language model alone, the type of that model


@functools.cache
def model_families() -> dict[str, ModelFamily]:
    """Return all families, by `model_type`."""
    names = [module.name for module in pkgutil.iter_modules([str(Path(__file__).with_name("families"))])]
    found = {name: importlib.import_module(f"slime.models.families.{name}").FAMILY for name in names}
    return found | {name: _from_switches(family) for name, family in switch_families().items()}


def load_spec(folder: Path) -> ModelSpec:
    return spec_of(read_hf_config(folder), folder / "config.json")


def spec_of(values: Mapping[str, Any], source: object) -> ModelSpec:
    """Return the model that the content of a `config.json` describes. Errors name `source`."""
    kind, config = str(values.get("model_type")), HfConfig(values, source)
    if not (family := model_families().get(kind)):
        raise UsageError(f"{source} describes a '{kind}' model. The supported types are {', '.join(model_families())}.")
    is_fp8, spec = config.is_fp8(), family.read(config)
    if unread := list(config.unread()):
        raise UsageError(
            f"{source} sets {', '.join(unread)}, which slime does not know for a '{kind}' model, so it might train "
            "another model than this one. If such a key does not change the forward pass, remove it from the file."
        )
    return replace(spec, is_fp8=is_fp8, family_flags={**spec.family_flags, "spec": list(family.spec_flag) or None})


def transformers_config(values: Mapping[str, Any]) -> Any:
    """Return the config with which one of transformers' own classes runs the model of this `config.json`."""
    from transformers import AutoConfig

    kind = model_families()[values["model_type"]].transformers_type or values["model_type"]
    return AutoConfig.for_model(**copy.deepcopy(dict(values)) | {"model_type": kind})


def load_language_model(folder: Path, **options: Any) -> Any:
    """Load a folder's model as one of transformers' own classes, without a vision tower."""
    from transformers import AutoModelForCausalLM

    values = read_hf_config(folder)
    if kind := model_families()[values["model_type"]].text_type:
        values = {**text_config(values), "model_type": kind, "tie_word_embeddings": load_spec(folder).head.is_tied}
        options |= {"key_mapping": {r"^model\.language_model\.": "model."}}
    return AutoModelForCausalLM.from_pretrained(folder, config=transformers_config(values), **options)


def _from_switches(family: Family) -> ModelFamily:
    from slime.models.families import qwen3_moe  # which imports this module

    def read(config: HfConfig) -> ModelSpec:
        config.expect(attention_bias=False)
        config.expect_full_attention()
        norm, head_dim = config.norm(), config.head_dim(family.default_head_dim)
        qk_norm_eps = norm.eps if family.qk_layernorm else None
        attention = config.attention(head_dim, qkv_bias=family.add_qkv_bias, qk_norm_eps=qk_norm_eps)
        layer = DecoderLayer(norm, attention, qwen3_moe.read_moe(config) if family.has_experts else config.mlp())
        spec = config.model(layer, ffn_hidden_size=config.size("intermediate_size"))
        config.ignore(*config.unread())  # such a family has no way to list its irrelevant keys
        return spec

    return ModelFamily(family.architecture, read, qwen3_moe.FAMILY.tiny if family.has_experts else {})
