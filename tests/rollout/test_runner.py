"""Against the embedded engine."""

import contextlib
import datetime
import gc
import sys

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from slime.core.errors import RunError, UsageError
from slime.core.sample import Sample
from slime.observability.trace_utils import trace_event, trace_function, trace_span
from slime.rollout.filter_hub.base_types import (
    DynamicFilterOutput,
    call_dynamic_filter,
    should_drop_dynamic_filter_output,
)


def generate(runner, rollout_id=0):
    return runner.generate(rollout_id, lambda sample: None)


def test_a_round_holds_the_sampled_ids_and_their_log_probs(start, engine_url, tiny_model):
    runner, seen = start([engine_url], "--apply-chat-template --rollout-temperature 0.7"), []
    result = runner.generate(0, seen.append)
    assert (runner.prompt_count, runner.longest_prompt, runner.notices) == (5, 24, [])
    assert [(item.index, item.group_index, item.label) for item in result.samples] == [
        (index, index // 3, index // 3 + 1) for index in range(6)
    ]
    assert sorted(map(id, seen)) == sorted(map(id, result.samples))
    assert result.raw_rewards == [0, 1, 0, 1, 0, 1]
    assert result.rewards == pytest.approx(np.array([-1, 2, -1, 1, -2, 1]) / 3**0.5, abs=1e-5)
    assert result.metrics["rollout/raw_reward"] == 0.5
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model)
    for sample in result.samples:
        length = sample.response_length
        assert 0 < length <= 6 and tokenizer.decode(sample.tokens) == sample.prompt + sample.response
        tokens = torch.tensor([sample.tokens])
        log_probs = (model(tokens).logits[0, :-1] / 0.7).log_softmax(-1).gather(1, tokens[0, 1:, None])
        assert sample.rollout_log_probs == pytest.approx(log_probs[-length:, 0].tolist(), abs=1e-4)


@pytest.mark.parametrize("flags, context", [("", 7), ("--rollout-max-context-len 7", 512)])
def test_responses_end_with_the_context(start, engine_url, flags, context):
    runner = start([engine_url], f"--rollout-batch-size 5 {flags}", context=context)
    samples = generate(runner).samples
    assert max(len(sample.tokens) for sample in samples) == 7
    assert {len(sample.tokens) for sample in samples if sample.status is Sample.Status.TRUNCATED} == {7}
    assert "leaves 2 for a response" in runner.notices[0]


def test_stop_tokens_end_a_response_and_stay_in_it(start, engine_url):
    samples = generate(start([engine_url], "--rollout-stop-token-ids " + " ".join(map(str, range(500))))).samples
    assert {(sample.response_length, sample.status) for sample in samples} == {(1, Sample.Status.COMPLETED)}


def test_gsm8k_runs_as_it_is(start, engine_url, shared):
    flags = f"--prompt-data {shared}/data/gsm8k/train.jsonl --input-key question --label-key answer"
    runner = start([engine_url], f"{flags} --apply-chat-template", context=2048, reward="--rm-type math")
    results = [generate(runner, rollout_id) for rollout_id in range(3)]
    assert [(result.raw_rewards, result.metrics["rollout/grader_errors"]) for result in results] == [([0] * 6, 0)] * 3
    assert results[1].warnings == [] and "\\boxed" in results[2].warnings[0]


def test_a_resumed_run_takes_the_same_prompts_even_if_the_next_round_had_begun(start, engine_url, tmp_path):
    flags = f"--save {tmp_path} --load {tmp_path} --rollout-shuffle"
    first = start([engine_url], flags)
    rounds = [[(item.index, item.prompt) for item in generate(first, index).samples] for index in range(3)]
    first.save(1)
    first.save(2)
    second = start([engine_url], flags)
    second.load(1)
    assert [(item.index, item.prompt) for item in generate(second, 2).samples] == rounds[2]
    second.load(2)
    assert generate(second, 3).samples[0].index == 18 and second.notices == []
    second.load(9)
    assert "is missing" in second.notices[0]


