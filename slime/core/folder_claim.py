"""Keeps two processes from writing in one folder, by a lock that ends with its process, however that ends."""

import contextlib
import fcntl
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TextIO

from slime.core.errors import UsageError

_LOCK_NAME = ".slime.lock"


@contextlib.contextmanager
def claimed(folders: Mapping[str, str | None]) -> Iterator[None]:
    """`folders` are by the flag that names them. One that is made for the claim and stays empty is removed."""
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
            stack.callback((folder / _LOCK_NAME).unlink, missing_ok=True)  # before the lock ends
        yield


def _locked(path: Path, flag: str) -> TextIO:
    while True:
        file = path.open("a+")
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            with file:
                holder = path.read_text() or "another process"
            raise UsageError(f"{flag} {path.parent} is in use by {holder}. End that, or name another folder.") from None
        except OSError as error:  # some cluster file systems have no locks
            print(
                f"warning: Cannot lock {path}: {error.strerror}. Keep other runs out of that folder.", file=sys.stderr
            )
            return file
        if path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno())):
            file.truncate(0)
            print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=file, flush=True)
            return file
        file.close()  # its holder removed it between the open and the lock


def _remove_if_empty(folder: Path) -> None:
    with contextlib.suppress(OSError):
        folder.rmdir()
