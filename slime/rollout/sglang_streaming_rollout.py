"""A generate function that streams, for --custom-generate-function-path."""

from argparse import Namespace
from typing import Any

from slime.core.sample import Sample
from slime.rollout.generation import send_request


async def generate_streaming(args: Namespace, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    """Do as `generate` does, but update the sample with each chunk, so that it keeps its tokens if it is cancelled."""
    return await send_request(args, sample, sampling_params, streams=True)
