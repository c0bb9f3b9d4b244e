"""The two places that scored samples come from."""

from collections.abc import Callable
from pathlib import Path

from slime.config import Config
from slime.core.sample import Sample
from slime.data.cursor import Position, PromptCursor
from slime.data.prompts import PromptSet
from slime.rollout.checks import check_row, dump_path
from slime.rollout.dumps import load_dump
from slime.rollout.generation import Generator
from slime.rollout.hooks import GENERATE_FLAG, REWARD_FLAG
from slime.rollout.validation import reward_value

# A round's samples in the order of their indices, and why the grader failed on some.
Collected = tuple[list[Sample], list[str]]


class LiveSource:
    def __init__(self, config: Config, model_dir: Path, context_length: int) -> None:
        self._config = config
        self._prompts = PromptSet(config.data, model_dir, context_length)
        for row in self._prompts.rows:
            check_row(row, config)
        self.prompt_count, self.longest_prompt = len(self._prompts.rows), self._prompts.longest
        self.notices = [*self._prompts.notices, *self._first_notices()]
        self._cursor = PromptCursor(self._prompts.rows, config.data)
        self._before: dict[int, Position] = {}  # of the latest round
        self._generator = Generator(config, self._prompts.context_length)

    def connect(self, urls: list[str]) -> None:
        self._generator.connect(urls)
        if len(urls) > 1 and self._config.rollout.custom_generate_function_path:
            self.notices.append(f"{GENERATE_FLAG} is told of the first engine only; {len(urls) - 1} more stay idle.")

    def collect(self, rollout_id: int, on_sample: Callable[[Sample], None]) -> Collected:
        rollout = self._config.rollout
        self._before = {rollout_id: self._cursor.position}
        taken = [self._cursor.take(rollout.n_samples_per_prompt) for _ in range(rollout.rollout_batch_size)]
        prompt_ids = self._prompts.token_ids([row for row, _ in taken])
        groups = [(ids, samples) for ids, (_, samples) in zip(prompt_ids, taken, strict=True)]
        return self._generator.run(groups, on_sample), self._generator.scorer.take_failures()

    def save(self, rollout_id: int) -> None:
        # The next round may have been generated already, and a resumed run must not skip its prompts.
        if folder := self._config.checkpoint.save:
            self._cursor.save(folder, rollout_id, self._before.get(rollout_id + 1, self._cursor.position))

    def load(self, rollout_id: int) -> None:
        if folder := self._config.checkpoint.load:
            self.notices += self._cursor.load(folder, rollout_id)

    def close(self) -> None:
        self._generator.close()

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

    def connect(self, urls: list[str]) -> None:
        pass

    def collect(self, rollout_id: int, on_sample: Callable[[Sample], None]) -> Collected:
        path = dump_path(self._template, rollout_id)
        samples = sorted(load_dump(path), key=lambda sample: sample.index or 0)
        for sample in samples:
            reward_value(sample, self._reward_key, f"The reward in {path}")
            on_sample(sample)
        return samples, []

    def save(self, rollout_id: int) -> None:
        pass

    def load(self, rollout_id: int) -> None:
        pass

    def close(self) -> None:
        pass


SampleSource = LiveSource | ReplaySource
