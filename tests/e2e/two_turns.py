"""A multi-turn plugin in THUDM/slime's manner, which posts to the router by itself and knows of no weight update."""

from slime.rollout.sglang_rollout import GenerateState
from slime.utils.http_utils import post
from tests.e2e.faults import once, send_signal


def turn_length(sample):
    return 150 if sample.group_index % 5 == 0 else 3


async def generate(args, sample, sampling_params):
    assert not args.partial_rollout
    sample.tokens = GenerateState(args).tokenizer.encode(sample.prompt)
    params = sampling_params | {"max_new_tokens": turn_length(sample), "ignore_eos": True}
    for is_last in False, True:
        body = {"input_ids": sample.tokens, "sampling_params": params, "return_logprob": True}
        reply = await post(f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate", body)
        meta_info = reply["meta_info"]
        log_probs, tokens, _ = zip(*meta_info["output_token_logprobs"], strict=True)
        assert (len(tokens), meta_info["finish_reason"]["type"]) == (turn_length(sample), "length")
        sample.append_response_tokens(tokens=tokens, log_probs=log_probs, meta_info=meta_info, text=reply["text"])
        if not is_last:
            sample.append_response_tokens(tokens=[10], trainable=False)
    return sample


def kill_the_driver_in_round_3(rollout_id, args, samples, metrics, seconds):
    if rollout_id == 3:
        send_signal(args, "driver")


def kill_an_engine_in_round_1(rollout_id, args, samples, metrics, seconds):
    if rollout_id == 1 and once("kill"):
        send_signal(args, "engine-0")
