"""Continuous rollout in one process: requests that outlive a pause, the queue, and its checkpoint."""

import asyncio
import base64
import threading
import time
from types import SimpleNamespace

import numpy as np
import pytest
import requests
from aiohttp import web

from slime.core.errors import RunError, UsageError
from slime.core.sample import Sample
from slime.data.tokenizer import load_tokenizer
from slime.engines.client import EngineClient
from slime.rollout.continuation import Continuation, can_continue
from slime.rollout.engines import EnginePool
from slime.rollout.gateway import Gateway
from slime.rollout.http import post
from slime.rollout.sglang_rollout import generate as default_generate
from slime.rollout.sglang_rollout import get_model_url
from slime.rollout.sglang_streaming_rollout import generate_streaming

FULLY_ASYNC = "--rollout-function-path slime.rollout.fully_async_rollout.generate_rollout_fully_async"
END = 7


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(tiny_model, local_files_only=True)


def segment(ids, reason, version, prompt_tokens):
    """Each token's log-prob and routed experts tell the version that made them."""
    experts = np.full((prompt_tokens + len(ids) - 1, 2), version, np.int32)
    meta_info = {
        "finish_reason": {"type": reason},
        "weight_version": str(version),
        "prompt_tokens": prompt_tokens,
        "spec_verify_ct": 2,
        "output_token_logprobs": [[-version, token, None] for token in ids],
        "routed_experts": base64.b64encode(experts.tobytes()).decode(),
    }
    return {"text": "?", "output_ids": ids, "meta_info": meta_info}


def joined(tokenizer, first, second, **params):
    body = {"input_ids": [1, 2], "sampling_params": params, "return_logprob": True, "return_routed_experts": True}
    request = Continuation(body, tokenizer, {END})
    if whole := request.add(segment(first, "abort", 1, 2), is_interrupted=True):
        return whole
    assert request.add(segment([], "abort", 2, 2 + len(first)), is_interrupted=True) is None
    assert request.request()["input_ids"] == [1, 2, *first]
    assert request.request()["sampling_params"]["max_new_tokens"] == params.get("max_new_tokens", 128) - len(first)
    return request.add(segment(second, "length", 3, 2 + len(first)), is_interrupted=False)


@pytest.mark.parametrize(("keeps_stop", "text"), [(True, "né</a>"), (False, "né")])
def test_a_stop_string_or_a_character_may_span_a_pause(tokenizer, keeps_stop, text):
    ids, kept = tokenizer.encode("né</a> and on"), len(tokenizer.encode("né</a>"))
    for seam in range(1, kept):
        whole = joined(tokenizer, ids[:seam], ids[seam:], stop="</a>", no_stop_trim=keeps_stop)
        meta = whole["meta_info"]
        assert (whole["text"], whole["output_ids"]) == (text, ids[:kept])
        assert meta["finish_reason"] == {"type": "stop", "matched": "</a>"}
        assert (meta["prompt_tokens"], meta["completion_tokens"], meta["spec_verify_ct"]) == (2, kept, 4)
        assert meta["weight_version_spans"] == [["1", 0, seam], ["3", seam, kept]]
        versions = [1] * seam + [3] * (kept - seam)
        assert [-row[0] for row in meta["output_token_logprobs"]] == versions
        experts = np.frombuffer(base64.b64decode(meta["routed_experts"]), np.int32).reshape(-1, 2)
        assert experts[:, 0].tolist() == [1, *versions]


@pytest.mark.parametrize(
    ("params", "ids", "reason"),
    [
        ({}, [50, END], {"type": "stop", "matched": END}),
        ({"stop_token_ids": [50]}, [50], {"type": "stop", "matched": 50}),
        ({"ignore_eos": True, "max_new_tokens": 3}, [50, END, 51], {"type": "length", "length": 3}),
        ({"ignore_eos": True, "max_new_tokens": 4}, [50, END, 51, 52], {"type": "length", "length": 4}),
    ],
)
def test_a_response_that_ended_in_the_step_of_its_abort_is_not_continued(tokenizer, params, ids, reason):
    whole = joined(tokenizer, [50, END, 51], [52], **params)
    assert (whole["output_ids"], whole["meta_info"]["finish_reason"]) == (ids, reason)


