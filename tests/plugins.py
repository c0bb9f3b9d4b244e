"""Rewards that random text can earn."""

import functools
import json
from pathlib import Path
from statistics import fmean

from safetensors import safe_open


async def even_tokens(args, sample, **kwargs):
    response = sample.tokens[-sample.response_length :]
    return sum(token % 2 == 0 for token in response) / len(response)


async def first_coordinate(args, sample, **kwargs):
    """The mean of the first coordinate of the tokens' initial embeddings, in standard deviations.

    Twenty rounds sample too few of 150,000 tokens to learn which are even, but they can find one direction.
    """
    scores = _first_coordinates(args.hf_checkpoint)
    return fmean(scores[token] for token in sample.tokens[-sample.response_length :])


@functools.cache
def _first_coordinates(folder):
    name = "model.embed_tokens.weight"
    file = json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"][name]
    with safe_open(Path(folder, file), "pt") as weights:
        column = weights.get_slice(name)[:, :1].float().flatten()
    return (column / column.std()).tolist()