def test_a_dump_replays_without_engine_prompts_or_reward(start, engine_url, plugins, tmp_path):
    async def reward(args, sample):
        sample.metadata |= {"steps": np.arange(2), "day": datetime.date(2024, 1, 2)}
        return {"score": np.float64(sample.index % 2)}

    plugins.reward, path = reward, f"{tmp_path}/dumps/{{rollout_id}}.pt"
    live = generate(start([engine_url], f"--save-debug-rollout-data {path} --reward-key score"), 4)
    assert "types: date" in live.warnings[0]
    dump = torch.load(tmp_path / "dumps/4.pt", weights_only=True)
    assert (dump["rollout_id"], dump["format_version"], len(dump["samples"])) == (4, 1, 6)
    flags, seen = f"--load-debug-rollout-data {path} --prompt-data absent", []
    replay = start([], f"{flags} --reward-key score", reward="").generate(4, seen.append)
    for sample in live.samples:
        sample.metadata = {"steps": [0, 1], "day": "2024-01-02"}
    assert seen == replay.samples == live.samples
    assert replay.rewards == live.rewards
    assert replay.metrics == {key: value for key, value in live.metrics.items() if not key.startswith("perf/")}
    with pytest.raises(RunError, match=r"4\.pt gave a dict with the keys score"):
        generate(start([], flags), 4)


@pytest.mark.parametrize(
    "samples, cause", [([], "no samples"), ([7], "not a sample"), ([{"tokens": [1]}], "Entry 0.*no index")]
)
def test_a_broken_dump_is_refused(start, tmp_path, samples, cause):
    torch.save({"rollout_id": 0, "samples": samples}, tmp_path / "0.pt")
    with pytest.raises(UsageError, match=cause):
        generate(start([], f"--load-debug-rollout-data {tmp_path}/{{rollout_id}}.pt"))


def test_rounds_leave_nothing_behind(start, engine_url):
    runner = start([engine_url], "--rollout-batch-size 8 --rollout-max-response-len 2")

    def blocks_after(rounds):
        for rollout_id in rounds:
            generate(runner, rollout_id)
        gc.collect()
        return sys.getallocatedblocks()

    warm = blocks_after(range(10))
    assert blocks_after(range(10, 50)) - warm < 40 * 24  # less than one object for each sample


def test_the_categories_of_rewards_are_logged(start, serve, plugins):
    plugins.reward = lambda args, sample: {"score": 1} | [{}, {"why": "slow"}, {"why": "slow"}][sample.index % 3]
    result = start([serve()], "--reward-key score --log-reward-category why").generate(0, lambda sample: None)
    shares = {key: value for key, value in result.metrics.items() if "error_cat" in key}
    assert shares == pytest.approx({"rollout/error_cat/missing": 1 / 3, "rollout/error_cat/slow": 2 / 3})


def test_the_spans_of_a_plugin_reach_the_dump(start, serve, plugins, tmp_path):
    @trace_function("reward", attrs_getter=lambda args, sample: {"index": sample.index})
    async def reward(args, sample):
        with contextlib.suppress(KeyError), trace_span(sample, "tool", attrs={"a": 1}) as span:
            span.update({"b": 2})
            raise KeyError
        trace_event([sample], "done")
        return 1

    plugins.reward = reward
    start([serve()], f"--save-debug-rollout-data {tmp_path}/{{rollout_id}}.pt").generate(0, lambda sample: None)
    outer, inner, event = torch.load(tmp_path / "0.pt", weights_only=True)["samples"][1]["trace"]
    assert (outer["attrs"], inner["attrs"], inner["error"]) == ({"index": 1}, {"a": 1, "b": 2}, "KeyError")
    assert outer["seconds"] > inner["seconds"] > 0 and event["name"] == "done"


@pytest.mark.parametrize(("remaining", "is_dropped"), [(4, False), (5, True)])
def test_a_rollout_function_can_apply_a_filter_itself(remaining, is_dropped):
    outputs = [call_dynamic_filter(None), call_dynamic_filter(len, []), DynamicFilterOutput(False, "", True)]
    sizes = {"remaining_batch_size": remaining, "target_data_size": 4}
    assert [should_drop_dynamic_filter_output(output, **sizes) for output in outputs] == [False, True, is_dropped]