def test_each_segment_has_an_id_of_its_own_and_the_reply_the_callers(tokenizer):
    request = Continuation({"input_ids": [1, 2], "rid": "mine"}, tokenizer, {END})
    assert request.request()["rid"] == "mine" != request.request()["rid"]
    assert request.add(segment([50], "stop", 1, 2), is_interrupted=False)["meta_info"]["id"] == "mine"


def test_only_a_request_whose_tokens_can_become_its_prompt_is_continued():
    assert can_continue({"text": "a", "sampling_params": {"n": 1, "regex": None, "repetition_penalty": 1.0}})
    for params in {"n": 2}, {"json_schema": "{}"}, {"frequency_penalty": 0.5}:
        assert not can_continue({"input_ids": [1], "sampling_params": params})
    for body in {"input_ids": [[1], [2]]}, {"text": ["a"]}, {"text": "a", "image_data": "x"}, [], None:
        assert not can_continue(body)


@pytest.fixture
def gateway(real_engine, tokenizer):
    own = Gateway(tokenizer, set(), 60, outlives_engines=False)
    [own.url] = own.connect([real_engine], [real_engine.url], "127.0.0.1")
    yield own
    own.close()


def posted_through_pauses(gateway, engine, body):
    """Post as a plugin's own client would, while the engine gets one new version after another."""
    replies, client = [], EngineClient(engine)
    thread = threading.Thread(target=lambda: replies.append(requests.post(f"{gateway.url}/generate", json=body)))
    client.name_version(0)
    thread.start()
    for version in range(1, 10_000):
        thread.join(0.03 * version)
        if not thread.is_alive():
            return replies[0]
        gateway.pause()
        assert requests.get(f"{engine.url}/flush_cache", headers=client._http.headers).ok  # so the engine is idle
        client.name_version(version)
        gateway.resume()
    raise AssertionError("it never finished")


@pytest.mark.parametrize("prompt", [{"input_ids": [5, 6]}, {"text": "Hello"}])
def test_a_paused_request_gets_the_reply_of_an_undisturbed_one(gateway, real_engine, prompt):
    params = {"max_new_tokens": 200, "ignore_eos": True, "sampling_seed": 1}
    body = prompt | {"sampling_params": params, "return_logprob": True, "logprob_start_len": 0}
    plain = requests.post(f"{real_engine.url}/generate", json=body).json()
    paused = posted_through_pauses(gateway, real_engine, body).json()
    assert (paused["text"], paused["output_ids"]) == (plain["text"], plain["output_ids"])
    for name in "finish_reason", "prompt_tokens", "completion_tokens", "input_token_logprobs":
        assert paused["meta_info"][name] == plain["meta_info"][name]
    log_probs = [[row[0] for row in reply["meta_info"]["output_token_logprobs"]] for reply in (paused, plain)]
    assert log_probs[0] == pytest.approx(log_probs[1], abs=1e-4)
    versions, starts, ends = zip(*paused["meta_info"]["weight_version_spans"], strict=True)
    assert len(set(versions)) == len(versions) > 1
    assert (0, *ends) == (*starts, 200)


def test_a_pause_waits_for_a_request_that_cannot_be_continued(gateway, real_engine):
    body = {"input_ids": [5], "sampling_params": {"max_new_tokens": 200, "ignore_eos": True}, "no_logs": True}
    meta_info = posted_through_pauses(gateway, real_engine, body).json()["meta_info"]
    assert (meta_info["finish_reason"]["type"], meta_info["completion_tokens"]) == ("length", 200)


def test_the_gateway_passes_on_errors_and_lends_no_key(gateway):
    refused = requests.post(f"{gateway.url}/generate", json={"input_ids": [10**9]})
    assert (refused.status_code, "input_ids must lie" in refused.text) == (400, True)
    assert requests.post(f"{gateway.url}/generate", data=b"{").status_code == 400
    assert requests.post(f"{gateway.url}/release_memory_occupation", json={}).status_code == 401
    assert requests.get(f"{gateway.url}/model_info").json()["is_generation"]


