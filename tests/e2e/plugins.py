import os
import random

from examples.custom_reward.plugins import right_and_short
from slime.utils.http_utils import post
from tests.plugins import even_tokens

_kept = []


def keep_64_mib(args, rollout_id, step_id, model, optimizer, schedule):
    _kept.append(os.urandom(1 << 20) * 64)


def fail(args):
    raise KeyError("planted")


async def generate_varying_lengths(args, sample, sampling_params):
    """Prompts get longer for 40 rounds at a time, and vary within a round."""
    longest = 10 + 5 * (sample.group_index // args.rollout_batch_size % 40)
    sample.tokens = [random.randrange(256) for _ in range(random.randint(longest // 2, longest))]
    sampling_params["max_new_tokens"] = random.randint(1, 4)
    body = {"input_ids": sample.tokens, "sampling_params": sampling_params, "return_logprob": True}
    reply = await post(f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate", body)
    log_probs, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
    sample.append_response_tokens(tokens=tokens, log_probs=log_probs, meta_info=reply["meta_info"], text=reply["text"])
    return sample


async def the_examples_reward_and_even_tokens(args, sample, **kwargs):
    parts = await right_and_short(args, sample)
    return parts | {"score": parts["short"] + await even_tokens(args, sample)}
