"""Reads metrics.jsonl into one series for each metric. Of a round that was repeated, the last attempt counts."""

import re
from collections.abc import Collection
from typing import Any

from slime.memory.snapshot import START
from slime.report.series import SeriesTable

ROUND_SECONDS = "perf/step_time"  # only the last record of a round has it
REWARD = "rollout/raw_reward"  # only the first
_SCORE = re.compile(
    r"eval/(?!step$|grader_errors$|sample_errors$|dropped_samples$|.*-truncated_ratio$|.*-pass@\d+$)([^/]+)"
)
_SOURCE_REWARD = re.compile(r"rollout/source/([^/]+)/raw_reward")
LAST_POSSIBLE_ROUND = 2**53


class MetricHistory:
    def __init__(self, wanted: Collection[str]) -> None:
        self.series, self.scores = SeriesTable(), SeriesTable()  # by metric; by evaluation set
        self.source_rewards = SeriesTable()  # by the name of a source of prompts
        self.round: int | None = None  # the latest that has begun
        self.went_back: tuple[int, int] | None = None  # from which round to which, the last time
        self._wanted, self._is_open = {*wanted, ROUND_SECONDS, REWARD}, False

    @property
    def rounds_done(self) -> int:
        return 0 if self.round is None else self.round + (not self._is_open)

    def take(self, record: Any) -> None:
        if not isinstance(record, dict):
            raise ValueError("not an object")
        numbers = {key: value for key, value in record.items() if isinstance(value, int | float)}
        if "eval/step" in record:
            self._take_evaluation(_round_id(record["eval/step"]), numbers)
            return
        if "rollout/step" in record:
            round_id = _round_id(record["rollout/step"])
            if REWARD in record or round_id != self.round:
                self._begin(round_id)
        if self.round is None:
            raise ValueError("belongs to no round")
        for key in self._wanted.intersection(numbers):
            self.series[key].add(self.round, numbers[key])
        if REWARD in record:
            for key, value in numbers.items():
                if match := _SOURCE_REWARD.fullmatch(key):
                    self.source_rewards[match[1]].add(self.round, value)
        self._is_open &= ROUND_SECONDS not in record

    def _begin(self, round_id: int) -> None:
        if self.round is not None and round_id <= self.round:
            if round_id < self.rounds_done:
                self.went_back = self.round, round_id
            self.series.forget_from(round_id)
            self.scores.forget_from(round_id)
            self.source_rewards.forget_from(round_id)
        self.round, self._is_open = round_id, True

    def _take_evaluation(self, step: int, numbers: dict[str, float]) -> None:
        """Record an evaluation's scores. The one before training and the one after round 0 both have step 0."""
        after = START if step == 0 and not (self._is_open and self.round == 0) else step
        for key, value in numbers.items():
            if match := _SCORE.fullmatch(key):
                self.scores[match[1]].forget_from(after)
                self.scores[match[1]].add(after, value)


def _round_id(value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < LAST_POSSIBLE_ROUND:
        raise ValueError("not a round")
    return value
