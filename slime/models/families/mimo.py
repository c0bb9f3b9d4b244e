"""MiMo: Qwen2's architecture, with an MTP layer."""

from slime.layers import MTP, MTPNames
from slime.models.families import qwen2
from slime.models.hf_config import HfConfig
from slime.models.registry import ModelFamily
from slime.models.spec import ModelSpec

_MTP = "model.mtp_layers.0"
_MTP_NAMES = MTPNames(
    f"{_MTP}.token_layernorm", f"{_MTP}.hidden_layernorm", f"{_MTP}.input_proj", _MTP, f"{_MTP}.final_layernorm"
)


def read(config: HfConfig) -> ModelSpec:
    spec, count = qwen2.read(config), config.get("num_nextn_predict_layers", 0)
    return spec.with_mtp(MTP(spec.layers[-1], _MTP_NAMES, hidden_first=True, count=count), "model.mtp_layers.")


FAMILY = ModelFamily("MiMoForCausalLM", read, tiny={"num_nextn_predict_layers": 1}, transformers_type="qwen2")
