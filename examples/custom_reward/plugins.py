"""A reward with several parts, and a filter that reads it."""

from argparse import Namespace
from typing import Any

from examples.quickstart.reward import last_number_is_label
from slime.rollout.filter_hub.base_types import DynamicFilterOutput
from slime.utils.types import Sample


async def right_and_short(args: Namespace, sample: Sample, **kwargs: Any) -> dict[str, float]:
    """--reward-key picks the part that is trained on. The others stay in the dumps."""
    right = await last_number_is_label(args, sample)
    short = 1 / (1 + len(sample.response) / 20)
    return {"score": right + short, "right": right, "short": short}


def scores_differ(args: Namespace, samples: list[Sample], **kwargs: Any) -> DynamicFilterOutput:
    """Once all answers are alike, a round takes such groups too, and does not sample for ever."""
    scores = {sample.get_reward_value(args) for sample in samples}
    return DynamicFilterOutput(keep=len(scores) > 1, reason="all_alike", keep_when_insufficient=True)
