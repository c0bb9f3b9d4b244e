"""Writes and reads samples.json: the best and the worst samples of a run's first round and of its latest."""

import base64
import contextlib
import io
import itertools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image
from pydantic import TypeAdapter

from slime.core.image_tokens import PLACEHOLDER
from slime.core.sample import Sample
from slime.observability.plain_text import without_middle
from slime.observability.run_files import read_json, write_json

SAMPLES = "samples.json"
GAP = "..."  # the role of the turn that stands for those left out
_OF_EACH_KIND = 3
_PROMPT_CHARACTERS, _RESPONSE_CHARACTERS, _LABEL_CHARACTERS = 1000, 2000, 200
_THUMBNAILS, _THUMBNAIL_SIDE, _THUMBNAIL_CHARACTERS = 4, 128, 6000  # of one sample; pixels; of one data URI
_TURN_CHARACTERS, _MOST_TURNS, _MOST_CALLS = 600, 24, 8

Decode = Callable[[list[int]], str]


@dataclass(frozen=True)
class Turn:
    """A message of an agent's conversation, or without a role, a run of tokens of one loss mask."""

    role: str
    text: str
    is_trained: bool = False
    reasoning: str = ""
    calls: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Excerpt:
    prompt: str
    response: str
    label: str | None
    reward: float
    tokens: int  # of the response
    status: str
    source: str | None = None
    turns: list[Turn] = field(default_factory=list)  # of an agent, or of a response with masked tokens
    forks: int = 0  # the earlier samples of its episode
    images: list[str] = field(default_factory=list)  # thumbnails, as data URIs


@dataclass(frozen=True)
class Extremes:
    round: int
    best: list[Excerpt]
    worst: list[Excerpt]  # empty if all rewards are the same


@dataclass(frozen=True)
class KeptSamples:
    first: Extremes
    latest: Extremes


def pick_extremes(
    rollout_id: int, samples: Sequence[Sample], rewards: Sequence[float], decode: Decode | None = None
) -> Extremes:
    """Return a round's best and worst samples. Among equal rewards, different prompts come first."""
    rewards = [reward for sample, reward in zip(samples, rewards, strict=True) if not sample.is_earlier_fork]
    samples = [sample for sample in samples if not sample.is_earlier_fork]
    seen: Counter[tuple[int | None, float]] = Counter()
    repeats = []
    for sample, reward in zip(samples, rewards, strict=True):
        repeats.append(seen[sample.group_index, reward])
        seen[sample.group_index, reward] += 1

    def leading(sign: int, indices: list[int]) -> list[Excerpt]:
        ranked = sorted(indices, key=lambda index: (sign * rewards[index], repeats[index]))
        return [_excerpt(samples[index], rewards[index], decode) for index in ranked[:_OF_EACH_KIND]]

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


def _excerpt(sample: Sample, reward: float, decode: Decode | None) -> Excerpt:
    turns = [_turn(message) for message in sample.agent_messages or ()] or _masked_runs(sample, decode)
    if sample.remove_sample:
        turns = [replace(turn, is_trained=False) for turn in turns]
    if len(turns) > _MOST_TURNS:
        half = _MOST_TURNS // 2
        turns[half:-half] = [Turn(GAP, f"{len(turns) - 2 * half:,} more are left out")]
    source = (sample.metadata or {}).get("source_name")
    return Excerpt(
        prompt=without_middle(_prompt_text(sample.prompt).replace(PLACEHOLDER, "<image>"), _PROMPT_CHARACTERS),
        response=without_middle(str(sample.response), _RESPONSE_CHARACTERS),
        label=None if sample.label is None else without_middle(str(sample.label), _LABEL_CHARACTERS),
        reward=float(reward),
        tokens=int(sample.response_length),
        status=str(getattr(sample.status, "value", sample.status)),  # a plugin may have set a string
        images=_thumbnails(sample),
        source=None if source is None else without_middle(str(source), _LABEL_CHARACTERS),
        turns=turns,
        forks=sample.agent_episode["forks"] if sample.agent_episode else 0,
    )


def _turn(message: dict[str, Any]) -> Turn:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    calls = [f"{item['name']}({json.dumps(item['arguments'], ensure_ascii=False)})" for item in functions]
    calls[_MOST_CALLS:] = ["\n".join(calls[_MOST_CALLS:])] if len(calls) > _MOST_CALLS else []
    return Turn(
        role=message["role"],
        text=without_middle(str(message["content"]).replace(PLACEHOLDER, "[image]"), _TURN_CHARACTERS),
        is_trained=bool(message.get("step_loss_mask")),
        reasoning=without_middle(message.get("reasoning_content", ""), _TURN_CHARACTERS),
        calls=[without_middle(call, _TURN_CHARACTERS) for call in calls],
    )


def _masked_runs(sample: Sample, decode: Decode | None) -> list[Turn]:
    """Return a response as its trained and its masked runs of tokens, if it has any masked ones."""
    if decode is None or sample.loss_mask is None or all(sample.loss_mask):
        return []
    tokens, turns = iter(sample.tokens[-sample.response_length :]), []
    for is_trained, run in itertools.groupby(map(bool, sample.loss_mask)):
        text = decode([int(next(tokens)) for _ in run])
        turns.append(Turn("", without_middle(text, _TURN_CHARACTERS), is_trained))
    return turns


def _thumbnails(sample: Sample) -> list[str]:
    inputs = sample.multimodal_inputs if isinstance(sample.multimodal_inputs, dict) else {}
    images = [item for item in inputs.get("images") or () if isinstance(item, Image.Image)]
    return [_thumbnail(image, _THUMBNAIL_SIDE) for image in images[:_THUMBNAILS]]


def _thumbnail(image: Image.Image, side: int) -> str:
    small = image.convert("RGB")
    small.thumbnail((side, side))
    small.save(file := io.BytesIO(), "JPEG", quality=70)
    text = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    return text if len(text) <= _THUMBNAIL_CHARACTERS else _thumbnail(image, side * 3 // 4)


def _prompt_text(prompt: object) -> str:
    if isinstance(prompt, list) and all(isinstance(message, dict) for message in prompt):
        return "\n".join(f"{message.get('role')}: {message.get('content')}" for message in prompt)
    return str(prompt)