@pytest.mark.parametrize("flags", ["", "--max-staleness 1"])
def test_a_streamed_sample_is_the_plain_one(start, engine_url, plugins, flags):
    seen, runners = set(), []

    async def watched(args, sample, params):
        task = asyncio.ensure_future(generate_streaming(args, sample, params | {"ignore_eos": True}))
        while not task.done():
            if flags and sample.response_length and len(seen) == 1:
                await asyncio.to_thread(runners[0].pause)
                await asyncio.to_thread(runners[0].resume, 1)
            seen.add(sample.response_length)
            await asyncio.sleep(0.001)
        return task.result()

    async def plain(args, sample, params):
        return await default_generate(args, sample, params | {"ignore_eos": True})

    plugins.watched, plugins.plain = watched, plain
    job = "--num-rollout 1 --rollout-batch-size 1 --n-samples-per-prompt 1 --rollout-max-response-len 400"
    [expected] = rounds(start([engine_url], f"{job} --custom-generate-function-path plugins.plain"), 1)[0].samples
    EngineClient(start.addresses([engine_url])[0]).name_version(1)
    runners.append(start([engine_url], f"{job} {flags} --custom-generate-function-path plugins.watched"))
    [sample] = runners[0].generate(0, lambda sample: None).samples
    assert (sample.tokens, sample.response, sample.status) == (expected.tokens, expected.response, expected.status)
    assert sample.rollout_log_probs == pytest.approx(expected.rollout_log_probs, abs=1e-4)
    assert sample.weight_versions == ["1"] * (2 if flags else 1)
    assert len(seen) > 2


def rounds(runner, count, first=0, engine=None):
    """Drive a runner as the loop does."""
    results = []
    for rollout_id in range(first, first + count):
        if engine:
            engine.version = rollout_id + 1
            runner.resume(engine.version)
        results.append(runner.generate(rollout_id, lambda sample: None))
        if engine:
            runner.pause()
    return results


def groups_of(result):
    return sorted({sample.group_index for sample in result.samples})


@pytest.fixture
def slow(serve):
    """An engine that holds each request for the first prompt until `is_free`, or gives it a token at an abort."""

    class Engine:
        version, is_free, aborts, fails = 1, False, 0, False

        async def answer(self, body):
            aborts, reason = self.aborts, "stop"
            while body["input_ids"].count(body["input_ids"][0]) == 1 and not self.is_free and reason == "stop":
                await asyncio.sleep(0.005)
                reason = "stop" if aborts == self.aborts else "abort"
            if self.fails:
                return web.Response(status=500, text="out of order")
            return {"finish_reason": {"type": reason}, "weight_version": str(self.version)}

        def abort(self):
            self.aborts += 1

    engine = Engine()
    engine.url = serve(engine.answer, engine.abort)
    return engine


ROWS = [{"input": "x" * length, "label": length} for length in range(1, 40)]
JOB = "--max-staleness 2 --num-rollout 6"


def test_rounds_pass_a_straggler_until_it_reaches_the_bound(start, slow, plugins):
    plugins.keep = lambda args, samples: samples[0].group_index != 3
    runner = start([slow.url], f"{JOB} --dynamic-sampling-filter-path plugins.keep", rows=ROWS)
    results = rounds(runner, 2, engine=slow)
    assert 0 not in groups_of(results[0]) + groups_of(results[1])
    threading.Timer(0.5, lambda: setattr(slow, "is_free", True)).start()
    results += rounds(runner, 4, 2, slow)
    straggler, metrics = results[2].samples[0], results[2].metrics
    assert (straggler.index, straggler.weight_version_spans) == (0, [["1", 0, 1], ["2", 1, 2], ["3", 2, 3]])
    assert metrics["perf/straggler_wait_time"] > 0
    assert max(result.metrics["rollout/staleness/max"] for result in results) == metrics["rollout/staleness/max"] == 2
    assert sorted(group for result in results for group in groups_of(result)) == [0, 1, 2, *range(4, 13)]
    assert sum(result.metrics.get("rollout/dynamic_filter/drop_unspecified", 0) for result in results) == 1
    assert results[-1].metrics["rollout/queue/running_groups"] == 0


