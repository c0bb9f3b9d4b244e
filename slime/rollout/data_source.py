"""Where a round's prompts come from."""

import copy
import threading
from abc import ABC, abstractmethod
from argparse import Namespace
from dataclasses import dataclass
from typing import Any

from slime.config.mix import about_source, source_args
from slime.config.section import section_of
from slime.config.sections import DataConfig
from slime.config.sections.rollout import SFT
from slime.core.errors import RunError, UsageError
from slime.data.cursor import Cursor, Position, PromptCursor
from slime.data.mixed_cursor import MixedCursor
from slime.data.prompts import PromptSet
from slime.rollout.dumps import pack_groups, unpack_groups
from slime.rollout.groups import Group, Round, flatten, independent_copy
from slime.rollout.hooks import Hook
from slime.rollout.state import GenerateState
from slime.rollout.validation import check_groups


class DataSource(ABC):
    @abstractmethod
    def get_samples(self, num_samples: int) -> list[Group]:
        """Return that many groups of samples, one for each prompt."""

    @abstractmethod
    def add_samples(self, samples: list[Group]) -> None:
        """Take back groups that are to be handed out again."""

    @abstractmethod
    def save(self, rollout_id: int) -> None: ...

    @abstractmethod
    def load(self, rollout_id: int | None = None) -> None: ...

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of prompts in an epoch."""


@dataclass
class _Start:
    """A data source's state at the start of a round, and the groups that the round has finished since."""

    position: Position
    buffer: list[Group]
    metadata: dict[str, Any]
    round: Round


class RolloutDataSource(DataSource):
    """The prompts of --prompt-data. A subclass may keep plain data in `metadata`, which is saved with the cursor."""

    def __init__(self, args: Namespace) -> None:
        self.args = args
        self.metadata: dict[str, Any] = {}
        self.buffer: list[Group] = []
        self.remarks: list[str] = []  # for the user; the runner takes them
        self.prompt_sets: list[tuple[Namespace, PromptSet]] = []  # of each source, with its own options
        self.prefetches = False
        self.has_moved_on = False  # whether `load` has found a cursor that is not for these prompts, or none
        self._cursor = self._open_sources()
        self.prompts = self.prompt_sets[0][1] if len(self.prompt_sets) == 1 else None
        self._starts: dict[int, _Start] = {}
        self._lock = threading.Lock()  # a save may come while a round is collected

    def __len__(self) -> int:
        return len(self._cursor)

    def get_samples(self, num_samples: int) -> list[Group]:
        if num_samples and not self.prompt_sets:
            raise UsageError("The data source has no prompts. Add --prompt-data.")
        return [self._cursor.take(self.args.n_samples_per_prompt) for _ in range(num_samples)]

    def add_samples(self, samples: list[Group]) -> None:
        if samples:
            raise RunError("RolloutDataSource cannot take groups back. Use RolloutDataSourceWithBuffer.")

    def begin_round(self, rollout_id: int) -> Round:
        """Record the state at a round's start. If the round has begun before, restore that state instead."""
        with self._lock:
            if start := self._starts.get(rollout_id):
                self._cursor.move_to(start.position)
                self.buffer, self.metadata = independent_copy(start.buffer), copy.deepcopy(start.metadata)
            # The guard may have the round before the one in training saved.
            self._starts = {number: item for number, item in self._starts.items() if number == rollout_id - 1}
            self._starts[rollout_id] = start or self._now(Round(rollout_id))
            return self._starts[rollout_id].round

    def save(self, rollout_id: int) -> None:
        """Save the cursor after that round.

        If the next has begun, a resumed run retakes its prompts and whole groups.
        """
        if not self.args.save:
            return
        with self._lock:
            start = self._starts.get(rollout_id + 1) or self._now(Round())
        extras, warnings = pack_groups(start.metadata, start.buffer, list(start.round.whole.copy().values()))
        self._cursor.save(self.args.save, rollout_id, start.position, extras)
        self.remarks += warnings

    def load(self, rollout_id: int | None = None) -> None:
        if rollout_id is None or not self.args.load:
            return
        extras, notices = self._cursor.load(self.args.load, rollout_id)
        self.has_moved_on = not extras
        self.metadata, buffer, prefetched = unpack_groups(extras, f"the cursor in {self.args.load}")
        size = self.args.n_samples_per_prompt
        self.buffer = [group for group in buffer if len(group) == size and self._has_buffer()]
        whole = [group for group in prefetched if len(group) == size and self.prefetches]
        if lost := len(buffer) - len(self.buffer):
            notices.append(f"{lost} unfinished groups of the checkpoint do not suit this run, and are left out.")
        if len(whole) < len(prefetched):
            notices.append("The checkpoint's prefetched samples do not suit this run, and are generated again.")
        self.remarks += notices
        following = Round(rollout_id + 1, {flatten(group)[0].group_index: group for group in whole})
        self._starts = {rollout_id + 1: self._now(following)}

    def forget_rounds(self) -> None:
        """Make the present state that of any round's start and of a save, as after groups were added from outside."""
        self._starts = {}

    def _open_sources(self) -> Cursor:
        state, is_sft = GenerateState(self.args), getattr(self.args, "rollout_function_path", None) == SFT
        cursors = {}
        for name, args in source_args(self.args).items():
            data = section_of(DataConfig, args)
            with about_source(name):
                prompts = PromptSet(data, state.tokenizer, state.context_length, is_sft=is_sft)
            self.prompt_sets.append((args, prompts))
            self.remarks += [f"Source {name}: {notice}" if name else notice for notice in prompts.notices]
            cursors[name] = PromptCursor(prompts.rows, data)
        if not isinstance(self.args.prompt_data, list):
            return cursors[""] if cursors else PromptCursor([], DataConfig())
        mix = MixedCursor(cursors, getattr(self.args, "prompt_weights", None))
        parts = (f"{share:.1%} {name} ({len(cursors[name]):,} prompts)" for name, share in mix.shares.items())
        self.remarks.append(f"The prompts are a mix of {', '.join(parts)}.")
        return mix

    def _has_buffer(self) -> bool:
        return type(self).add_samples is not RolloutDataSource.add_samples

    def _now(self, current: Round) -> _Start:
        return _Start(self._cursor.position, independent_copy(self.buffer), copy.deepcopy(self.metadata), current)


class RolloutDataSourceWithBuffer(RolloutDataSource):
    """A data source that hands out its buffered groups before any new prompts."""

    def get_samples(self, num_samples: int) -> list[Group]:
        groups = self._from_buffer(num_samples) if self.buffer and num_samples else []
        return groups + super().get_samples(num_samples - len(groups))

    def add_samples(self, samples: list[Group]) -> None:
        if samples:
            check_groups(samples, "The caller of add_samples")
            self.buffer += samples

    def _from_buffer(self, count: int) -> list[Group]:
        if not (hook := Hook.of(self.args, "buffer_filter_path")):
            return pop_first(self.args, None, self.buffer, count)
        groups = hook.call(self.args, None, self.buffer, count)
        if groups != []:
            check_groups(groups, hook.name)
        if len(groups) > count or {*map(id, groups)} & {*map(id, self.buffer)}:
            raise RunError(f"{hook.name} must return at most {count} groups, and remove them from the buffer.")
        return list(groups)


def pop_first(args: Namespace, rollout_id: int | None, buffer: list[Group], num_samples: int) -> list[Group]:
    """Remove the oldest groups from the buffer, and return them. This is the default of --buffer-filter-path."""
    groups, buffer[:num_samples] = buffer[:num_samples], []
    return groups
