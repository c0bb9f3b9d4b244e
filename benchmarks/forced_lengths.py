"""A generate function that gives each response the length in its metadata. Older checkouts can run it too."""

import math
import random
from argparse import Namespace
from typing import Any

from slime.core.sample import Sample
from slime.rollout import sglang_rollout


async def generate(args: Namespace, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    state, place = sglang_rollout.GenerateState(args), (sample.index or 0) % args.n_samples_per_prompt
    sample.tokens, sample.status = state.prompt_ids(sample), Sample.Status.TRUNCATED
    if done := sample.metadata["done"][place]:
        size = state.tokenizer.vocab_size
        sample.append_response_tokens(tokens=random.choices(range(size), k=done), log_probs=[-math.log(size)] * done)
    forced = {"max_new_tokens": sample.metadata["lengths"][place], "ignore_eos": True}
    return await sglang_rollout.generate(args, sample, sampling_params | forced)
