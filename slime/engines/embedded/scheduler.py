"""Shares the one model thread between generation and control calls. All of this runs on the event loop."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from slime.engines.embedded.engine import Engine
from slime.engines.embedded.generation import Generation
from slime.memory.heap import trim_heap

# An idle engine starts once no request has come for one such gap, or after that many gaps.
_GAP_SECONDS, _MOST_GAPS = 0.005, 20

Result = TypeVar("Result")


class Scheduler:
    def __init__(self, engine: Engine, model_thread: ThreadPoolExecutor) -> None:
        self._engine, self._model_thread = engine, model_thread
        self._unfinished: dict[Generation, asyncio.Event] = {}
        self._replies: dict[Generation, asyncio.Queue[dict[str, Any] | None]] = {}  # of those that stream
        self._news = asyncio.Event()
        self._turn = asyncio.Lock()
        self._paused = False
        self._control_calls = 0

    @property
    def busy(self) -> bool:
        """Say whether requests are unfinished, apart from those that a pause holds back."""
        return bool(self._engine.batcher.running or (self._unfinished and not self._paused))

    async def generate(self, generation: Generation) -> None:
        finished = self._unfinished[generation] = asyncio.Event()
        self._news.set()
        try:
            await finished.wait()
        except asyncio.CancelledError:  # the client has gone
            self.abort(lambda each: each is generation)
            raise

    async def stream(self, generation: Generation) -> AsyncGenerator[dict[str, Any], None]:
        """Generate, and yield the reply so far after each step. A slow reader misses some."""
        self._replies[generation] = replies = asyncio.Queue[dict[str, Any] | None]()
        task = asyncio.create_task(self.generate(generation))
        task.add_done_callback(lambda _: replies.put_nowait(None))
        try:
            while reply := await replies.get():
                yield reply
            yield generation.reply()
        finally:
            task.cancel()
            del self._replies[generation]

    def abort(self, chosen: Callable[[Generation], bool]) -> None:
        for generation in filter(chosen, self._unfinished):
            generation.abort_wanted = True
        self._news.set()

    async def pause(self) -> None:
        self._paused = True
        self.abort(lambda _: True)
        await self.when_idle(lambda: None)

    def unpause(self) -> None:
        self._paused = False
        self._news.set()

    async def when_idle(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Let the running requests end, admit no others, and call `function` on the model thread."""
        self._control_calls += 1
        try:
            async with self._turn:
                return await self._on_model_thread(function, *arguments)
        finally:
            self._control_calls -= 1
            self._news.set()

    async def run(self) -> None:
        while True:
            await self._news.wait()
            self._news.clear()
            if self._unfinished:
                await self._gather()
                async with self._turn:
                    await self._step()
                    while self._engine.batcher.running or (self._unfinished and self._admits()):
                        await self._step()
                    await self._on_model_thread(trim_heap)

    def _admits(self) -> bool:
        return not self._paused and not self._control_calls

    async def _gather(self) -> None:
        for _ in range(_MOST_GAPS):
            count = len(self._unfinished)
            await asyncio.sleep(_GAP_SECONDS)
            if len(self._unfinished) == count:
                return

    async def _step(self) -> None:
        generations = list(self._unfinished)
        await self._on_model_thread(self._engine.step, generations, self._admits())
        for generation in generations:
            if generation.done:
                self._unfinished.pop(generation).set()
            elif generation.output and generation in self._replies and self._replies[generation].empty():
                self._replies[generation].put_nowait(generation.reply())

    async def _on_model_thread(self, function: Callable[..., Result], *arguments: Any) -> Result:
        return await asyncio.get_running_loop().run_in_executor(self._model_thread, function, *arguments)
