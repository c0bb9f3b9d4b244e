"""Keeps two processes from writing in one folder, by a lock that ends with its process, however that ends."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

from filelock import FileLock, Timeout

from slime.core.errors import UsageError

_LOCK_NAME = ".slime.lock"


@contextlib.contextmanager
def claimed(folders: Mapping[str, str | None]) -> Iterator[None]:
    """Lock `folders`, which maps flags to folders. A folder that is created for this and stays empty is removed."""
    flags = {Path(name).expanduser().resolve(): flag for flag, name in folders.items() if name}
    with contextlib.ExitStack() as stack:
        for folder, flag in flags.items():
            try:
                for missing in [each for each in (*reversed(folder.parents), folder) if not each.is_dir()]:
                    missing.mkdir(exist_ok=True)
                    stack.callback(_remove_if_empty, missing)
                stack.enter_context(_locked(folder / _LOCK_NAME, flag))
            except OSError as error:
                raise UsageError(f"Cannot use {folder} as {flag}: {error.strerror}. Name another folder.") from None
        yield


@contextlib.contextmanager
def _locked(path: Path, flag: str) -> Iterator[None]:
    path.open("a").close()  # so that a folder which cannot be written is not taken for one without locks
    lock = FileLock(path, fallback_to_soft=False, on_acquired=_write_holder)  # a soft lock would outlive its process
    try:
        lock.acquire(blocking=False)
    except Timeout:
        holder = "another process"
        with contextlib.suppress(FileNotFoundError):  # it has just ended
            holder = path.read_text() or holder
        raise UsageError(f"{flag} {path.parent} is in use by {holder}. End that, or name another folder.") from None
    except PermissionError:
        raise
    except (OSError, NotImplementedError) as error:  # some cluster file systems have no locks
        print(f"warning: Cannot lock {path}: {error}. Keep other runs out of that folder.", file=sys.stderr)
    try:
        yield
    finally:
        path.unlink(missing_ok=True)
        lock.release()


def _write_holder(descriptor: int) -> None:
    os.ftruncate(descriptor, 0)
    os.write(descriptor, f"process {os.getpid()} on {socket.gethostname()}".encode())


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