def test_an_engine_that_has_missed_its_syncs_ends_the_run(start, slow):
    slow.is_free = True
    runner = start([slow.url], "--max-staleness 0 --num-rollout 2", rows=ROWS)
    rounds(runner, 1, engine=slow)
    runner.resume(2)
    with pytest.raises(RunError, match="weight version 1, which breaks --max-staleness 0"):
        runner.generate(1, lambda sample: None)


@pytest.mark.parametrize("resumed", [JOB, "--max-staleness 0 --num-rollout 6", ""])
def test_a_resume_loses_and_repeats_no_prompt(start, slow, tmp_path, resumed):
    runner = start([slow.url], f"{JOB} --save {tmp_path}", rows=ROWS)
    [before, later] = rounds(runner, 2, engine=slow)
    for sample in later.samples:
        sample.reward = "changed by a hook"
    assert runner.save(0) == []  # as when the guard stops the run before round 1 is trained
    slow.is_free, slow.version = True, 2
    runner = start([slow.url], f"{resumed} --load {tmp_path}", rows=ROWS)
    runner.load(0)
    after = rounds(runner, 5, 1, slow if resumed else None)
    samples = [sample for result in (before, *after) for sample in result.samples]
    assert sorted(sample.index for sample in samples) == list(range(36))
    assert all(sample.label == sample.group_index + 1 and sample.response_length == 1 for sample in samples)
    if resumed == JOB:
        assert groups_of(after[0]) == groups_of(later)  # they were in the file, finished


def test_a_source_without_a_buffer_cannot_resume_a_queue_without_the_flag(start, slow, tmp_path):
    source = "--data-source-path slime.rollout.data_source.RolloutDataSource"
    runner = start([slow.url], f"{JOB} {source} --save {tmp_path}", rows=ROWS)
    rounds(runner, 1, engine=slow)
    runner.save(0)
    with pytest.raises(UsageError, match="Resume with --max-staleness"):
        start([slow.url], f"{source} --load {tmp_path}", rows=ROWS).load(0)


def test_a_failure_in_the_background_ends_a_round_and_loses_no_group(start, slow):
    runner = start([slow.url], JOB, rows=ROWS)
    slow.fails = slow.is_free = True
    with pytest.raises(RunError, match="500: out of order"):
        rounds(runner, 1, engine=slow)
    runner.pause()
    slow.fails = False
    time.sleep(0.2)
    runner.connect(start.addresses([slow.url]))
    assert sorted(group for result in rounds(runner, 6, engine=slow) for group in groups_of(result)) == list(range(12))


def test_a_pause_does_not_count_against_a_plugins_deadline(start, slow, plugins):
    async def own_request(args, sample, params):
        sample.tokens = [50] * sample.label
        reply = await post(get_model_url(args, "policy"), {"input_ids": sample.tokens, "return_logprob": True})
        assert reply["meta_info"]["finish_reason"]["type"] == "stop"
        sample.tokens, sample.response_length = sample.tokens + reply.get("output_ids", [55]), 1
        return sample

    plugins.own_request = own_request
    runner = start(
        [slow.url], f"{JOB} --custom-generate-function-path plugins.own_request --sample-timeout 2", rows=ROWS
    )
    rounds(runner, 1, engine=slow)
    time.sleep(2.1)
    slow.is_free = True
    assert 0 in [group for result in rounds(runner, 2, 1, slow) for group in groups_of(result)]


def test_the_flags_of_a_continuous_rollout(configure):
    def notices(flags):
        return " ".join(configure(flags).notices)

    config = configure(f"{FULLY_ASYNC} --over-sampling-batch-size 2", is_async=True)
    assert (config.rollout.max_staleness, config.rollout.over_sampling_batch_size) == (4, 2)
    assert not (config.rollout.partial_rollout or config.is_async)
    assert configure(f"{FULLY_ASYNC} --max-staleness 0").rollout.max_staleness == 0
    assert "Add --use-tis" in notices("--max-staleness 1")
    assert "Add --use-tis" not in notices("--max-staleness 1 --use-tis") + notices("--max-staleness 0")
    assert "no effect in this run: --partial-rollout" in notices("--max-staleness 1 --partial-rollout")
    assert "no effect in this run: --mask-offpolicy" in notices(f"{FULLY_ASYNC} --mask-offpolicy-in-partial-rollout")
    with pytest.raises(UsageError, match="Lower the first to 2"):
        configure("--max-staleness 1 --update-weights-interval 3")


