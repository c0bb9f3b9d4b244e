"""Fills a round with groups that pass the filter, and aborts the rest."""

import asyncio
from argparse import Namespace
from collections import Counter
from typing import Any

from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.base_types import RolloutFnTrainOutput
from slime.rollout.event_loop import cancel_tasks
from slime.rollout.filter_hub.base_types import DynamicFilterOutput
from slime.rollout.generation import generate_and_rm_group
from slime.rollout.groups import Group, first_aborted, flatten, snapshot
from slime.rollout.hooks import GENERATE_FLAG, SOURCE_FLAG, Hook, describe
from slime.rollout.sample_errors import surviving_groups, survivors
from slime.rollout.state import GenerateState
from slime.rollout.validation import check_groups, untrainable

# A run stops when the filter has dropped this many groups in a row, and at least this many refills.
_HOPELESS_GROUPS, _HOPELESS_REFILLS = 256, 16
_MOST_REASONS = 40  # each is a metric key


class Collection:
    def __init__(self, args: Namespace, rollout_id: int, source: Any) -> None:
        self._args, self._rollout_id, self._source = args, rollout_id, source
        self._state = GenerateState(args)
        self._round = self._state.round
        self._earlier = dict(self._round.whole)
        self._filter = Hook.of(args, "dynamic_sampling_filter_path")
        self._source_hook = Hook(SOURCE_FLAG, args.data_source_path)
        self._pending: set[asyncio.Task[Group]] = set()
        self._done: asyncio.Queue[asyncio.Task[Group]] = asyncio.Queue()
        self._kept: list[Group] = []
        self._judged: list[Group] = []
        self._drops: Counter[str] = Counter()
        self._drops_in_a_row = 0

    async def run(self) -> RolloutFnTrainOutput:
        args, state = self._args, self._state
        state.aborted = False
        try:
            while len(self._kept) < args.rollout_batch_size:
                while len(self._kept) + len(self._pending) < args.rollout_batch_size:
                    self._refill()
                self._judge(await self._next())
            await state.abort()
            surplus = [await self._next() for _ in range(len(self._pending))]
        finally:
            await cancel_tasks(self._pending)
        state.aborted = False
        if args.partial_rollout and surplus:
            self._put_back(surplus)
        groups = _in_order(self._kept)
        if hook := Hook.of(args, "rollout_sample_filter_path"):
            hook.call(args, surviving_groups(groups))
        if hook := Hook.of(args, "rollout_all_samples_process_path"):
            hook.call(args, surviving_groups(_in_order(self._judged)), self._source.get_samples)
        metrics = {f"rollout/dynamic_filter/drop_{reason}": count for reason, count in self._drops.items()}
        return RolloutFnTrainOutput(groups, metrics | ({"rollout/surplus_groups": len(surplus)} if surplus else {}))

    def _refill(self) -> None:
        groups, self._round.again = self._round.again or self._take(), []
        for group in groups:
            task = asyncio.create_task(self._finish(group))
            task.add_done_callback(self._done.put_nowait)
            self._pending.add(task)

    def _take(self) -> list[Group]:
        with self._source_hook.blamed():
            groups = self._source.get_samples(self._args.over_sampling_batch_size)
        check_groups(groups, f"get_samples of {self._source_hook.name}")
        for group in groups:
            self._round.fill_ids(group)
        if self._round.taken is not None:
            self._round.taken += snapshot(groups)
        return groups

    async def _finish(self, group: Group) -> Group:
        if whole := self._earlier.pop(flatten(group)[0].group_index, None):
            return snapshot(whole)
        return await generate_and_rm_group(self._args, group, self._state.sampling_params)

    async def _next(self) -> Group:
        task = await self._done.get()
        self._pending.remove(task)
        if task.cancelled():
            raise RunError("A plugin cancelled the task of a group. Let it return its samples, or raise an error.")
        return task.result()

    def _judge(self, group: Group) -> None:
        if aborted := first_aborted(group):
            raise untrainable(GENERATE_FLAG, "it was aborted, though the round is not full", aborted)
        first = flatten(group)[0]
        scored = survivors(group)
        if len(scored) == len(group):  # else a repeated or resumed round tries its failed samples again
            self._round.whole[first.group_index] = snapshot(group)
        self._judged.append(group)
        result = self._filter.call(self._args, scored, about=first) if self._filter and scored else True
        if not isinstance(result, DynamicFilterOutput):
            result = DynamicFilterOutput(bool(result))
        is_needed = len(self._kept) + len(self._pending) < self._args.rollout_batch_size
        if result.keep or (result.keep_when_insufficient and is_needed):
            self._kept.append(group)
            self._drops_in_a_row = 0
        else:
            self._note_drop(result.reason or "unspecified", first)

    def _note_drop(self, reason: str, example: Sample) -> None:
        self._drops[reason if reason in self._drops or len(self._drops) < _MOST_REASONS else "other"] += 1
        self._drops_in_a_row += 1
        if self._drops_in_a_row >= max(_HOPELESS_GROUPS, _HOPELESS_REFILLS * self._args.over_sampling_batch_size):
            assert self._filter
            reasons = ", ".join(f"{name}: {count}" for name, count in self._drops.most_common(5))
            raise RunError(
                f"{self._filter.name} has dropped {self._drops_in_a_row} groups in a row ({reasons}), so round "
                f"{self._rollout_id} may never fill. Check the reward, use prompts that the model sometimes solves, "
                f"or loosen the filter. The last group had {describe(example)}"
            )

    def _put_back(self, groups: list[Group]) -> None:
        for sample in flatten(groups):
            if sample.response_length:
                sample.metadata.setdefault("start_rollout_id", self._rollout_id)
        with self._source_hook.blamed():
            self._source.add_samples(_in_order(groups))


def _in_order(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: flatten(group)[0].index or 0)
