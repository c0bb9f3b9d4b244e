"""Against small servers that answer as each test needs."""

import asyncio
import socket
import threading

import pytest
from aiohttp import web

from slime.core.errors import RunError
from slime.rollout.sampling import seed_params
from slime.utils.http_utils import get, post


def generate(runner):
    return runner.generate(0, lambda sample: None)


def test_sampling_flags_reach_the_engine_and_no_proxy_does(start, serve, monkeypatch):
    bodies, proxied = [], []

    async def record(body):
        bodies.append(body)

    async def proxy(body):
        proxied.append(body)

    monkeypatch.setenv("http_proxy", serve(proxy))
    monkeypatch.setenv("no_proxy", "")
    flags = """--rollout-batch-size 1 --rollout-temperature 0.5 --rollout-top-p 0.9 --rollout-top-k 4
        --rollout-stop END --rollout-stop-token-ids 3 4 --rollout-skip-special-tokens --rollout-engine sglang"""
    sample = generate(start([serve(record)], flags)).samples[0]
    params = {"temperature": 0.5, "top_p": 0.9, "top_k": 4, "max_new_tokens": 6, "stop": ["END"]}
    params |= {"stop_token_ids": [3, 4], "skip_special_tokens": True}
    params |= {"no_stop_trim": True, "spaces_between_special_tokens": False}
    assert bodies == [{"input_ids": [ord("x")], "sampling_params": params, "return_logprob": True}] * 3
    assert (sample.tokens, sample.response, proxied) == ([ord("x"), 55], "7", [])


def test_each_sample_has_a_seed_of_its_own_which_follows_the_runs(start, serve):
    def seeds(flags):
        found = set()

        async def record(body):
            found.add(body["sampling_params"]["sampling_seed"])

        generate(start([serve(record)], flags))
        return found

    first = seeds("--seed 1")
    assert len(first) == 6
    assert first == seeds("--seed 1 --rollout-engine sglang --sglang-enable-deterministic-inference")
    assert not first & seeds("--seed 2")


def test_sglang_gets_no_seed_if_a_file_turns_its_deterministic_mode_off(configure, tmp_path):
    (tmp_path / "own.yaml").write_text("sglang_enable_deterministic_inference: false")
    args = configure(f"--rollout-engine sglang --custom-config-path {tmp_path}/own.yaml").flat()
    assert seed_params(args, 0, evaluation=False) == {}


@pytest.mark.parametrize("limit", [2, 150])
def test_requests_in_flight_reach_the_limit_and_stay_within_it(start, serve, limit):
    full, counts = asyncio.Event(), [0]

    async def hold(body):
        counts.append(counts[-1] + 1)
        if counts[-1] == limit:
            asyncio.get_running_loop().call_later(0.1, full.set)
        await asyncio.wait_for(full.wait(), 30)
        counts.append(counts[-1] - 1)

    generate(start([serve(hold)], f"--rollout-batch-size 60 --sglang-server-concurrency {limit}"))
    assert max(counts) == limit


def test_groups_stay_whole_go_to_the_idler_engine_and_are_reported_as_they_finish(start, serve):
    slow, fast, seen, go_on = [], [], [], threading.Event()

    async def wait(body):
        slow.append(len(body["input_ids"]))
        await asyncio.to_thread(go_on.wait, 30)

    async def hurry(body):
        fast.append(len(body["input_ids"]))

    def on_sample(sample):
        seen.append(sample.group_index)
        if len(seen) == 12:
            go_on.set()

    result = start([serve(wait), serve(hurry)], "--rollout-batch-size 5 --sglang-server-concurrency 3").generate(
        0, on_sample
    )
    assert (slow, sorted(fast), seen[12:]) == ([1] * 3, sorted([2, 3, 4, 5] * 3), [0] * 3)
    assert [sample.index for sample in result.samples] == list(range(15))


@pytest.mark.parametrize(
    "reply, cause",
    [
        (lambda: web.Response(status=500, text="out of memory"), "with 500: out of memory"),
        (lambda: web.Response(text="<html>"), "with 200: <html>"),
        (lambda: web.json_response({"text": "a"}), "unlike SGLang's"),
        (lambda: {"finish_reason": {"type": "abort", "message": "paused"}}, "aborted sample .: paused"),
        (lambda: {"output_token_logprobs": [[None, 1, None]]}, "not finite"),
    ],
)
def test_a_failing_engine_is_named(start, serve, reply, cause):
    async def fail(body):
        return reply()

    with pytest.raises(RunError, match=f"engine-1 .*{cause}"):
        generate(start([serve(), serve(fail)]))


def test_a_dead_engine_is_named(start):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(RunError, match=r"engine-0 .*did not answer"):
            generate(start([f"http://127.0.0.1:{deaf.getsockname()[1]}"]))


def test_a_silent_engine_is_named_at_the_deadline(start, serve):
    async def hang(body):
        await asyncio.Event().wait()

    with pytest.raises(RunError, match=r"1.8 s, while waiting for engine-1 .*--distributed-timeout-minutes"):
        generate(start([serve(), serve(hang)], "--distributed-timeout-minutes 0.03"))


def test_a_graders_failure_is_counted_apart_from_a_wrong_answer(start, serve):
    answers = iter(["2/2", "2", "9^{9^{9^{9}}}"])

    async def answer(body):
        meta_info = {"finish_reason": {"type": "stop"}, "output_token_logprobs": [[-1.0, 55, None]]}
        return web.json_response({"text": rf"\boxed{{{next(answers)}}}", "meta_info": meta_info})

    result = generate(start([serve(answer)], "--rollout-batch-size 1", reward="--rm-type math"))
    assert (sorted(result.raw_rewards), result.metrics["rollout/grader_errors"]) == ([0, 0, 1], 1)
    assert "failed on 1 of 3" in result.warnings[0] and "9^{9" in result.warnings[0]


def test_post_tries_again_only_where_that_can_help(serve):
    statuses = [503, 200, 400, 500, 200]

    async def reply(body):
        return web.Response(status=statuses.pop(0), text="[1]" if body else "plain")

    url = f"{serve(reply)}/generate"
    assert asyncio.run(post(url, {"a": 1})) == [1]
    with pytest.raises(RunError, match="attempt 1 with 400"):
        asyncio.run(post(url, {"a": 1}))
    with pytest.raises(RunError, match="attempt 1 with 500"):
        asyncio.run(post(url, {"a": 1}, max_retries=1))
    assert asyncio.run(get(url)) == "plain"


def test_the_share_of_time_in_a_small_batch_is_measured(start, serve):
    async def answer(body):
        if len(body["input_ids"]) == 1:
            await asyncio.sleep(0.5)

    flags = "--sglang-speculative-algorithm NGRAM --speculative-max-batch-size"
    tail, never = (start([serve(answer)], f"{flags} {size}").generate(0, lambda sample: None) for size in (3, 1))
    assert tail.metrics["rollout/spec_drafting_ratio"] > 0.5 > never.metrics["rollout/spec_drafting_ratio"]
