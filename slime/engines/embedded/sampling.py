"""Draws tokens, each row with its own settings."""

import hashlib
import random
from collections.abc import Sequence

import torch
from torch import Tensor

from slime.engines.embedded.messages import SamplingParams

_GREEDY_BELOW = 1e-6


def chance(seed: int | None, position: int, unseeded: random.Random) -> float:
    """Draw a uniform number in (0, 1]. With a seed, it depends only on that and on the token's position."""
    if seed is None:
        return 1 - unseeded.random()
    digest = hashlib.blake2b(f"{seed} {position}".encode(), digest_size=6).digest()
    return (int.from_bytes(digest, "little") + 1) / 2**48


def sample(logits: Tensor, params: Sequence[SamplingParams], chances: Sequence[float]) -> tuple[Tensor, Tensor]:
    """Return tokens and their log-probs, taken as in SGLang: after the temperature, before top-k and top-p."""
    temperatures = torch.tensor([row.temperature for row in params])
    greedy = temperatures < _GREEDY_BELOW
    log_probs = (logits / temperatures.masked_fill(greedy, 1)[:, None]).log_softmax(-1)
    weights = log_probs.exp()
    for index, row in enumerate(params):
        if row.temperature >= _GREEDY_BELOW and (row.top_k > 0 or row.top_p < 1):
            _keep_likeliest(weights[index], row.top_k, row.top_p)
    # One draw per row: torch.multinomial would make one for each token of the vocabulary.
    totals = weights.cumsum_(-1)
    points = torch.tensor(chances)[:, None] * totals[:, -1:]
    tokens = torch.searchsorted(totals, points)[:, 0].clamp_(max=logits.shape[1] - 1)  # NaN sorts past the end
    tokens[greedy] = logits[greedy].argmax(-1)
    return tokens, log_probs.gather(1, tokens[:, None])[:, 0]


def _keep_likeliest(probabilities: Tensor, top_k: int, top_p: float) -> None:
    ranked, tokens = probabilities.topk(top_k if 0 < top_k < len(probabilities) else len(probabilities))
    if top_p < 1:
        ranked[ranked.cumsum(0) - ranked > top_p] = 0
    probabilities.zero_()[tokens] = ranked
