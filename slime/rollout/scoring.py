"""Decides which samples get a reward, sets it, and checks it."""

import asyncio
from argparse import Namespace

from slime.config.sections import RewardConfig
from slime.core.sample import Sample
from slime.rollout.hooks import GENERATE_FLAG, REWARD_FLAG
from slime.rollout.rm_hub import async_rm, batched_async_rm, close_graders, take_grader_failures, warm_graders
from slime.rollout.rm_hub.dispatch import rm_type_of
from slime.rollout.validation import reward_value


async def score_trajectory(args: Namespace, result: Sample | list[Sample]) -> None:
    """Takes what one generation returned. Under --group-rm, or if any of it was aborted, it does nothing."""
    samples = result if isinstance(result, list) else [result]
    if args.group_rm or _any_aborted(samples):
        return
    for sample in samples:
        if sample.reward is not None:
            reward_value(sample, args.reward_key, GENERATE_FLAG)
    if unscored := [sample for sample in samples if sample.reward is None]:
        await _fill(args, unscored, as_list=isinstance(result, list))


async def score_group(args: Namespace, samples: list[Sample]) -> None:
    """Under --group-rm, scores a whole group, flat, in one call. With an aborted sample it is not whole yet."""
    if args.group_rm and not _any_aborted(samples):
        await _fill(args, samples, as_list=True)


def _any_aborted(samples: list[Sample]) -> bool:
    return any(sample.status is Sample.Status.ABORTED for sample in samples)


async def _fill(args: Namespace, samples: list[Sample], as_list: bool) -> None:
    rewards = await batched_async_rm(args, samples) if as_list else [await async_rm(args, samples[0])]
    for sample, reward in zip(samples, rewards, strict=True):
        sample.reward = reward
        path = (as_list and args.custom_rm_path) or sample.custom_rm_path or args.custom_rm_path
        origin = f"{REWARD_FLAG} {path}" if path else f"--rm-type {rm_type_of(args, sample)}"
        reward_value(sample, args.reward_key, origin)


class Scorer:
    """For a caller that has one trajectory at a time. Under --group-rm, each waits for the rest of its group."""

    def __init__(self, reward: RewardConfig, args: Namespace) -> None:
        self._by_group, self._args = reward.group_rm, args
        self._waiting: dict[int | None, tuple[list[list[Sample]], asyncio.Event]] = {}

    async def start(self) -> None:
        await warm_graders(self._args)

    async def score(self, samples: list[Sample], as_list: bool) -> None:
        """`as_list` says that the trajectory came as a list, and so goes to a plugin as one."""
        if not self._by_group:
            return await score_trajectory(self._args, samples if as_list else samples[0])
        group, scored = self._waiting.setdefault(samples[0].group_index, ([], asyncio.Event()))
        group.append(samples)
        if len(group) == self._args.n_samples_per_prompt:
            del self._waiting[samples[0].group_index]
            flat = [sample for trajectory in group for sample in trajectory]
            await score_group(self._args, sorted(flat, key=lambda sample: sample.index or 0))
            scored.set()
        try:
            await scored.wait()
        except asyncio.CancelledError:  # the group will be generated again, from its start
            self._waiting.pop(samples[0].group_index, None)
            raise

    def take_failures(self) -> list[str]:
        return take_grader_failures()

    async def close(self) -> None:
        close_graders()
