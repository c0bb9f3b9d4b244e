"""Cleans up processes and their files, even if their owner is killed. The sweeper runs this file as a script."""

import contextlib
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterable
from pathlib import Path

import psutil

_SHARED_MEMORY = Path("/dev/shm")
# SGLang's queues and load figures, and Python's locks. A process may also map files that belong to others.
_OWN_SHARED_FILES = ("sgl*", "sem.mp-*")
# CUDA IPC's and joblib's. Others may map them too, so the owner is the process in the name, in decimal or hex.
_NAMED_SHARED_FILES = {"torch_*": "torch_{0}_*", "cuda.shm.*": "cuda.shm.*.{0:x}.*", "sem.loky-*": "sem.loky-{0}-*"}
_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_DIE, _SECONDS_TO_SWEEP = 0.5, 5, 60


class Sweeper:
    """On `sweep`, or when this process dies, kills `pids` and their descendants and removes their files."""

    def __init__(self, scratch_folder: str, pids: Iterable[int]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, scratch_folder, *map(str, pids)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        self._process.wait()  # its child goes on, because Ray kills an actor's own children with the actor

    def sweep(self) -> None:
        self._process.communicate(b"\n", timeout=_SECONDS_TO_SWEEP)  # a fork of this process may hold the pipe open


class _ProcessTree:
    """Tracks processes, their descendants and the shared-memory files that they map while they live."""

    def __init__(self, pids: Iterable[int]) -> None:
        self._processes: set[psutil.Process] = set()
        self._files: set[Path] = set()
        for pid in pids:
            with contextlib.suppress(psutil.Error):
                self._processes.add(psutil.Process(pid))

    def note(self, candidates: dict[int, Path]) -> None:
        for process in self._alive():
            with contextlib.suppress(psutil.Error):
                self._processes.update(process.children(recursive=True))
        for process in self._alive():
            with contextlib.suppress(OSError):
                mappings = Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
                inodes = {int(line.split()[4]) for line in mappings if f" {_SHARED_MEMORY}/" in line}
                own = [*_OWN_SHARED_FILES, *(name.format(process.pid) for name in _NAMED_SHARED_FILES.values())]
                mapped = (candidates[inode] for inode in inodes & candidates.keys())
                self._files.update(path for path in mapped if any(map(path.match, own)))

    def end(self) -> None:
        for process in self._alive():
            with contextlib.suppress(psutil.Error):
                process.kill()
        deadline = time.monotonic() + _SECONDS_TO_DIE
        while self._alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        for path in self._files:
            path.unlink(missing_ok=True)

    def _alive(self) -> list[psutil.Process]:
        alive = []
        for process in self._processes:
            with contextlib.suppress(psutil.Error):
                if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                    alive.append(process)
        return alive


def _shared_files() -> dict[int, Path]:
    """Return the candidate files by inode, because a lock is mapped under another name than it has."""
    files = {}
    for path in (
        path for pattern in (*_OWN_SHARED_FILES, *_NAMED_SHARED_FILES) for path in _SHARED_MEMORY.glob(pattern)
    ):
        with contextlib.suppress(FileNotFoundError):
            files[path.lstat().st_ino] = path
    return files


def _wait_and_sweep(folder: str, tree: _ProcessTree) -> None:
    tree.note(known := _shared_files())
    while not select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
        if (files := _shared_files()) != known:
            tree.note(known := files)
    tree.note(_shared_files())
    tree.end()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__" and not os.fork():
    for number in signal.SIGTERM, signal.SIGUSR1:  # a scheduler sends these to all processes of a job at once
        signal.signal(number, signal.SIG_IGN)
    _wait_and_sweep(sys.argv[1], _ProcessTree(map(int, sys.argv[2:])))
