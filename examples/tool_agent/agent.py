"""An agent whose turns go to a calculator. The last turn is its answer."""

import re
from argparse import Namespace
from typing import Any

from examples.quickstart.reward import NUMBER
from slime.rollout import sglang_rollout
from slime.utils.types import Sample

SUM = re.compile(r"(\d{1,9})\s*\+\s*(\d{1,9})")


def calculator(text: str) -> str:
    sums = SUM.findall(text)
    return str(sum(map(int, sums[-1]))) if sums else "Write a sum."


async def generate(args: Namespace, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    tokenizer = sglang_rollout.GenerateState(args).tokenizer
    for turn in range(1, args.max_turns + 1):
        before = len(sample.response)
        limit = min(sampling_params["max_new_tokens"], sample.response_length + args.tokens_per_turn)
        sample = await sglang_rollout.generate(args, sample, sampling_params | {"max_new_tokens": limit})
        sample.metadata |= {"round_number": turn, "answer": sample.response[before:]}
        output = f"\n<|im_start|>tool\n{calculator(sample.response[before:])}<|im_end|>\n<|im_start|>assistant\n"
        tokens = tokenizer.encode(output, add_special_tokens=False)
        has_room = sample.response_length + len(tokens) < sampling_params["max_new_tokens"]
        if turn == args.max_turns or sample.status is Sample.Status.ABORTED or not has_room:
            break
        sample.append_response_tokens(tokens=tokens, text=output, trainable=False)
    return sample


async def reward(args: Namespace, sample: Sample, **kwargs: Any) -> float:
    """The calculator's output is in `response` too, and must earn nothing."""
    return float(NUMBER.findall(sample.metadata["answer"])[-1:] == [sample.label])