def test_a_resume_tries_the_failed_samples_of_its_queue_again(start, slow, plugins, tmp_path):
    async def reward(args, sample):
        if is_away and sample.group_index >= 2:
            await asyncio.sleep(0.3)
            raise ConnectionError("the judge is away")
        return sample.index

    plugins.reward, slow.is_free, is_away = reward, True, True
    flags = f"{JOB} --on-sample-error drop --save {tmp_path} --load {tmp_path}"
    runner = start([slow.url], flags, rows=ROWS)
    with pytest.raises(RunError, match="6 of the 6 samples of round 1"):
        rounds(runner, 2, engine=slow)
    runner.save(0)
    runner.pause()
    runner, is_away = start([slow.url], flags, rows=ROWS), False
    runner.load(0)
    rewards = [reward for result in rounds(runner, 5, 1, slow) for reward in result.raw_rewards]
    assert sorted(rewards) == list(range(6, 36))


def test_a_resume_gives_no_id_twice_to_a_source_without_ids(start, slow, plugins, tmp_path):
    class Source:
        def __init__(self, args):
            pass

        def get_samples(self, count):
            return [[Sample(prompt="xxxx", label=1) for _ in range(3)] for _ in range(count)]

        def __len__(self):
            return 100

        add_samples = save = load = lambda self, argument: None

    plugins.Source, slow.is_free = Source, True
    flags = f"--max-staleness 0 --num-rollout 3 --data-source-path plugins.Source --save {tmp_path} --load {tmp_path}"
    runner = start([slow.url], flags)
    rounds(runner, 1, engine=slow)
    slow.version = 2
    threading.Timer(0.3, runner.resume, [2]).start()  # so that round 1 is awaited when its groups get their ids
    runner.generate(1, lambda sample: None)
    runner.pause()
    runner.save(0)
    runner = start([slow.url], f"{flags} --rollout-batch-size 4")
    runner.load(0)
    [result] = rounds(runner, 1, 1, slow)
    assert len(groups_of(result)) == 4
    assert len({sample.index for sample in result.samples}) == 12


def test_an_evaluation_does_not_count_the_failures_of_training_beside_it(start, slow, plugins, tmp_path):
    is_evaluating, has_failed = threading.Event(), threading.Event()

    async def reward(args, sample):
        if sample.index == 7:
            await asyncio.to_thread(is_evaluating.wait, 30)
            has_failed.set()
            raise ConnectionError("the judge is away")
        return 1.0

    plugins.reward, slow.is_free = reward, True
    evaluation = f"--eval-interval 1 --eval-prompt-data held {tmp_path}/prompts.jsonl"
    runner = start([slow.url], f"{JOB} --on-sample-error drop {evaluation}")
    runner.resume(1)
    runner.generate(0, lambda sample: None)
    is_evaluating.set()
    assert has_failed.wait(30)
    metrics, warnings = runner.evaluate(0)
    assert ("eval/dropped_samples" in metrics, warnings) == (False, [])
    assert sum(result.metrics["rollout/dropped_samples"] for result in rounds(runner, 5, 1, slow)) == 1


@pytest.mark.parametrize(
    ("loads", "most", "has_room"),
    [
        ([248], 256, True),
        ([249], 256, False),
        ([124, 124], 256, False),  # the eight free places are in two engines
        ([120, 128], 256, True),
        ([15], 16, True),  # a small batch is kept full
        ([16], 16, False),
    ],
)
def test_a_group_starts_in_a_large_batch_only_if_it_fits_whole(loads, most, has_room):
    async def finds_room():
        addresses = [SimpleNamespace(name=str(index), url="") for index in range(len(loads))]
        pool = EnginePool(addresses, None, 512)
        for engine, load in zip(pool.engines, loads, strict=True):
            engine.load = load
        waiting = asyncio.create_task(pool.wait_for_room(most, 8))
        await asyncio.sleep(0)
        return waiting.done()

    assert asyncio.run(finds_room()) == has_room
