"""Continuous rollout: keeps the engines' batches full across rounds, each of which takes groups from a queue."""

import asyncio
import contextvars
import itertools
import time
from collections import deque
from typing import Any

from slime.core.errors import RunError
from slime.rollout.base_types import RolloutFnTrainOutput
from slime.rollout.collection import GroupFilter, in_order, take_groups
from slime.rollout.deadlines import stop_clocks
from slime.rollout.generation import generate_and_rm_group
from slime.rollout.groups import Group, Round, clear_response, flatten, independent_copy, snapshot
from slime.rollout.hooks import describe
from slime.rollout.queue_file import QueueEntry
from slime.rollout.sample_errors import in_background, is_dropped
from slime.rollout.staleness import StalenessLedger
from slime.rollout.state import GenerateState


class Producer:
    """Starts a group whenever the engines have room and the ledger admits it. It lives on the shared event loop."""

    def __init__(self, state: GenerateState, source: Any, round_count: int) -> None:
        self._state, self._args, self._source, self._round_count = state, state.args, source, round_count
        self._filter = GroupFilter(self._args)
        self._ledger: StalenessLedger | None = None  # from the first round on
        self._keys = itertools.count()
        self._waiting: deque[QueueEntry] = deque()  # taken from the source, and not admitted yet
        self._admitted: dict[int, QueueEntry] = {}
        self._failed: list[int] = []  # admitted, and to be started anew
        self._taken: dict[int, list[QueueEntry]] = {}  # by round, while that may be repeated or left out of a save
        self._tasks: set[asyncio.Task[None]] = set()
        self._news = asyncio.Event()
        self._failure: BaseException | None = None
        self._ids = Round()
        self._version, self._is_synced = 0, False
        self._is_paused = self._is_saving = False
        self.most_tokens = 0  # that finished groups have had at once

    @property
    def has_begun(self) -> bool:
        return self._ledger is not None

    def restore(self, entries: list[QueueEntry]) -> None:
        """Take on the queue of a checkpoint, before the first round."""
        self._waiting.extend(entries)

    async def take_round(self, rollout_id: int) -> RolloutFnTrainOutput:
        """Wait until the round's groups are in the queue, and return them. A repeated round gets the same again."""
        if rollout_id != self._ids.rollout_id:
            self._ids = Round(rollout_id)
        if not self._is_synced:  # the engines keep the weights that they started with
            self._version = rollout_id + 1
        if self._ledger is None:
            self._begin(rollout_id)
        ledger, blocked_since = self._ledger, None
        assert ledger is not None
        self._news.set()
        while rollout_id not in self._taken:
            if self._failure:
                failure, self._failure = self._failure, None
                raise failure
            if keys := ledger.take_round():
                self._taken = {number: taken for number, taken in self._taken.items() if number == rollout_id - 1}
                self._taken[rollout_id] = [self._admitted.pop(key) for key in keys]
            else:
                if blocked_since is None and ledger.finished_count >= self._args.rollout_batch_size:
                    blocked_since = time.perf_counter()
                await self._next_news()
        groups = in_order([self._checked(entry, rollout_id) for entry in self._taken[rollout_id]])
        metrics = self._filter.end_round(groups, self._source) | {
            "rollout/queue/finished_groups": ledger.finished_count,
            "rollout/queue/running_groups": len(ledger) - ledger.finished_count,
            "perf/straggler_wait_time": time.perf_counter() - blocked_since if blocked_since else 0,
        }
        return RolloutFnTrainOutput(groups, metrics)

    async def pause(self) -> None:
        """Admit no more groups, since they would start under a version that is about to be replaced."""
        self._is_paused = True
        stop_clocks(True)

    async def resume(self, version: int) -> None:
        self._version, self._is_synced, self._is_paused = version, True, False
        stop_clocks(False)
        self._news.set()

    async def forget_failure(self) -> None:
        """Put a failure down to an engine that has now been replaced. Its group starts anew."""
        self._failure = None

    async def begin_save(self, rollout_id: int) -> list[QueueEntry]:
        """Return the groups that no round up to this one has trained, and leave the source alone until `end_save`."""
        self._is_saving = True
        later = [entry for number, taken in self._taken.items() if number > rollout_id for entry in taken]
        return [*later, *self._admitted.values(), *self._waiting]

    async def end_save(self) -> None:
        self._is_saving = False
        self._news.set()

    def _begin(self, rollout_id: int) -> None:
        args, restored, self._waiting = self._args, self._waiting, deque()
        rounds = range(rollout_id, self._round_count)
        self._ledger = ledger = StalenessLedger(args.rollout_batch_size, args.max_staleness, rounds)
        for entry in restored:
            self._ids.fill_ids(entry.prompts)
            is_whole = entry.finished and not any(map(is_dropped, flatten(entry.finished)))
            if is_whole and ledger.can_admit(entry.version):
                ledger.finish(self._admit(entry))
            else:  # unfinished, with a failed sample, or too old for this run's bound
                self._waiting.append(QueueEntry(entry.prompts))
        # A context of its own, or the interruption of this round would cancel the plugins' waits in all later ones.
        self._tasks.add(asyncio.create_task(self._feed(), context=contextvars.Context()))

    async def _feed(self) -> None:
        in_background.set(True)
        most_samples = self._args.over_sampling_batch_size * self._args.n_samples_per_prompt
        while True:
            await self._state.pool.wait_for_room(most_samples, self._args.n_samples_per_prompt)
            try:
                key = self._next_key()
            except Exception as error:
                self._fail(error)
                continue
            if key is None:
                await self._next_news()
                continue
            self._tasks.add(task := asyncio.create_task(self._finish(key)))
            task.add_done_callback(self._tasks.discard)
            await asyncio.sleep(0)  # lets it book its engine

    def _next_key(self) -> int | None:
        """Return the group to start now, which is admitted here unless it has been before."""
        assert self._ledger is not None
        if self._is_paused or self._is_saving or self._failure:
            return None
        if self._failed:
            return self._failed.pop()
        if not self._ledger.can_admit(self._version):
            return None
        if not self._waiting:
            self._waiting.extend(map(QueueEntry, take_groups(self._args, self._source, 1, self._ids)))
        return self._admit(QueueEntry(self._waiting.popleft().prompts, self._version))

    def _admit(self, entry: QueueEntry) -> int:
        assert self._ledger is not None
        self._ledger.admit(key := next(self._keys), entry.version)
        self._admitted[key] = entry
        return key

    async def _finish(self, key: int) -> None:
        ledger, entry = self._ledger, self._admitted[key]
        assert ledger is not None
        try:
            group = await generate_and_rm_group(self._args, _unstarted(entry.prompts), self._state.sampling_params)
            is_needed = len(ledger) <= self._args.rollout_batch_size
            is_kept = self._filter.keeps(group, is_needed, ledger.next_round)
        except BaseException as error:
            self._failed.append(key)
            is_cancelled = isinstance(error, asyncio.CancelledError)
            self._fail(RunError("A plugin cancelled the task of a group. Let it return.") if is_cancelled else error)
            return
        if is_kept:
            self._admitted[key] = QueueEntry(entry.prompts, entry.version, group)
            ledger.finish(key)
            held = itertools.chain(self._admitted.values(), *self._taken.values())
            self.most_tokens = max(self.most_tokens, sum(item.tokens for item in held))
        else:
            del self._admitted[key]
            ledger.remove(key)
        self._news.set()

    def _checked(self, entry: QueueEntry, rollout_id: int) -> Group:
        """Return a copy of a finished group. Check the bound against the versions that the engines reported."""
        group = snapshot(entry.finished)
        for sample in flatten(group):
            if not sample.weight_version_spans and str(entry.version) not in sample.weight_versions:
                sample.weight_versions.insert(0, str(entry.version))  # its plugin has kept none, or only the last
            versions = [int(name) for name, _, _ in sample.weight_version_spans or () if str(name).isdecimal()]
            if self._is_synced and versions and rollout_id + 1 - min(versions) > self._args.max_staleness:
                raise RunError(
                    f"Round {rollout_id} would train on tokens of weight version {min(versions)}, which breaks "
                    f"--max-staleness {self._args.max_staleness}. An engine has missed a sync, or a plugin has reused "
                    f"an earlier reply. It is {describe(sample)}"
                )
        return group

    def _fail(self, error: BaseException) -> None:
        self._failure = self._failure or error
        self._news.set()

    async def _next_news(self) -> None:
        self._news.clear()
        await self._news.wait()


def _unstarted(prompts: Group) -> Group:
    """Return a copy to generate into, without any response that a checkpoint of a partial rollout has left in it."""
    group = independent_copy(prompts)
    for sample in flatten(group):
        if sample.weight_versions:
            clear_response(sample)
    return group
