"""The two places that scored samples come from."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from slime.config import Config
from slime.core.sample import Sample
from slime.data.cursor import Position, PromptCursor
from slime.data.prompts import PromptSet
from slime.rollout.checks import check_row, dump_path
from slime.rollout.dumps import from_entries, load_dump, to_entries
from slime.rollout.generation import Generator, Group
from slime.rollout.hooks import REWARD_FLAG
from slime.rollout.validation import reward_value

# A round's samples in the order of their indices, and why the grader failed on some.
Collected = tuple[list[Sample], list[str]]


@dataclass
class _Round:
    start: Position
    whole: dict[int, list[Sample]] = field(default_factory=dict)  # the groups that are finished, by number


class LiveSource:
    """A round that failed may be collected again, and generates only the groups that are not whole by then."""

    def __init__(self, config: Config, model_dir: Path, context_length: int) -> None:
        self._config = config
        self._prompts = PromptSet(config.data, model_dir, context_length)
        for row in self._prompts.rows:
            check_row(row, config)
        self.prompt_count, self.longest_prompt = len(self._prompts.rows), self._prompts.longest
        self.notices = [*self._prompts.notices, *self._first_notices()]
        self._cursor = PromptCursor(self._prompts.rows, config.data)
        self._rounds: dict[int, _Round] = {}
        self._lock = threading.Lock()  # a save may come while a round is collected
        self._generator = Generator(config, self._prompts.context_length)

    def connect(self, urls: list[str], router: str | None) -> None:
        self._generator.connect(urls, router)

    def collect(self, rollout_id: int, on_sample: Callable[[Sample], None]) -> Collected:
        with self._lock:
            current, missing = self._begin(rollout_id)
        for group in current.whole.values():
            for sample in group:
                on_sample(sample)
        self._generator.run(missing, on_sample, current.whole.__setitem__)
        samples = [sample for _, group in sorted(current.whole.items()) for sample in group]
        if not self._config.is_async:  # no save will want them
            current.whole = {}
        return sorted(samples, key=lambda sample: sample.index or 0), self._generator.scorer.take_failures()

    def interrupt(self) -> None:
        self._generator.interrupt()

    def save(self, rollout_id: int) -> list[str]:
        """The next round may have begun. A resumed run takes its prompts again, and the groups that are whole."""
        if not (folder := self._config.checkpoint.save):
            return []
        with self._lock:
            following = self._rounds.get(rollout_id + 1) or _Round(self._cursor.position)
        packed = {number: to_entries(group, "The checkpoint") for number, group in following.whole.copy().items()}
        size = self._config.rollout.n_samples_per_prompt
        buffer = [{"group_index": number, "size": size, "samples": entries} for number, (entries, _) in packed.items()]
        self._cursor.save(folder, rollout_id, following.start, buffer)
        return sorted({warning for _, warnings in packed.values() for warning in warnings})

    def load(self, rollout_id: int) -> None:
        if not (folder := self._config.checkpoint.load):
            return
        self.notices += self._cursor.load(folder, rollout_id)
        buffer, self._cursor.buffer, size = self._cursor.buffer, [], self._config.rollout.n_samples_per_prompt
        kept = [group for group in buffer if self._config.is_async and group["size"] == size]
        if len(kept) < len(buffer):
            self.notices.append("The checkpoint's prefetched samples do not suit this run, and are generated again.")
        whole = {group["group_index"]: from_entries(group["samples"], f"the cursor in {folder}") for group in kept}
        self._rounds = {rollout_id + 1: _Round(self._cursor.position, whole)}

    def close(self) -> None:
        self._generator.close()

    def _begin(self, rollout_id: int) -> tuple[_Round, dict[int, Group]]:
        """Also returns the groups that are still to be generated."""
        rollout, cursor = self._config.rollout, self._cursor
        if rollout_id in self._rounds:
            cursor.move_to(self._rounds[rollout_id].start)
        # The guard may have the round before the one in training saved.
        self._rounds = {number: item for number, item in self._rounds.items() if number >= rollout_id - 1}
        current = self._rounds.setdefault(rollout_id, _Round(cursor.position))
        numbers = range(current.start.sample_group_index, current.start.sample_group_index + rollout.rollout_batch_size)
        taken = {number: cursor.take(rollout.n_samples_per_prompt) for number in numbers}
        current.whole = {number: group for number, group in current.whole.items() if taken.pop(number, None)}
        prompt_ids = self._prompts.token_ids([row for row, _ in taken.values()]) if taken else []
        pairs = zip(taken.items(), prompt_ids, strict=True)
        return current, {number: (ids, blanks) for (number, (_, blanks)), ids in pairs}

    def _first_notices(self) -> list[str]:
        rollout, reward, notices = self._config.rollout, self._config.reward, []
        if self.prompt_count < rollout.rollout_batch_size:
            notices.append(
                f"A round takes {rollout.rollout_batch_size} prompts of {self.prompt_count}, so some repeat."
            )
        room = self._prompts.context_length - self.longest_prompt
        if room < (rollout.rollout_max_response_len or 0):
            notices.append(
                f"A context of {self._prompts.context_length} tokens leaves {room} for a response to the longest "
                f"prompt, fewer than --rollout-max-response-len {rollout.rollout_max_response_len}."
            )
        if reward.rm_type and reward.custom_rm_path:
            notices.append(f"{REWARD_FLAG} gives the rewards, not --rm-type {reward.rm_type}.")
        return notices


class ReplaySource:
    """Has no engines, no cursor and nothing to close."""

    prompt_count = longest_prompt = 0

    def __init__(self, config: Config, template: str) -> None:
        self._template, self._reward_key = template, config.reward.reward_key
        self.notices = [f"Samples and rewards come from {template}. Flags for prompts, sampling and rewards are idle."]

    def connect(self, urls: list[str], router: str | None) -> None:
        pass

    def interrupt(self) -> None:
        pass

    def collect(self, rollout_id: int, on_sample: Callable[[Sample], None]) -> Collected:
        path = dump_path(self._template, rollout_id)
        samples = sorted(load_dump(path), key=lambda sample: sample.index or 0)
        for sample in samples:
            reward_value(sample, self._reward_key, f"The reward in {path}")
            on_sample(sample)
        return samples, []

    def save(self, rollout_id: int) -> list[str]:
        return []

    def load(self, rollout_id: int) -> None:
        pass

    def close(self) -> None:
        pass


SampleSource = LiveSource | ReplaySource
