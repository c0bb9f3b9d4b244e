"""Loads a user's function or class by its dotted path."""

import importlib.util
from typing import Any

from slime.core.errors import UsageError


def load_function(path: str) -> Any:
    """Import `package.module.attribute` and return the attribute."""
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


def check_importable(path: str) -> None:
    """Raise unless a trainer plugin's module exists. Importing it would load torch and Megatron in the driver."""
    try:
        found = "/" not in path and importlib.util.find_spec(path.rpartition(".")[0]) is not None
    except (ImportError, ValueError):
        found = False
    if not found:
        load_function(path)  # says why
