"""Writes and reads samples.json: the best and the worst samples of a run's first round and of its latest."""

import contextlib
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import TypeAdapter

from slime.core.sample import Sample
from slime.observability.plain_text import without_middle
from slime.observability.run_files import read_json, write_json

SAMPLES = "samples.json"
_OF_EACH_KIND = 3
_PROMPT_CHARACTERS, _RESPONSE_CHARACTERS, _LABEL_CHARACTERS = 1000, 2000, 200


@dataclass(frozen=True)
class Excerpt:
    prompt: str
    response: str
    label: str | None
    reward: float
    tokens: int  # of the response
    status: str


@dataclass(frozen=True)
class Extremes:
    round: int
    best: list[Excerpt]
    worst: list[Excerpt]  # empty if all rewards are the same


@dataclass(frozen=True)
class KeptSamples:
    first: Extremes
    latest: Extremes


def pick_extremes(rollout_id: int, samples: Sequence[Sample], rewards: Sequence[float]) -> Extremes:
    """Return a round's best and worst samples. Among equal rewards, different prompts come first."""
    seen: Counter[tuple[int | None, float]] = Counter()
    repeats = []
    for sample, reward in zip(samples, rewards, strict=True):
        repeats.append(seen[sample.group_index, reward])
        seen[sample.group_index, reward] += 1

    def leading(sign: int, indices: list[int]) -> list[Excerpt]:
        ranked = sorted(indices, key=lambda index: (sign * rewards[index], repeats[index]))
        return [_excerpt(samples[index], rewards[index]) for index in ranked[:_OF_EACH_KIND]]

    middle = min(rewards) / 2 + max(rewards) / 2
    upper = [index for index, reward in enumerate(rewards) if reward >= middle]
    lower = [index for index, reward in enumerate(rewards) if reward < middle]
    return Extremes(rollout_id, leading(-1, upper), leading(1, lower))


def read_samples(path: Path) -> KeptSamples:
    return _KEPT.validate_python(read_json(path))


class SampleFile:
    def __init__(self, folder: Path) -> None:
        self._path = folder / SAMPLES
        self._first: Extremes | None = None
        with contextlib.suppress(OSError, ValueError):  # then this run's first round will do
            self._first = read_samples(self._path).first

    def add(self, extremes: Extremes) -> None:
        if self._first is None or extremes.round <= self._first.round:
            self._first = extremes
        write_json(self._path, asdict(KeptSamples(self._first, extremes)))


_KEPT = TypeAdapter(KeptSamples)


def _excerpt(sample: Sample, reward: float) -> Excerpt:
    return Excerpt(
        prompt=without_middle(_prompt_text(sample.prompt), _PROMPT_CHARACTERS),
        response=without_middle(str(sample.response), _RESPONSE_CHARACTERS),
        label=None if sample.label is None else without_middle(str(sample.label), _LABEL_CHARACTERS),
        reward=float(reward),
        tokens=int(sample.response_length),
        status=str(getattr(sample.status, "value", sample.status)),  # a plugin may have set a string
    )


def _prompt_text(prompt: object) -> str:
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)
    return str(prompt)
