"""Gives each sample its reward."""

import reprlib
from argparse import Namespace

from slime.config.sections import RewardConfig
from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.hooks import GENERATE_FLAG, REWARD_FLAG, Hook, describe
from slime.rollout.rm_hub.math_grader import GraderError, MathGrader
from slime.rollout.validation import reward_value


class Scorer:
    def __init__(self, reward: RewardConfig, args: Namespace) -> None:
        self._reward_key, self._args = reward.reward_key, args
        self._hook = Hook(REWARD_FLAG, reward.custom_rm_path) if reward.custom_rm_path else None
        self._grader = MathGrader() if reward.rm_type and not self._hook else None
        self._failures: list[str] = []

    async def start(self) -> None:
        if self._grader:
            await self._grader.start()

    async def score(self, samples: list[Sample], as_list: bool) -> None:
        """`samples` is one trajectory. `as_list` says that it came as a list, and so goes to a plugin as one."""
        origin = GENERATE_FLAG
        if unscored := [sample for sample in samples if sample.reward is None]:
            origin = await self._fill(unscored, as_list)
        for sample in samples:
            reward_value(sample, self._reward_key, origin)

    def take_failures(self) -> list[str]:
        """Why the grader gave no verdict, for each such sample since the last call."""
        failures, self._failures = self._failures, []
        return failures

    async def close(self) -> None:
        if self._grader:
            await self._grader.close()

    async def _fill(self, samples: list[Sample], as_list: bool) -> str:
        """Returns the name of what gave the rewards."""
        own_path = None if as_list else samples[0].custom_rm_path
        if hook := Hook(REWARD_FLAG, own_path) if own_path else self._hook:
            rewards = await hook(self._args, samples) if as_list else [await hook(self._args, samples[0])]
            if not isinstance(rewards, list | tuple) or len(rewards) != len(samples):
                raise RunError(
                    f"{hook.name} was given a list of {len(samples)} samples, as {GENERATE_FLAG} returned one. "
                    f"It must return as many rewards, not {reprlib.repr(rewards)}."
                )
            for sample, reward in zip(samples, rewards, strict=True):
                sample.reward = reward
            return hook.name
        if self._grader is None:
            raise RunError(f"{GENERATE_FLAG} set no reward. Set sample.reward, or add --rm-type or {REWARD_FLAG}.")
        for sample in samples:
            try:
                sample.reward = float(await self._grader.grade(sample.response, sample.label))
            except GraderError as error:
                sample.reward = 0.0
                self._failures.append(f"{error}, on {describe(sample)}")
        return "--rm-type math"
