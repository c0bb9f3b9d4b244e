"""Takes the layers of the model that a user's function builds."""

import inspect
from typing import Any

from megatron.core.models.gpt import GPTModel

from slime.core.errors import UsageError
from slime.core.plugins import load_function
from slime.layers.megatron.attention import PackedAttention

_MUST_AGREE = ("params_dtype", "sequence_parallel", "hidden_dropout", "attention_dropout")


def provided_decoder(path: str, ours: GPTModel) -> Any:
    """Its weights must be those of `ours`, since checkpoints and engines know no others."""
    provider, stage = load_function(path), {"pre_process": ours.pre_process, "post_process": ours.post_process}
    model = provider(**stage, **({"vp_stage": None} if "vp_stage" in inspect.signature(provider).parameters else {}))
    flag = f"--custom-model-provider-path {path}"
    if not isinstance(model, GPTModel) or type(model).forward is not GPTModel.forward:
        raise UsageError(f"{flag} must return a GPTModel with Megatron's own forward. Put changes in its layers.")
    for name in _MUST_AGREE:
        if (value := getattr(model.config, name)) != (wanted := getattr(ours.config, name)):
            raise UsageError(f"{flag} gives a model with {name}={value}, and this run needs {wanted}.")
    found, expected = ({(name, item.shape) for name, item in each.decoder.named_parameters()} for each in (model, ours))
    if different := sorted(found ^ expected):
        raise UsageError(f"{flag} gives layers whose weights are not those of --hf-checkpoint: see {different[0][0]}.")
    for layer in model.decoder.layers:
        layer.self_attention.core_attention = PackedAttention()
    return model.decoder
