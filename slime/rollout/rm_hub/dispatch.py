"""Finds the reward function of a sample, and calls it. `args` is read anew each time: plugins may change it."""

import asyncio
import random
import reprlib
from argparse import Namespace
from contextvars import ContextVar
from typing import Any

from slime.core.errors import RunError
from slime.core.sample import SOURCE_NAME, Sample
from slime.rollout.hooks import GENERATE_FLAG, REWARD_FLAG, Hook, describe
from slime.rollout.rm_hub.answers import extract_answer
from slime.rollout.rm_hub.deepscaler import answer_after_reasoning
from slime.rollout.rm_hub.f1 import f1_reward
from slime.rollout.rm_hub.gpqa import gpqa_reward
from slime.rollout.rm_hub.math_dapo_utils import final_answer, score_of
from slime.rollout.rm_hub.math_grader import GraderError, note_failure
from slime.rollout.rm_hub.math_utils import is_right
from slime.rollout.rm_hub.remote import remote_reward
from slime.rollout.rm_hub.rm_types import parse_rm_type

# The plugins that are under way. One that calls `async_rm` wants the built-in reward, not itself.
_callers: ContextVar[tuple[str, ...]] = ContextVar("reward_plugins", default=())


class _Plugin(Hook):
    def __init__(self, path: str, keywords: dict[str, Any]) -> None:
        super().__init__(REWARD_FLAG, path)
        self._path = path
        self._keywords |= keywords

    async def score(self, args: Namespace, subject: Sample | list[Sample]) -> Any:
        token = _callers.set((*_callers.get(), self._path))
        try:
            return await self(args, subject)
        finally:
            _callers.reset(token)


async def async_rm(args: Namespace, sample: Sample, **kwargs: Any) -> Any:
    """Return a sample's reward, a number or a dict, without changing the sample."""
    args = sample.source_args(args)
    if path := _plugin_path(args, sample.custom_rm_path):
        return await _Plugin(path, kwargs).score(args, sample)
    return await _built_in(args, sample)


async def batched_async_rm(args: Namespace, samples: list[Sample], **kwargs: Any) -> list[Any]:
    """Return the samples' rewards. --custom-rm-path gets the whole list; without it, each is scored alone."""
    is_mixed = len({(sample.metadata or {}).get(SOURCE_NAME) for sample in samples}) > 1
    if is_mixed and getattr(args, "prompt_options", None):
        raise RunError("batched_async_rm got samples of several sources, whose rewards may differ. Call it for each.")
    args = samples[0].source_args(args) if samples else args
    path = _plugin_path(args)
    if path is None:
        return await asyncio.gather(*(async_rm(args, sample, **kwargs) for sample in samples))
    plugin = _Plugin(path, kwargs)
    rewards = await plugin.score(args, samples)
    rewards = rewards.tolist() if hasattr(rewards, "tolist") else rewards
    if not isinstance(rewards, list | tuple) or len(rewards) != len(samples):
        raise RunError(
            f"{plugin.name} was given a list of {len(samples)} samples, as it is under --group-rm or when "
            f"{GENERATE_FLAG} returns one. It must return as many rewards, not {reprlib.repr(rewards)}."
        )
    return list(rewards)


def rm_type_of(args: Namespace, sample: Sample) -> Any:
    return (sample.metadata or {}).get("rm_type") or getattr(args, "rm_type", None)


def _plugin_path(args: Namespace, own: str | None = None) -> str | None:
    paths = own, getattr(args, "custom_rm_path", None)
    return next((path for path in paths if path and path not in _callers.get()), None)


async def _built_in(args: Namespace, sample: Sample) -> Any:
    rm_type, url = rm_type_of(args, sample), getattr(args, "rm_url", None)
    if not rm_type:
        raise RunError(
            f"The flags, the row and the generate function set no reward. Add --rm-type or {REWARD_FLAG}, "
            f"or set sample.reward, for {describe(sample)}"
        )
    name, boxed = parse_rm_type(rm_type, url, f"The rm_type {rm_type!r} of sample {sample.index}")
    text = (extract_answer(sample.response) or "") if boxed else sample.response
    match name:
        case "math":
            return float(await _graded(extract_answer(sample.response), sample))
        case "deepscaler":
            return float(await _graded(answer_after_reasoning(sample.response), sample))
        case "dapo":
            answer = text if boxed else final_answer(text, boxed=False)
            return score_of(answer, await _graded(answer, sample))
        case "random":
            return float(random.getrandbits(1))
        case "remote_rm":
            return await remote_reward(str(url), sample, text)
    try:  # these two take linear time, so they need no deadline
        if name == "f1":
            return await asyncio.to_thread(f1_reward, text, sample.label)
        return await asyncio.to_thread(gpqa_reward, text, sample.label, sample.metadata or {})
    except ValueError as error:
        note_failure(f"the label holds no answer: {error}, on {describe(sample)}")
        return 0.0


async def _graded(answer: str | None, sample: Sample) -> bool:
    try:
        return await is_right(answer, sample.label)
    except GraderError as error:
        note_failure(f"{error}, on {describe(sample)}")
        return False
