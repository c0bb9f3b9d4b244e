"""Files and folders that survive a crash whole, or not at all."""

import contextlib
import ctypes
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from slime.core.errors import UsageError

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextlib.contextmanager
def durable_file(path: Path) -> Iterator[BinaryIO]:
    with path.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def write_durably(path: Path, content: bytes) -> None:
    with durable_file(path) as file:
        file.write(content)


@contextlib.contextmanager
def replacing(path: Path, durable: bool = True) -> Iterator[BinaryIO]:
    """Open a file that atomically replaces `path` when it is closed. Unless `durable`, it may have several writers."""
    partial = path.with_name(f".{path.name}.partial" if durable else f".{path.name}.{os.getpid()}.partial")
    try:
        with durable_file(partial) if durable else partial.open("wb") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if durable:
        sync_folder(path.parent)


def sync_folder(folder: Path) -> None:
    """Flush a folder's entries to disk. A file's own fsync does not cover its name."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    if not folder.parent.is_dir():
        make_folder(folder.parent)
    folder.mkdir(exist_ok=True)
    sync_folder(folder.parent)


def replace_folder(unfinished: Path, final: Path) -> None:
    """Move `unfinished` to `final` atomically.

    Where folders cannot be swapped, as on NFS, `final` is briefly absent.
    """
    sync_folder(unfinished)
    if not final.exists():
        unfinished.rename(final)
    elif not _swap(unfinished, final):
        final.rename(_aside(unfinished))
        unfinished.rename(final)
    sync_folder(final.parent)
    discard(unfinished)


def discard(unfinished: Path, final: Path | None = None) -> None:
    """Remove what an interrupted `replace_folder` has left, and restore `final` if it had been moved aside."""
    if final and not final.exists() and _aside(unfinished).exists():
        _aside(unfinished).rename(final)
    for folder in unfinished, _aside(unfinished):
        shutil.rmtree(folder, ignore_errors=True)


def check_writable(folder: Path, flag: str) -> None:
    existing = next(each for each in (folder, *folder.parents) if os.path.lexists(each))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise UsageError(f"{flag} {folder}: {existing} is not a folder that you can write to. Name another.")


def _aside(unfinished: Path) -> Path:
    return unfinished.with_stem(f"{unfinished.stem}.old")


def _swap(first: Path, second: Path) -> bool:
    call = getattr(ctypes.CDLL(None), "renameat2", None)
    return call is not None and not call(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE)
