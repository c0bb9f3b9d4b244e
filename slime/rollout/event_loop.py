"""The one event loop of a process, on a thread of its own. Plugins may keep sessions and locks that are bound to it."""

import asyncio
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextvars import ContextVar
from typing import Any, TypeVar

from slime.core.errors import RunError

T = TypeVar("T")


class EventLoopThread:
    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self._loop.run_forever, name="rollout-loop", daemon=True)
        self.thread.start()

    def submit(self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def stop(self) -> None:
        self._loop.call_soon_threadsafe(self._loop.stop)
        self.thread.join()
        self._loop.close()


class Waits:
    """Tracks one rollout function's calls of `run`, to cancel them. After that, later calls are cancelled too."""

    def __init__(self) -> None:
        self.jobs: set[Future[Any]] = set()
        self.is_cancelled = False

    def cancel(self) -> None:
        self.is_cancelled = True
        for job in self.jobs.copy():
            job.cancel()


waits: ContextVar[Waits | None] = ContextVar("waits", default=None)
_shared: list[EventLoopThread] = []
_starting = threading.Lock()


def shared_loop() -> EventLoopThread:
    with _starting:
        if not _shared:
            _shared.append(EventLoopThread())
        return _shared[0]


def run(coro: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine on the shared loop, and block for its result. The deadline is that of the round."""
    if threading.current_thread() is shared_loop().thread:
        coro.close()
        raise RunError("run() was called on the event loop, which would then wait for itself. Use await.")
    own, job = waits.get() or Waits(), shared_loop().submit(coro)
    own.jobs.add(job)
    try:
        if own.is_cancelled:
            job.cancel()
        return job.result()
    finally:
        own.jobs.discard(job)


async def on_shared_loop(coroutine: Coroutine[Any, Any, T]) -> T:
    """Await a coroutine on the shared loop, which owns the engines' queues, even from a plugin's own loop."""
    if threading.current_thread() is shared_loop().thread:
        return await coroutine
    return await asyncio.wrap_future(shared_loop().submit(coroutine))


async def together(coroutines: list[Coroutine[Any, Any, T]]) -> list[T]:
    """Await all concurrently. Unlike `asyncio.gather`, cancel the rest after a failure."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None  # the others mostly have the same cause
    if count := sum(task.cancelled() for task in tasks):
        raise RunError(f"A plugin cancelled the tasks of {count} samples. Let it return them, or raise an error.")
    return [task.result() for task in tasks]


async def cancel_tasks(tasks: set[asyncio.Task[Any]] | None = None) -> None:
    """Cancel tasks and wait for them: by default, all other tasks of this loop."""
    tasks = asyncio.all_tasks() - {asyncio.current_task()} if tasks is None else tasks
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)
