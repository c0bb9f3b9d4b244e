"""The engine's choice of experts, from its reply to the sample and the dump."""

import base64

import numpy as np
import pytest

from slime.core.errors import RunError
from slime.rollout.dumps import load_dump
from slime.utils.http_utils import post

REPLAY = "--use-rollout-routing-replay --num-layers 3 --moe-router-topk 2"
PLUGIN = "--custom-generate-function-path plugins.generate"


def experts(rows):
    return np.arange(rows * 6, dtype=np.int32).reshape(rows, 3, 2)


async def routes(body):
    """The reply has one token, so there is a row for each of the request's."""
    encoded = base64.b64encode(experts(len(body["input_ids"])).tobytes()).decode()
    return {"routed_experts": encoded} if body.get("return_routed_experts") else None


def two_turns(ports, **request):
    async def generate(args, sample, sampling_params):
        ports.add(args.sglang_router_port)
        sample.tokens, url = [9], f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
        for own_args in args, None:
            reply = await post(url, {"input_ids": sample.tokens, **request})
            sample.append_response_tokens(own_args, tokens=[55], log_probs=[-1.0], meta_info=reply["meta_info"])
            sample.append_response_tokens(tokens=[10], trainable=False)
        return sample

    return generate


def test_experts_reach_the_sample_and_outlive_a_dump(start, serve, tmp_path):
    runner = start([serve(routes)], f"{REPLAY} --save-debug-rollout-data {tmp_path}/{{rollout_id}}.pt")
    for sample in *runner.generate(0, lambda sample: None).samples, *load_dump(tmp_path / "0.pt"):
        np.testing.assert_array_equal(sample.rollout_routed_experts, experts(sample.label), strict=True)


def test_a_plugin_uses_all_engines_without_a_router_and_may_end_with_a_tools_output(start, serve, plugins):
    plugins.generate = two_turns(ports := set(), return_routed_experts=True)
    samples = start([serve(routes), serve(routes)], f"{REPLAY} {PLUGIN}").generate(0, lambda sample: None).samples
    assert len(ports) == 2
    assert samples[0].rollout_routed_experts.tolist() == [*experts(3).tolist(), [[0, 1]] * 3]


def test_a_plugin_that_does_not_ask_for_them_is_told(start, serve, plugins):
    plugins.generate = two_turns(set())
    with pytest.raises(RunError, match="Send return_routed_experts"):
        start([serve(routes)], f"{REPLAY} {PLUGIN}").generate(0, lambda sample: None)
