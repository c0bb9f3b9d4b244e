"""The reward of the colour task. A random model cannot spell, so the first letter is enough."""

from argparse import Namespace
from typing import Any

from slime.utils.types import Sample


async def starts_like_the_colour(args: Namespace, sample: Sample, **kwargs: Any) -> float:
    return float(sample.response.strip().lower().startswith(sample.label[0]))
