"""The short way to add a model family that differs from Llama only by a few switches.

Put a file here that is named after the `model_type` and has a `Family` as `FAMILY`. All other families, and the
built-in ones, are in `slime/models/families/`.
"""

import importlib
import pkgutil
from dataclasses import dataclass


@dataclass(frozen=True)
class Family:
    """A decoder with RMS norms, rotary positions and a gated MLP, whose tensors have Llama's names."""

    architecture: str  # its class in transformers and SGLang
    add_qkv_bias: bool = False
    qk_layernorm: bool = False
    has_experts: bool = False
    default_head_dim: int | None = None  # without one, the heads share the hidden size


def switch_families() -> dict[str, Family]:
    names = [module.name for module in pkgutil.iter_modules(__path__)]
    return {name: importlib.import_module(f"{__name__}.{name}").FAMILY for name in names}
