"""Filters that drop groups whose rewards are all equal, since their advantages are zero."""

from argparse import Namespace
from dataclasses import replace
from statistics import stdev
from typing import Any

from slime.rollout.filter_hub.base_types import DynamicFilterOutput
from slime.rollout.groups import Group, flatten
from slime.rollout.metrics import group_scores
from slime.rollout.validation import reward_value

_LEAST_STD = 1e-6


def check_reward_nonzero_std(args: Namespace, samples: Group, **kwargs: Any) -> DynamicFilterOutput:
    flat = flatten(samples)
    rewards = [reward_value(sample, sample.source_args(args).reward_key, "The reward") for sample in flat]
    scores = [score for group in group_scores(flat, rewards) for score in group]
    if len(scores) > 1 and stdev(scores) > _LEAST_STD:
        return DynamicFilterOutput(keep=True)
    return DynamicFilterOutput(keep=False, reason=f"zero_std_{round(scores[0], 1) + 0.0}")


def check_reward_nonzero_std_with_fallback(args: Namespace, samples: Group, **kwargs: Any) -> DynamicFilterOutput:
    return replace(check_reward_nonzero_std(args, samples), keep_when_insufficient=True)
