"""One round of samples after another, from the engines or from dumps."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from slime.algorithms.rewards import normalize_rewards
from slime.config import Config
from slime.core.sample import Sample
from slime.rollout.checks import dump_path
from slime.rollout.dumps import save_dump
from slime.rollout.metrics import FlatRewardWatch, sample_metrics, staleness_metrics
from slime.rollout.sources import LiveSource, ReplaySource, SampleSource
from slime.rollout.validation import reward_value


@dataclass(frozen=True)
class RolloutResult:
    samples: list[Sample]
    raw_rewards: list[float]
    rewards: list[float]  # normalised by group
    metrics: dict[str, float]
    warnings: list[str]


class RolloutRunner:
    """`context_length` is the most tokens, of prompt and response together, that an engine accepts.

    A replay reads no prompts, so `prompt_count` and `longest_prompt` are 0. `load` may add `notices`.
    """

    def __init__(self, config: Config, model_dir: Path, context_length: int) -> None:
        self._config = config
        replay = config.rollout.load_debug_rollout_data
        self._source: SampleSource = (
            ReplaySource(config, replay) if replay else LiveSource(config, model_dir, context_length)
        )
        self.prompt_count, self.longest_prompt = self._source.prompt_count, self._source.longest_prompt
        self.notices = self._source.notices
        by_math = config.reward.rm_type and not config.reward.custom_rm_path
        self._watch = FlatRewardWatch(
            "--rm-type math reads only \\boxed{...}: ask for it in the prompt, and leave room for it in the response."
            if by_math
            else "Check the reward, and that the prompts are neither too hard nor too easy."
        )

    def connect(self, urls: list[str], router: str | None = None) -> None:
        """Requests go to the `router` of these engines, if they have one."""
        self._source.connect(urls, router)

    def generate(self, rollout_id: int, on_sample: Callable[[Sample], None]) -> RolloutResult:
        """Calls `on_sample`, on this thread, as each sample gets its reward."""
        config = self._config
        samples, grader_errors = self._source.collect(rollout_id, on_sample)
        raw = [reward_value(sample, config.reward.reward_key, "The reward") for sample in samples]
        rewards = normalize_rewards(
            raw, [item.group_index for item in samples], config.algorithm, [item.rollout_id for item in samples]
        )
        metrics = sample_metrics(samples, raw, rewards) | {"rollout/grader_errors": len(grader_errors)}
        metrics |= staleness_metrics(samples, trained_version=rollout_id + 1)
        warnings = self._watch.warnings(samples, raw)
        if grader_errors:
            warnings.append(
                f"The grader failed on {len(grader_errors)} of {len(samples)} samples, which get reward 0. "
                f"The first: {grader_errors[0]}"
            )
        if template := config.rollout.save_debug_rollout_data:
            warnings += save_dump(dump_path(template, rollout_id), rollout_id, samples)
        return RolloutResult(samples, raw, rewards, metrics, warnings)

    def interrupt(self) -> None:
        """From another thread. `generate` then raises, and if it is called again it keeps the whole groups."""
        self._source.interrupt()

    def save(self, rollout_id: int) -> list[str]:
        """Writes the data cursor as it was after that round, under --save. Returns warnings."""
        return self._source.save(rollout_id)

    def load(self, rollout_id: int) -> None:
        """Goes on after that round, with the data cursor under --load."""
        self._source.load(rollout_id)

    def close(self) -> None:
        self._source.close()
