"""RL post-training of language models: Megatron Core trains, SGLang generates, Ray connects them."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from slime.api import MemoryPlan, Run, plan, train
    from slime.config.options import Options, Source
    from slime.core.errors import RunError, UsageError
    from slime.core.sample import Sample

__version__ = "0.1.0"
__all__ = ["MemoryPlan", "Options", "Run", "RunError", "Sample", "Source", "UsageError", "plan", "train"]
_MODULES = {"Sample": "core.sample", "Source": "config.options"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """Import the Python interface on first use, since every process of a run imports this file."""
        if name not in __all__:
            raise AttributeError(f"module 'slime' has no attribute '{name}'")
        return getattr(importlib.import_module(f"slime.{_MODULES.get(name, 'api')}"), name)

    def __dir__() -> list[str]:
        return [*globals(), *__all__]
