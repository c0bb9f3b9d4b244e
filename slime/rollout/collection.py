"""Fills a round with groups that pass the filter, and aborts the rest."""

import asyncio
from argparse import Namespace
from collections import Counter
from typing import Any

from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.base_types import RolloutFnTrainOutput
from slime.rollout.event_loop import cancel_tasks
from slime.rollout.filter_hub.base_types import call_dynamic_filter
from slime.rollout.generation import generate_and_rm_group
from slime.rollout.groups import Group, Round, first_aborted, flatten, independent_copy, snapshot
from slime.rollout.hooks import GENERATE_FLAG, SOURCE_FLAG, Hook, describe
from slime.rollout.sample_errors import revive, surviving_groups, survivors
from slime.rollout.state import GenerateState
from slime.rollout.validation import check_groups, untrainable

# A run stops when the filter has dropped this many groups in a row, and at least this many refills.
_HOPELESS_GROUPS, _HOPELESS_REFILLS = 256, 16
_MOST_REASONS = 40  # each is a metric key


class GroupFilter:
    """Applies the dynamic sampling filter to finished groups, and the hooks that see a whole round."""

    def __init__(self, args: Namespace) -> None:
        self._args, self._filter = args, Hook.of(args, "dynamic_sampling_filter_path")
        self._dropped: list[Group] = []  # only if a hook wants to see them
        self._drops: Counter[str] = Counter()
        self._drops_in_a_row = 0

    def keeps(self, group: Group, is_needed: bool, rollout_id: int) -> bool:
        """Return whether to train on a group. It `is_needed` if the round would take more prompts without it."""
        if aborted := first_aborted(group):
            raise untrainable(GENERATE_FLAG, "it was aborted, though the round is not full", aborted)
        first, scored = flatten(group)[0], survivors(group)
        call = self._filter.call if self._filter and scored else None
        result = call_dynamic_filter(call, self._args, scored, about=first)
        if result.keep or (result.keep_when_insufficient and is_needed):
            self._drops_in_a_row = 0
            return True
        if self._args.rollout_all_samples_process_path:
            self._dropped.append(group)
        self._note_drop(result.reason or "unspecified", first, rollout_id)
        return False

    def end_round(self, groups: list[Group], source: Any) -> dict[str, float]:
        """Call the hooks on a round's groups, and return the metrics of the drops since the last round."""
        args, dropped, drops = self._args, self._dropped, self._drops
        self._dropped, self._drops = [], Counter()
        judged = in_order(groups + dropped)
        if hook := Hook.of(args, "rollout_sample_filter_path"):
            hook.call(args, surviving_groups(groups))
        if hook := Hook.of(args, "rollout_all_samples_process_path"):
            hook.call(args, surviving_groups(judged), source.get_samples)
        return {f"rollout/dynamic_filter/drop_{reason}": count for reason, count in drops.items()}

    def _note_drop(self, reason: str, example: Sample, rollout_id: int) -> None:
        self._drops[reason if reason in self._drops or len(self._drops) < _MOST_REASONS else "other"] += 1
        self._drops_in_a_row += 1
        if self._drops_in_a_row >= max(_HOPELESS_GROUPS, _HOPELESS_REFILLS * self._args.over_sampling_batch_size):
            assert self._filter
            reasons = ", ".join(f"{name}: {count}" for name, count in self._drops.most_common(5))
            raise RunError(
                f"{self._filter.name} has dropped {self._drops_in_a_row} groups in a row ({reasons}), so round "
                f"{rollout_id} may never fill. Check the reward, use prompts that the model sometimes solves, "
                f"or loosen the filter. The last group had {describe(example)}"
            )


class Collection:
    def __init__(self, args: Namespace, rollout_id: int, source: Any) -> None:
        self._args, self._rollout_id, self._source = args, rollout_id, source
        self._state = GenerateState(args)
        self._round = self._state.round
        self._earlier = dict(self._round.whole)
        self._filter = GroupFilter(args)
        self._pending: set[asyncio.Task[Group]] = set()
        self._done: asyncio.Queue[asyncio.Task[Group]] = asyncio.Queue()
        self._kept: list[Group] = []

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
        groups = in_order(self._kept)
        metrics = self._filter.end_round(groups, self._source)
        return RolloutFnTrainOutput(groups, metrics | ({"rollout/surplus_groups": len(surplus)} if surplus else {}))

    def _refill(self) -> None:
        groups, self._round.again = self._round.again or self._take(), []
        for group in groups:
            task = asyncio.create_task(self._finish(group))
            task.add_done_callback(self._done.put_nowait)
            self._pending.add(task)

    def _take(self) -> list[Group]:
        groups = take_groups(self._args, self._source, self._args.over_sampling_batch_size, self._round)
        if self._round.taken is not None:
            self._round.taken += independent_copy(groups)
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
        # A repeated or resumed round tries its failed samples again.
        if len(survivors(group)) == len(group) and not first_aborted(group):
            self._round.whole[flatten(group)[0].group_index] = snapshot(group)
        is_needed = len(self._kept) + len(self._pending) < self._args.rollout_batch_size
        if self._filter.keeps(group, is_needed, self._rollout_id):
            self._kept.append(group)

    def _put_back(self, groups: list[Group]) -> None:
        for group in groups:  # or one outage of a judge would fail the next round, also after each resume
            revive(group)
        for sample in flatten(groups):
            if sample.response_length:
                sample.metadata.setdefault("start_rollout_id", self._rollout_id)
        with Hook(SOURCE_FLAG, self._args.data_source_path).blamed():
            self._source.add_samples(in_order(groups))


def take_groups(args: Namespace, source: Any, count: int, current: Round) -> list[Group]:
    """Take groups from the data source, check them, and give them any ids that they lack."""
    hook = Hook(SOURCE_FLAG, args.data_source_path)
    with hook.blamed():
        groups = source.get_samples(count)
    check_groups(groups, f"get_samples of {hook.name}")
    for group in groups:
        current.fill_ids(group)
    return groups


def in_order(groups: list[Group]) -> list[Group]:
    return sorted(groups, key=lambda group: flatten(group)[0].index or 0)
