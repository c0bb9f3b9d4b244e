"""--on-sample-error: what becomes of a sample whose reward or generate function fails or passes its deadline.

A dropped sample stays in its group, with a `drop_reason` and no reward. Baselines, metrics and the round's hooks see
only the others. For the trainers, a masked copy of another sample takes its place, so that the optimizer steps keep
their prompts.
"""

import asyncio
from argparse import Namespace
from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.deadlines import deadline
from slime.rollout.groups import Group, clear_response, flatten, snapshot
from slime.rollout.hooks import describe

T = TypeVar("T")
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 1, 30
_DEFAULT_RETRIES = {"retry": 3, "drop": 0}
# True in the producer's tasks, which outlive any call of a rollout function.
in_background: ContextVar[bool] = ContextVar("in_background", default=False)


@dataclass
class _Tally:
    failures: int = 0
    dropped: int = 0
    first: str = ""


class SampleErrors:
    """Calls reward and generate functions under the run's policy, and counts their failures."""

    def __init__(self, args: Namespace, on_failure: Callable[[], None]) -> None:
        self._mode, self._most_dropped, self._on_failure = args.on_sample_error, args.max_dropped_ratio, on_failure
        self._retries, self._seconds = args.max_sample_retries, args.sample_timeout
        if self._mode == "stop":
            self._retries = 0
        else:
            self._retries = _DEFAULT_RETRIES[self._mode] if self._retries is None else self._retries
            self._seconds = self._seconds or 30 * args.distributed_timeout_minutes  # before the round's own deadline
        self._tallies = {False: _Tally(), True: _Tally()}  # by `in_background`

    async def attempt(
        self,
        call: Callable[[], Awaitable[T]],
        role: str,
        samples: list[Sample],
        check_engines: Callable[[], Awaitable[None]] | None = None,
    ) -> T | None:
        """Return the result of `call`, or None if `samples` were dropped.

        `check_engines` raises if an engine is to blame. That is not the sample's failure, and the round has to end.
        """
        retries = 0
        while True:
            try:
                async with deadline(self._seconds, lambda: f"the {role} function, on {describe(samples[0])}"):
                    return await call()
            except RunError as error:
                if self._mode == "stop":
                    raise
                cause = str(error).rstrip()
            if check_engines:
                await check_engines()
            tally = self._tallies[in_background.get()]
            tally.failures, tally.first = tally.failures + 1, tally.first or cause
            self._on_failure()
            if retries == self._retries:
                break
            await asyncio.sleep(min(_FIRST_BACKOFF_SECONDS * 2**retries, _LONGEST_BACKOFF_SECONDS))
            retries += 1
        if self._mode == "retry":
            raise RunError(
                f"{cause}\nThat was its failure number {retries + 1}. Raise --max-sample-retries, or leave such "
                "samples out with --on-sample-error drop."
            )
        tally.dropped += len(_first_of_each_trajectory(samples))
        for sample in samples:
            sample.status, sample.reward, sample.remove_sample = Sample.Status.FAILED, None, True
            vars(sample)["drop_reason"] = cause
        return None

    def check_share(self, samples: list[Sample], of: str) -> None:
        """Raise if too many of the samples were dropped. A trajectory counts once."""
        reasons = [vars(sample)["drop_reason"] for sample in _first_of_each_trajectory(samples) if is_dropped(sample)]
        total = len(_first_of_each_trajectory(samples))
        if len(reasons) > self._most_dropped * total:
            raise RunError(
                f"{len(reasons)} of the {total} samples of {of} have failed, which is more than "
                f"--max-dropped-ratio {self._most_dropped:g}. The first: {reasons[0]}"
            )

    def take_report(self, evaluation: bool) -> tuple[dict[str, float], list[str]]:
        """Return metrics and warnings about the failures since the last call. The producer's are no evaluation's."""
        count, dropped, first, prefix = 0, 0, "", "eval/" if evaluation else "rollout/"
        for of_producer in [False] if evaluation else [False, True]:
            tally, self._tallies[of_producer] = self._tallies[of_producer], _Tally()
            count, dropped, first = count + tally.failures, dropped + tally.dropped, first or tally.first
        if self._mode == "stop":
            return {}, []
        metrics: dict[str, float] = {f"{prefix}sample_errors": count}
        outcome = "were retried"
        if self._mode == "drop":
            metrics[f"{prefix}dropped_samples"], outcome = dropped, f"{dropped} sample(s) were dropped"
        warning = f"{count} call(s) of a reward or generate function failed, and {outcome}. The first: {first}"
        return metrics, [warning] if count else []


def is_dropped(sample: Sample) -> bool:
    return "drop_reason" in vars(sample)


def revive(group: Group) -> None:
    """Have a group's dropped samples start anew. A trajectory of several stays dropped, since its start is gone."""
    for sample in group:
        # An agent's sample has the images of its episode in place of the row's.
        if not isinstance(sample, Sample) or (sample.agent_episode and sample.multimodal_inputs):
            continue
        if vars(sample).pop("drop_reason", None) is not None:
            if sample.response_length:
                clear_response(sample)
            sample.status, sample.remove_sample = Sample.Status.PENDING, False


def survivors(members: list[Any]) -> list[Any]:
    """Return the samples, or a group's members, that were not dropped: the list itself, if that is all of them."""
    kept = [member for member in members if not any(map(is_dropped, flatten(member)))]
    return members if len(kept) == len(members) else kept


def surviving_groups(groups: list[Group]) -> list[Group]:
    if not any(map(is_dropped, flatten(groups))):
        return groups
    return [kept for group in groups if (kept := survivors(group))]


def with_stand_ins(
    samples: list[Sample], raw_rewards: list[float], rewards: list[float]
) -> tuple[list[Sample], list[float], list[float]]:
    """Replace each dropped sample with a masked copy of the shortest survivor, which has every column that it needs.

    The rewards that are given are those of the survivors. A stand-in has an advantage of 0.
    """
    scored = list(zip(survivors(samples), raw_rewards, rewards, strict=True))
    shortest, shortest_raw, _ = min(scored, key=lambda entry: len(entry[0].tokens))
    remaining, entries = iter(scored), []
    for sample in samples:
        if not is_dropped(sample):
            entries.append(next(remaining))
            continue
        stand_in = snapshot(shortest)
        for name in "index", "group_index", "rollout_id", "status", "remove_sample", "drop_reason":
            setattr(stand_in, name, getattr(sample, name))
        entries.append((stand_in, shortest_raw, 0.0))
    return [entry[0] for entry in entries], [entry[1] for entry in entries], [entry[2] for entry in entries]


def _first_of_each_trajectory(samples: list[Sample]) -> list[Sample]:
    firsts: dict[object, Sample] = {}
    for sample in samples:
        firsts.setdefault(id(sample) if sample.rollout_id is None else (sample.group_index, sample.rollout_id), sample)
    return list(firsts.values())
