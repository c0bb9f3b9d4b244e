"""Reads and writes versioned `torch.save` files of plain data: cursors and dumps. THUDM/slime's have no version."""

import contextlib
import io
import pickle
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from slime.core.durable_files import make_folder, replacing
from slime.core.errors import RunError, UsageError

_captured: ContextVar[dict[Path, bytes] | None] = ContextVar("captured_files", default=None)


@contextlib.contextmanager
def capturing_files() -> Iterator[dict[Path, bytes]]:
    """Within the block, `save_versioned` puts each file into the dict that is yielded, and not on the disk."""
    files: dict[Path, bytes] = {}
    token = _captured.set(files)
    try:
        yield files
    finally:
        _captured.reset(token)


def save_versioned(path: Path, content: dict[str, Any], version: int = 1) -> None:
    content = content | {"format_version": version}
    if (files := _captured.get()) is not None:
        torch.save(content, buffer := io.BytesIO())
        files[path.absolute()] = buffer.getvalue()
        return
    try:
        if not path.parent.is_dir():
            make_folder(path.parent)
        with replacing(path) as file:
            torch.save(content, file)
    except (OSError, RuntimeError) as error:
        raise RunError(f"Cannot write {path}: {error}. Free some space, or name another folder.") from None


def load_versioned(path: Path, kind: str, keys: tuple[str, ...], newest: int = 1) -> dict[str, Any]:
    try:
        content = torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError:
        raise UsageError(f"{path} is damaged, or holds objects that would run code. Write the {kind} again.") from None
    except Exception as error:  # what a damaged file raises depends on where it is damaged
        raise UsageError(f"Cannot read the {kind} {path}: {error!r}. Copy it again, or use another.") from None
    if not isinstance(content, dict) or not all(key in content for key in keys):
        raise UsageError(f"{path} is not a {kind}: that is a dict with {', '.join(keys)}. Name another file.")
    if (version := content.get("format_version", 1)) not in range(1, newest + 1):
        raise UsageError(f"{path} has format {version}, and this release reads format {newest}. Upgrade slime.")
    return content
