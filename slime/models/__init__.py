"""Model architectures. A family turns a `config.json` into a `ModelSpec`, which the rest of the library reads."""

from slime.models.registry import load_spec, model_families
from slime.models.spec import ModelSpec

__all__ = ["ModelSpec", "load_spec", "model_families"]
