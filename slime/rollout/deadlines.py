"""The deadline of one call of a reward or generate function. Time spent waiting in a queue of ours does not count."""

import asyncio
import contextlib
import contextvars
import queue
import sys
import threading
import traceback
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from typing import Any

from slime.core.errors import RunError

_FRAMES = 6  # the innermost of a stack


class _Clock:
    """Counts down while nothing pauses it, and then makes `timeout` expire."""

    def __init__(self, timeout: asyncio.Timeout, seconds: float) -> None:
        self.timeout, self.loop, self._left = timeout, asyncio.get_running_loop(), seconds
        self.stack = ""  # of a plain function that was still running
        self._pauses = 1

    def resume(self) -> None:
        self._pauses -= 1
        if not self._pauses and not self.timeout.expired():
            self.timeout.reschedule(self.loop.time() + self._left)

    def pause(self) -> None:
        self._pauses += 1
        if not self.timeout.expired() and (when := self.timeout.when()) is not None:
            self._left = when - self.loop.time()
            self.timeout.reschedule(None)


_clock: contextvars.ContextVar[_Clock | None] = contextvars.ContextVar("sample_clock", default=None)
_live: set[_Clock] = set()
_are_stopped = threading.Event()


def stop_clocks(stop: bool) -> None:
    """Stop or restart the clocks of all calls, as the engines pause for training or a sync. Call it on their loop."""
    if stop and not _are_stopped.is_set():
        _are_stopped.set()
        for clock in _live:
            clock.pause()
    elif not stop and _are_stopped.is_set():
        _are_stopped.clear()
        for clock in _live:
            clock.resume()


@contextlib.asynccontextmanager
async def deadline(seconds: float | None, describe: Callable[[], str]) -> AsyncIterator[None]:
    """Cancel the block after `seconds`, and raise a RunError that shows where it was. `describe` names the call."""
    if seconds is None:
        yield
        return
    clock = _Clock(asyncio.timeout(None), seconds)
    token = _clock.set(clock)
    try:
        async with clock.timeout:
            _live.add(clock)
            if not _are_stopped.is_set():
                clock.resume()
            try:
                yield
            finally:
                _live.remove(clock)
                clock.pause()  # for good: a task that the block has left behind may still join a queue
    except TimeoutError as error:
        if not clock.timeout.expired():
            raise
        stack = clock.stack or "".join(traceback.format_tb((error.__cause__ or error).__traceback__))
        raise RunError(f"--sample-timeout of {seconds:g} s has passed in {describe()}\nIt was at:\n{stack}") from None
    else:
        if clock.timeout.expired():  # what it has returned is a bare `except`'s answer to the cancellation
            raise RunError(f"--sample-timeout of {seconds:g} s has passed in {describe()}\nIt caught the cancellation.")
    finally:
        _clock.reset(token)


@contextlib.contextmanager
def off_the_clock() -> Iterator[None]:
    """Stop the current call's clock, while it waits for its turn."""
    clock = _clock.get()
    if clock is None or clock.loop is not asyncio.get_running_loop():  # a plugin may have a loop of its own
        yield
        return
    clock.pause()
    try:
        yield
    finally:
        clock.resume()


def stacks(tasks: list[asyncio.Task[Any]]) -> str:
    """Return where the tasks wait and where the other threads are, each different stack once."""
    found: Counter[str] = Counter()
    for task in tasks:
        frames = []
        awaited: Any = task.get_coro()
        while frame := getattr(awaited, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            awaited = getattr(awaited, "cr_await", None)
        found["task(s) at:\n" + "".join(traceback.StackSummary.extract(frames[-_FRAMES:]).format())] += 1
    for thread, frame in sys._current_frames().items():
        if thread != threading.get_ident():
            found["thread(s) at:\n" + "".join(traceback.format_stack(frame, _FRAMES))] += 1
    return "".join(f"{count} {stack}" for stack, count in found.items()).rstrip()


class PluginThread:
    """Runs plain functions off the event loop, one at a time, so that they need not be thread-safe.

    A thread cannot be stopped. One whose call has passed its deadline is left behind, and a new one takes the queue.
    """

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[tuple[Callable[[], Any], Future[None], Future[Any]]] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._lock = threading.Lock()

    async def run(self, call: Callable[[], Any]) -> Any:
        started: Future[None] = Future()
        result: Future[Any] = Future()
        context, clock = contextvars.copy_context(), _clock.get()
        with self._lock:
            self._thread = self._thread or self._start()
        self._jobs.put((lambda: context.run(call), started, result))
        with off_the_clock():
            await asyncio.wrap_future(started)
        try:
            return await asyncio.wrap_future(result)
        except asyncio.CancelledError:
            with self._lock:
                if clock and clock.timeout.expired() and not result.done():
                    clock.stack = "".join(traceback.format_stack(sys._current_frames()[self._thread.ident or 0]))
                    self._thread = self._start()
            raise

    def _start(self) -> threading.Thread:
        thread = threading.Thread(target=self._work, name="plugin", daemon=True)
        thread.start()
        return thread

    def _work(self) -> None:
        while True:
            with self._lock:
                if self._thread is not threading.current_thread():
                    return
            self._run_one(*self._jobs.get())

    @staticmethod
    def _run_one(call: Callable[[], Any], started: Future[None], result: Future[Any]) -> None:
        if not started.set_running_or_notify_cancel():
            return
        result.set_running_or_notify_cancel()
        started.set_result(None)
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)
