"""Compares math answers in worker processes, because an answer such as 9^{9^{9^9}} never returns."""

import contextlib
import json
import os
import queue
import selectors
import subprocess
import sys
from concurrent.futures import Future, ThreadPoolExecutor

from slime.core.errors import RunError

_START_SECONDS = 300

Process = subprocess.Popen[bytes]


class GraderError(Exception):
    """The grader could not tell whether an answer is right."""


class MathGrader:
    """A pool of grader processes. Its own threads wait for them, so it serves any event loop and plain functions."""

    def __init__(self, deadline: float = 10) -> None:
        self._deadline, self._count = deadline, min(4, max(1, (os.cpu_count() or 1) // 4))
        # Only these threads spawn: on Linux a process ends with the thread that started it.
        self._threads = ThreadPoolExecutor(self._count, thread_name_prefix="grader")
        self._processes: set[Process] = set()
        self._idle: queue.SimpleQueue[Process | None] = queue.SimpleQueue()  # None: a place without a process
        self._closed = False
        for _ in range(self._count):
            self._idle.put(None)

    def warm(self) -> list[Future[bool]]:
        return [self.compare("1", "1") for _ in range(self._count)]

    def compare(self, answer: str, expected: str) -> Future[bool]:
        """Return a future of whether the answers are equal, or of GraderError. The deadline starts in the worker."""
        return self._threads.submit(self._compare, answer, expected)

    def close(self) -> None:
        self._closed = True
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in list(self._processes):
            process.kill()
        self._threads.shutdown()
        for process in list(self._processes):
            self._discard(process)

    def _compare(self, answer: str, expected: str) -> bool:
        line = self._ask(answer, expected)
        if line == b"":  # a scheduler's signal or the OOM killer may have ended it, and not this answer
            line = self._ask(answer, expected)
        if not line:
            raise GraderError(f"no verdict within {self._deadline:g} s" if line is None else "its process ended")
        reply = json.loads(line)
        if "error" in reply:
            raise GraderError(reply["error"])
        return reply["correct"]

    def _ask(self, answer: str, expected: str) -> bytes | None:
        """Return what `_read_line` does for a worker's reply. A worker that gives none is replaced."""
        process, reusable = self._idle.get(), None
        try:
            if process and process.poll() is not None:  # killed while idle, which is not this answer's fault
                self._discard(process)
                process = None
            process = process or self._spawn()
            assert process.stdin
            with contextlib.suppress(BrokenPipeError):  # then no line comes back
                process.stdin.write(json.dumps([answer, expected]).encode() + b"\n")
                process.stdin.flush()
            line = _read_line(process, self._deadline)
            if not line:
                self._discard(process)
                process = self._spawn()  # now, so that a round ends with as much memory as it began with
            reusable = process
        finally:
            self._idle.put(reusable)
        return line

    def _spawn(self) -> Process:
        process = subprocess.Popen(
            [sys.executable, "-m", "slime.rollout.rm_hub.math_worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OMP_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C is for the owner to handle
        )
        self._processes.add(process)
        if not self._closed and _read_line(process, _START_SECONDS):
            return process
        self._discard(process)
        if self._closed:
            raise GraderError("the graders were closed")
        raise RunError("The grader of math answers did not start. Check that `import latex2sympy2_extended` works.")

    def _discard(self, process: Process) -> None:
        with contextlib.suppress(BrokenPipeError), process:  # closes the pipes, and waits
            process.kill()
        self._processes.discard(process)


def _read_line(process: Process, seconds: float) -> bytes | None:
    """Read a line from a worker. Return None at the deadline, and an empty line if the process has ended."""
    assert process.stdout
    with selectors.PollSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        return process.stdout.readline() if selector.select(seconds) else None


_graders: dict[int, MathGrader] = {}  # by process id: a fork has none of its parent's threads
_failures: list[str] = []


def shared_grader() -> MathGrader:
    return _graders.get(os.getpid()) or _graders.setdefault(os.getpid(), MathGrader())


def close_graders() -> None:
    """End the grader processes. They start again when they are needed."""
    if grader := _graders.pop(os.getpid(), None):
        grader.close()


def note_failure(cause: str) -> None:
    _failures.append(cause)


def take_grader_failures() -> list[str]:
    """Return the reason for each answer that could not be graded since the last call."""
    taken = _failures[:]
    del _failures[: len(taken)]  # another thread may be appending
    return taken
