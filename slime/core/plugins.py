"""Loads a user's function or class by its dotted path, or from the file in which `slime.train` has put it."""

import functools
import hashlib
import importlib.util
import pickle
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slime.core.errors import UsageError

_PICKLE_SUFFIX = ".function"
# Pickled code is bytecode, which another version of Python would run wrongly or crash on.
_PICKLE_HEADER = f"slime function, format 1, Python {sys.version_info.major}.{sys.version_info.minor}\n".encode()


def load_function(path: str) -> Any:
    """Import `package.module.attribute` and return the attribute."""
    if _is_pickled(path):
        return _unpickled(path)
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
    if _is_pickled(path):
        _pickle_in(path)
        return
    try:
        found = "/" not in path and importlib.util.find_spec(path.rpartition(".")[0]) is not None
    except (ImportError, ValueError):
        found = False
    if not found:
        load_function(path)  # says why


def dotted_path(function: Callable[..., Any]) -> str | None:
    """Return the path by which another process can import a function, if there is one."""
    module, name = getattr(function, "__module__", None) or "", getattr(function, "__name__", "")
    spec = getattr(sys.modules.get(module), "__spec__", None)
    is_importable = module != "__main__" and spec and getattr(sys.modules[module], name, None) is function
    return f"{module}.{name}" if is_importable else None


def pickled(function: Callable[..., Any], option: str) -> tuple[str, bytes]:
    """Return the name and the content of a file that holds a function, with the values that it refers to."""
    import cloudpickle

    try:
        content = _PICKLE_HEADER + cloudpickle.dumps(function)
    except Exception as error:  # whatever an object's __reduce__ raises
        raise UsageError(
            f"{option} runs in another process, and uses something that cannot be sent there: {error}. "
            "Make clients, locks and open files within the function, or move it into a module."
        ) from None
    name = re.sub(r"\W", "", getattr(function, "__name__", type(function).__name__))
    return f"{name}-{hashlib.sha256(content).hexdigest()[:12]}{_PICKLE_SUFFIX}", content


def _is_pickled(path: str) -> bool:
    return "/" in path and path.endswith(_PICKLE_SUFFIX)


def _pickle_in(path: str) -> bytes:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(
            f"Cannot read the function {path}: {error.strerror}. All nodes must see the run's folder. "
            "Give the function to slime.train again, or move it into a module."
        ) from None
    if not content.startswith(_PICKLE_HEADER):
        found, needed = (text[:60].partition(b"\n")[0].decode(errors="replace") for text in (content, _PICKLE_HEADER))
        raise UsageError(f"{path} begins with {found!r}, not {needed!r}. Give the function to slime.train again.")
    return content.removeprefix(_PICKLE_HEADER)


@functools.cache  # as a module is imported once, so that the function keeps its state between calls
def _unpickled(path: str) -> Any:
    return pickle.loads(_pickle_in(path))
