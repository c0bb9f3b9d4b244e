"""Loads a user's function or class by its dotted path."""

import importlib
from typing import Any

from slime.core.errors import UsageError


def load_function(path: str) -> Any:
    """Returns `attribute` of `package.module.attribute`."""
    module_name, _, attribute = path.rpartition(".")
    if not module_name or "/" in path:
        raise UsageError(f"'{path}' is not a dotted path. Write it as package.module.attribute.")
    try:
        module = importlib.import_module(module_name)
    except ModuleNotFoundError as error:
        raise UsageError(f"Cannot import '{path}': {error}. Install it, or add its folder to PYTHONPATH.") from error
    if not hasattr(module, attribute):
        raise UsageError(f"Cannot import '{path}': {module.__file__} defines no '{attribute}'.")
    return getattr(module, attribute)
