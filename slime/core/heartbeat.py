"""A process's sign of progress, by which another process keeps its deadline.

The heartbeat is a file: its first line is the process id, and its modification time is that of the last progress.
faulthandler appends the Python stacks to it on a signal, which works even while some C function holds the GIL.
"""

import contextlib
import faulthandler
import os
import signal
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

STACKS_SIGNAL = signal.SIGUSR2
_BEAT_SECONDS, _DUMP_SECONDS = 0.5, 0.5

_descriptor: int | None = None


def start(path: Path) -> None:
    """Make `path` this process's heartbeat."""
    global _descriptor
    _descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
    faulthandler.register(STACKS_SIGNAL, _descriptor)
    os.write(_descriptor, b"%d\n" % os.getpid())


def beat() -> None:
    """Report progress. Call it in each loop that may take minutes. Outside an actor it does nothing."""
    if _descriptor is not None:
        os.utime(_descriptor)


@contextlib.contextmanager
def beating() -> Iterator[None]:
    """Report progress for as long as Python runs at all. This is for a block that has deadlines of its own."""
    done = threading.Event()

    def keep_beating() -> None:
        while not done.wait(_BEAT_SECONDS):
            beat()

    threading.Thread(target=keep_beating, name="heartbeat", daemon=True).start()
    try:
        yield
    finally:
        done.set()


def silence(path: Path) -> float:
    """Return the seconds since the last beat, which are infinite before the first."""
    return time.time() - path.stat().st_mtime if path.exists() else float("inf")


def process_of(path: Path) -> psutil.Process | None:
    """Return the process that has this heartbeat, if it still runs."""
    with contextlib.suppress(FileNotFoundError, ValueError, psutil.Error):
        process = psutil.Process(int(path.read_bytes().partition(b"\n")[0]))
        if any(Path(file.path) == path.resolve() for file in process.open_files()):  # its id may have been reused
            return process
    return None


def stacks_of(process: psutil.Process, output: Path) -> str:
    """Have a process write its Python stacks, and return them. `output` is where its faulthandler writes."""
    known = output.stat().st_size
    try:
        if process.status() == psutil.STATUS_STOPPED:
            return "It was stopped, as by SIGSTOP or a debugger."
        process.send_signal(STACKS_SIGNAL)
    except psutil.NoSuchProcess:
        return "It has ended."
    time.sleep(_DUMP_SECONDS)
    with output.open("rb") as file:
        file.seek(known)
        return file.read().decode(errors="replace").strip() or "It gave no stacks; it may wait for a device or a disk."
