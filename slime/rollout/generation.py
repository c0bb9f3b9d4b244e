"""Generates and scores a round's groups, all at once, behind a blocking interface."""

import asyncio
import contextlib
import copy
import queue
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError, Future
from urllib.parse import urlsplit

from slime.config import Config
from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.engines import Engine, EnginePool
from slime.rollout.event_loop import EventLoopThread, cancel_other_tasks
from slime.rollout.hooks import GENERATE_FLAG, Hook
from slime.rollout.http import routing_key
from slime.rollout.routing import complete_routing
from slime.rollout.sampling import sampling_params
from slime.rollout.scoring import Scorer
from slime.rollout.validation import trajectory_of

# The token ids of a prompt, and a blank sample for each response to it.
Group = tuple[list[int], list[Sample]]
# The number of a group, and the samples that one of its blanks became.
Finished = tuple[int, list[Sample]]
Deliver = Callable[[Finished], None]

_CLOSING_SECONDS = 5


class Generator:
    def __init__(self, config: Config, context_length: int) -> None:
        self._config, self._context_length, self._args = config, context_length, config.flat()
        self._patience = config.cluster.distributed_timeout_minutes * 60
        path = config.rollout.custom_generate_function_path
        self._hook = Hook(GENERATE_FLAG, path) if path else None
        self.scorer = Scorer(config.reward, self._args)
        self._pool: EnginePool | None = None
        self._job: Future[None] | None = None
        self._loop = EventLoopThread()
        try:
            self._loop.submit(self.scorer.start()).result()  # which has a deadline
        except BaseException:
            self.close()
            raise

    def connect(self, urls: list[str], router: str | None) -> None:
        _point_at(self._args, router or urls[0])
        self._loop.submit(self._connect(urls, router)).result(self._patience)

    def run(
        self,
        groups: dict[int, Group],
        on_sample: Callable[[Sample], None],
        on_group: Callable[[int, list[Sample]], None],
    ) -> None:
        """The deadline is kept on the caller's thread, so it holds even if a plugin blocks the event loop."""
        if self._pool is None:
            raise RunError("The rollout has no engines. Call connect() first.")
        finished: queue.SimpleQueue[Finished | None] = queue.SimpleQueue()
        job = self._job = self._loop.submit(self._run(self._pool, groups, finished.put))
        job.add_done_callback(lambda _: finished.put(None))
        samples: defaultdict[int, list[Sample]] = defaultdict(list)
        missing = {number: len(blanks) for number, (_, blanks) in groups.items()}
        try:
            while item := self._next(finished, self._pool):
                number, trajectory = item
                for sample in trajectory:
                    on_sample(sample)
                samples[number] += trajectory
                missing[number] -= 1
                if not missing[number]:
                    on_group(number, samples.pop(number))
            job.result()
        except CancelledError:
            raise RunError("The rollout was interrupted.") from None
        finally:
            job.cancel()
            self._job = None
        if count := sum(missing.values()):
            raise RunError(f"A plugin cancelled the tasks of {count} samples. Let it return them, or raise an error.")

    def interrupt(self) -> None:
        """From another thread. `run` then raises."""
        if job := self._job:
            job.cancel()

    def close(self) -> None:
        with contextlib.suppress(TimeoutError):  # a blocked loop; the graders end with this process
            self._loop.submit(self._close()).result(_CLOSING_SECONDS)
        self._loop.close(_CLOSING_SECONDS)

    def _next(self, finished: queue.SimpleQueue[Finished | None], pool: EnginePool) -> Finished | None:
        try:
            return finished.get(timeout=self._patience)
        except queue.Empty:
            busy = [self._hook.name if self._hook else engine.name for engine in pool.engines if engine.load]
            raise RunError(
                f"No sample was finished for {self._patience:g} s, while waiting for {', '.join(busy) or 'rewards'}. "
                "If that is only slow, raise --distributed-timeout-minutes."
            ) from None

    async def _connect(self, urls: list[str], router: str | None) -> None:
        if self._pool:
            await self._pool.close()
        self._pool = EnginePool(urls, router, self._config.engine.sglang_server_concurrency)

    async def _close(self) -> None:
        await cancel_other_tasks()
        await self.scorer.close()
        if self._pool:
            await self._pool.close()

    async def _run(self, pool: EnginePool, groups: dict[int, Group], deliver: Deliver) -> None:
        async def finish(number: int, sample: Sample, prompt_ids: list[int], engine: Engine) -> None:
            routing_key.set((pool.router, str(number)) if pool.router else None)
            deliver((number, await self._scored(sample, prompt_ids, pool, engine)))

        try:
            async with asyncio.TaskGroup() as tasks:
                for number, (prompt_ids, samples) in groups.items():
                    engine = await pool.assign(len(samples))
                    for sample in samples:
                        tasks.create_task(finish(number, sample, prompt_ids, engine))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None  # the others mostly have the same cause

    async def _scored(self, sample: Sample, prompt_ids: list[int], pool: EnginePool, engine: Engine) -> list[Sample]:
        config, replays = self._config, self._config.training.use_rollout_routing_replay
        params = sampling_params(config, sample.index or 0, self._context_length - len(prompt_ids))
        samples, as_list = [sample], False
        async with pool.turn(engine):
            if self._hook:
                # Where several engines have no router, each call is told of its own.
                args = self._args if len(pool.engines) == 1 else _point_at(copy.copy(self._args), engine.url)
                source = copy.copy(sample)
                result = await self._hook(args, sample, params)
                samples, as_list = trajectory_of(result, source, self._hook.name), isinstance(result, list)
            else:
                sample.tokens = prompt_ids
                await engine.generate(sample, params, replays)
        if config.faults.use_fault_tolerance and any(item.status is Sample.Status.FAILED for item in samples):
            await pool.check_engines()  # the plugin may have swallowed an engine's death
        for item in samples if replays else ():
            complete_routing(item, config.model)
        await self.scorer.score(samples, as_list)
        return samples


def _point_at(args: Namespace, url: str) -> Namespace:
    args.sglang_router_ip, args.sglang_router_port = urlsplit(url).hostname, urlsplit(url).port
    return args
