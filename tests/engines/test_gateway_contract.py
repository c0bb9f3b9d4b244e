"""A request through the gateway outlives pauses, in both engines."""

import json
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
import requests

from slime.data.tokenizer import load_tokenizer
from slime.rollout.gateway import Gateway
from tests.engines.harness import PROMPT, log_prob_gap

LENGTH = 150


@pytest.mark.parametrize("streams", [False, True])
def test_a_response_is_whole_and_has_the_models_log_probs(engine, reference, tiny_model, streams):
    address = engine.client.address
    gateway = Gateway(load_tokenizer(tiny_model, local_files_only=True), set(), 120, outlives_engines=False)
    [url] = gateway.connect([address], [address.url], "127.0.0.1")
    params = {"max_new_tokens": LENGTH, "ignore_eos": True}
    body = {"input_ids": PROMPT, "sampling_params": params, "return_logprob": True, "stream": streams}
    try:
        with ThreadPoolExecutor(2) as pool:
            posts, seconds = [pool.submit(requests.post, f"{url}/generate", json=body, timeout=300) for _ in "ab"], 0.01
            while wait(posts, seconds).not_done:
                gateway.pause()
                engine.client.flush_cache()
                gateway.resume()
                seconds *= 1.5
    finally:
        gateway.close()
    replies = [post.result().content for post in posts]
    replies = [json.loads(data.split(b"\n\n")[-3].removeprefix(b"data: ") if streams else data) for data in replies]
    for reply in replies:
        assert reply["meta_info"]["finish_reason"] == {"type": "length", "length": LENGTH}
        assert len(reply["output_ids"]) == reply["meta_info"]["completion_tokens"] == LENGTH
        assert log_prob_gap(reference, reply) < 1e-3
    assert any(len(reply["meta_info"]["weight_version_spans"]) > 1 for reply in replies)
