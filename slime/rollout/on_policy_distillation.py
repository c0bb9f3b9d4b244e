"""Gets a teacher's log-probs from the SGLang server at --rm-url, by way of the reward."""

import reprlib
from argparse import Namespace
from typing import Any

from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.event_loop import together
from slime.rollout.generation import engine_inputs
from slime.rollout.hooks import describe
from slime.rollout.rm_hub.remote import ask_server
from slime.rollout.state import GenerateState


async def reward_func(args: Namespace, sample: Sample | list[Sample], **kwargs: Any) -> Any:
    """Have the teacher score the sample's tokens, and return its reply in place of a reward."""
    if isinstance(sample, list):
        return await together([reward_func(args, item) for item in sample])
    params = {"temperature": 0, "max_new_tokens": 0, "skip_special_tokens": False}
    body = {"input_ids": sample.tokens, "sampling_params": params, "return_logprob": True, "logprob_start_len": 0}
    if sample.multimodal_inputs:
        body |= await engine_inputs(args, sample)
    return await ask_server(args.rm_url, body, sample, "The teacher")


def post_process_rewards(args: Namespace, samples: list[Sample], **kwargs: Any) -> tuple[list[float], list[float]]:
    """Set `teacher_log_probs` from the replies. The rewards are 0, so the policy learns only from the teacher."""
    for sample in samples:
        reply: Any = sample.reward
        start = len(sample.tokens) - sample.response_length
        try:
            rows = reply["meta_info"]["input_token_logprobs"]
            ids = [row[1] for row in rows]
            if images := sample.multimodal_inputs and GenerateState(args).images:
                for span in images.tokens.placeholders(sample.tokens):  # where SGLang puts ids of its own
                    ids[span.start : span.stop] = sample.tokens[span.start : span.stop]
            is_ours = ids == list(sample.tokens)
            sample.teacher_log_probs = [float(row[0]) for row in rows[start:]]
        except (LookupError, TypeError):
            is_ours = False
        if not is_ours:
            raise RunError(
                f"The teacher's reply {reprlib.repr(reply)} lacks the log-probs of the tokens that it was sent. "
                f"--rm-url must be the /generate of an SGLang server. It is {describe(sample)}"
            )
    return [0.0] * len(samples), [0.0] * len(samples)
