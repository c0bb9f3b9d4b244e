"""Generates and scores a round's groups, all at once, behind a blocking interface."""

import asyncio
import contextlib
import copy
import queue
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from slime.config import Config
from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.engines import Engine, EnginePool
from slime.rollout.event_loop import EventLoopThread, cancel_other_tasks
from slime.rollout.hooks import GENERATE_FLAG, Hook
from slime.rollout.scoring import Scorer
from slime.rollout.validation import trajectory_of

# The token ids of a prompt, and a blank sample for each response to it.
Group = tuple[list[int], list[Sample]]
Deliver = Callable[[list[Sample]], None]

_CLOSING_SECONDS = 5


class Generator:
    def __init__(self, config: Config, context_length: int) -> None:
        self._config, self._context_length, self._args = config, context_length, config.flat()
        self._patience = config.cluster.distributed_timeout_minutes * 60
        path = config.rollout.custom_generate_function_path
        self._hook = Hook(GENERATE_FLAG, path) if path else None
        self.scorer = Scorer(config.reward, self._args)
        self._pool: EnginePool | None = None
        self._loop = EventLoopThread()
        try:
            self._loop.submit(self.scorer.start()).result()  # which has a deadline
        except BaseException:
            self.close()
            raise

    def connect(self, urls: list[str]) -> None:
        first = urlsplit(urls[0])
        self._args.sglang_router_ip, self._args.sglang_router_port = first.hostname, first.port
        self._loop.submit(self._connect(urls[:1] if self._hook else urls)).result(self._patience)

    def run(self, groups: list[Group], on_sample: Callable[[Sample], None]) -> list[Sample]:
        """The deadline is kept on the caller's thread, so it holds even if a plugin blocks the event loop."""
        if self._pool is None:
            raise RunError("The rollout has no engines. Call connect() first.")
        finished: queue.SimpleQueue[list[Sample] | None] = queue.SimpleQueue()
        job = self._loop.submit(self._run(self._pool, groups, finished.put))
        job.add_done_callback(lambda _: finished.put(None))
        samples: list[Sample] = []
        missing = sum(len(blanks) for _, blanks in groups)
        try:
            while trajectory := self._next(finished, self._pool):
                samples += trajectory
                missing -= 1
                for sample in trajectory:
                    on_sample(sample)
            job.result()
        finally:
            job.cancel()
        if missing:
            raise RunError(f"A plugin cancelled the tasks of {missing} samples. Let it return them, or raise an error.")
        return sorted(samples, key=lambda sample: sample.index or 0)

    def close(self) -> None:
        with contextlib.suppress(TimeoutError):  # a blocked loop; the graders end with this process
            self._loop.submit(self._close()).result(_CLOSING_SECONDS)
        self._loop.close(_CLOSING_SECONDS)

    def _next(self, finished: queue.SimpleQueue[list[Sample] | None], pool: EnginePool) -> list[Sample] | None:
        try:
            return finished.get(timeout=self._patience)
        except queue.Empty:
            busy = [self._hook.name if self._hook else engine.name for engine in pool.engines if engine.load]
            raise RunError(
                f"No sample was finished for {self._patience:g} s, while waiting for {', '.join(busy) or 'rewards'}. "
                "If that is only slow, raise --distributed-timeout-minutes."
            ) from None

    async def _connect(self, urls: list[str]) -> None:
        if self._pool:
            await self._pool.close()
        self._pool = EnginePool(urls, self._config.engine.sglang_server_concurrency)

    async def _close(self) -> None:
        await cancel_other_tasks()
        await self.scorer.close()
        if self._pool:
            await self._pool.close()

    async def _run(self, pool: EnginePool, groups: list[Group], deliver: Deliver) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                for prompt_ids, samples in groups:
                    engine = await pool.assign(len(samples))
                    for sample in samples:
                        tasks.create_task(self._finish(sample, prompt_ids, pool, engine, deliver))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None  # the others mostly have the same cause

    async def _finish(
        self, sample: Sample, prompt_ids: list[int], pool: EnginePool, engine: Engine, deliver: Deliver
    ) -> None:
        sampling_params = self._sampling_params(len(prompt_ids))
        samples, as_list = [sample], False
        async with pool.turn(engine):
            if self._hook:
                source = copy.copy(sample)
                result = await self._hook(self._args, sample, sampling_params)
                samples, as_list = trajectory_of(result, source, self._hook.name), isinstance(result, list)
            else:
                sample.tokens = prompt_ids
                await engine.generate(sample, sampling_params)
        await self.scorer.score(samples, as_list)
        deliver(samples)

    def _sampling_params(self, prompt_length: int) -> dict[str, Any]:
        rollout, room = self._config.rollout, self._context_length - prompt_length
        return {
            "temperature": rollout.rollout_temperature,
            "top_p": rollout.rollout_top_p,
            "top_k": rollout.rollout_top_k,
            "max_new_tokens": min(room, rollout.rollout_max_response_len or room),
            "stop": copy.copy(rollout.rollout_stop),
            "stop_token_ids": copy.copy(rollout.rollout_stop_token_ids),
            "skip_special_tokens": rollout.rollout_skip_special_tokens,
            "no_stop_trim": True,
            "spaces_between_special_tokens": False,
        }
