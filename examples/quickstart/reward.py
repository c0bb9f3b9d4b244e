"""The quickstart's reward: --custom-rm-path examples.quickstart.reward.last_number_is_label"""

import re
from argparse import Namespace
from typing import Any

from slime.utils.types import Sample

NUMBER = re.compile(r"\d+(?:\.\d+)?")


async def last_number_is_label(args: Namespace, sample: Sample, **kwargs: Any) -> float:
    numbers = NUMBER.findall(sample.response)
    return float(bool(numbers) and float(numbers[-1]) == float(sample.label))
