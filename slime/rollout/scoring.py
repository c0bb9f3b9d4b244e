"""Decides which samples get a reward, sets it, and checks it."""

from argparse import Namespace

from slime.core.sample import Sample
from slime.rollout.groups import first_aborted, flatten
from slime.rollout.hooks import GENERATE_FLAG, REWARD_FLAG
from slime.rollout.rm_hub import async_rm, batched_async_rm
from slime.rollout.rm_hub.dispatch import rm_type_of
from slime.rollout.validation import check_reward_of


async def score_trajectory(args: Namespace, result: Sample | list[Sample]) -> None:
    """Takes what one generation returned. Under --group-rm, or if any of it was aborted, it does nothing."""
    samples = flatten(result)
    if args.group_rm or first_aborted(samples):
        return
    for sample in samples:
        if sample.reward is not None:
            check_reward_of(sample, args, GENERATE_FLAG)
    if unscored := [sample for sample in samples if sample.reward is None]:
        await _fill(args, unscored, as_list=isinstance(result, list))


async def score_group(args: Namespace, samples: list[Sample]) -> None:
    """For --group-rm: scores a whole group, flat, in one call."""
    await _fill(args, samples, as_list=True)


async def _fill(args: Namespace, samples: list[Sample], as_list: bool) -> None:
    rewards = await batched_async_rm(args, samples) if as_list else [await async_rm(args, samples[0])]
    for sample, reward in zip(samples, rewards, strict=True):
        sample.reward = reward
        path = (as_list and args.custom_rm_path) or sample.custom_rm_path or args.custom_rm_path
        origin = f"{REWARD_FLAG} {path}" if path else f"--rm-type {rm_type_of(args, sample)}"
        check_reward_of(sample, args, origin)
