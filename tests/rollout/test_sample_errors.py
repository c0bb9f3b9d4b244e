"""A reward or generate function that fails or hangs, under each value of --on-sample-error."""

import asyncio
import statistics
import threading
import time
from collections import Counter

import pytest

from slime.core.errors import RunError
from slime.data.train_data import build_train_data, tensorize
from slime.rollout import generation, sample_errors

DROP, RETRY = "--on-sample-error drop", "--on-sample-error retry"
GENERATE = "--custom-generate-function-path plugins.generate"


@pytest.fixture(autouse=True)
def no_backoff(monkeypatch):
    monkeypatch.setattr(sample_errors, "_FIRST_BACKOFF_SECONDS", 0)


def generate(runner, rollout_id=0):
    return runner.generate(rollout_id, tensorize)


def failing_on(*indices):
    async def reward(args, sample):
        if sample.index in indices:
            raise ConnectionError("the judge is away")
        return 10.0 + sample.index**2

    return reward


def test_a_dropped_sample_leaves_the_baseline_the_metrics_and_the_loss(start, serve, plugins, tmp_path):
    plugins.reward, dumps = failing_on(1), f"{tmp_path}/{{rollout_id}}.pt"
    result = generate(start([serve()], f"{DROP} --save-debug-rollout-data {dumps}"))
    first, second = (
        [(value - statistics.mean(group)) / statistics.stdev(group) for value in group]
        for group in ([10, 14], [19, 26, 35])
    )
    assert result.rewards == pytest.approx([first[0], 0, first[1], *second], abs=1e-5)
    assert result.metrics["rollout/raw_reward"] == statistics.fmean([10, 14, 19, 26, 35])
    assert result.metrics["rollout/dropped_samples"] == result.metrics["rollout/sample_errors"] == 1
    assert "1 sample(s) were dropped" in result.warnings[0] and "the judge is away" in result.warnings[0]
    data = build_train_data(result.samples, list(map(tensorize, result.samples)), result.raw_rewards, result.rewards)
    assert data["sample_indices"] == list(range(6))
    assert [int(mask.sum()) for mask in data["loss_masks"]] == [1, 0, 1, 1, 1, 1]
    assert generate(start([], f"--load-debug-rollout-data {dumps}")).rewards == result.rewards


def test_filters_and_hooks_see_only_the_survivors(start, serve, plugins):
    seen = []
    plugins.reward = failing_on(0, 1, 2, 4)
    plugins.keep = lambda args, group: seen.append([sample.index for sample in group]) or True
    plugins.mask = lambda args, groups: seen.append([[sample.index for sample in group] for group in groups])
    hooks = "--dynamic-sampling-filter-path plugins.keep --rollout-sample-filter-path plugins.mask"
    result = generate(start([serve()], f"{DROP} {hooks} --max-dropped-ratio 0.7"))
    assert seen == [[3, 5], [[3, 5]]]
    assert [sample.remove_sample for sample in result.samples] == [True, True, True, False, True, False]


def test_too_many_failures_end_the_run_and_a_resumed_one_tries_them_again(start, serve, plugins, tmp_path):
    plugins.reward, flags = failing_on(6, 7, 8, 9), f"{DROP} --save {tmp_path} --load {tmp_path}"
    runner = start([serve()], flags, is_async=True)
    generate(runner)
    with pytest.raises(RunError, match=r"(?s)4 of the 6 samples of round 1 .*--max-dropped-ratio 0.5.*judge is away"):
        generate(runner, 1)
    runner.save(0)
    plugins.reward, runner = failing_on(), start([serve()], flags, is_async=True)
    runner.load(0)
    assert generate(runner, 1).raw_rewards == [10 + index**2 for index in range(6, 12)]


def test_a_failed_group_reward_drops_its_group(start, serve, plugins):
    plugins.reward = lambda args, samples: [1 / samples[0].index] * 3
    result = generate(start([serve()], f"{DROP} --group-rm"))
    assert [sample.remove_sample for sample in result.samples] == [True] * 3 + [False] * 3
    assert (result.metrics["rollout/sample_errors"], result.metrics["rollout/dropped_samples"]) == (1, 3)


def test_an_evaluation_scores_the_survivors_and_counts_the_rest(start, serve, plugins, tmp_path):
    plugins.reward = failing_on(1)
    runner = start([serve()], f"{DROP} --eval-interval 1 --eval-prompt-data held {tmp_path}/prompts.jsonl")
    metrics, warnings = runner.evaluate(0)
    assert (metrics["eval/held"], metrics["eval/dropped_samples"]) == (statistics.fmean([10, 14, 19, 26]), 1)
    assert "the judge is away" in warnings[0]
    plugins.reward = failing_on(0, 1, 2)
    with pytest.raises(RunError, match="3 of the 5 samples of the evaluation of held"):
        runner.evaluate(0)


def test_a_retry_starts_from_a_fresh_sample_and_gives_up_at_its_limit(start, serve, plugins):
    calls = Counter()

    async def fail_twice(args, sample, sampling_params):
        sample = await generation.generate(args, sample, sampling_params)
        calls["generate", sample.index] += 1
        assert calls["generate", sample.index] > 2
        return sample

    def nan_once(args, sample):
        calls["reward", sample.index] += 1
        return sample.index if calls["reward", sample.index] > 1 else float("nan")

    plugins.generate, plugins.reward = fail_twice, nan_once
    result = generate(start([serve()], f"{RETRY} {GENERATE}"))
    assert [sample.response_length for sample in result.samples] == [1] * 6
    assert (result.raw_rewards, result.metrics["rollout/sample_errors"]) == (list(range(6)), 18)
    calls.clear()
    with pytest.raises(RunError, match=r"failure number 2\. Raise --max-sample-retries"):
        generate(start([serve()], f"{RETRY} {GENERATE} --max-sample-retries 1"))


def test_a_retry_does_not_see_what_the_failed_call_has_edited_in_place(start, serve, plugins):
    calls = Counter()

    async def agent(args, sample, sampling_params):
        sample.metadata["history"].append("turn")
        calls[sample.index] += 1
        assert calls[sample.index] > 2
        return await generation.generate(args, sample, sampling_params)

    plugins.generate, rows = agent, [{"input": "x", "label": 1, "metadata": {"history": []}}]
    result = generate(start([serve()], f"{RETRY} {GENERATE}", rows=rows))
    assert [sample.metadata["history"] for sample in result.samples] == [["turn"]] * 6


def test_a_dead_engine_is_not_the_failure_of_a_sample(start, serve, plugins):
    plugins.generate = generation.generate
    runner = start([serve()], f"{DROP} {GENERATE}")
    serve.stop_all()
    with pytest.raises(RunError, match="does not answer /model_info"):
        generate(runner)


def test_a_generate_function_that_hangs_is_shown_or_dropped(start, serve, plugins):
    async def wait_for_a_sandbox(args, sample, sampling_params):
        if sample.index == 4:
            await asyncio.Event().wait()
        return await generation.generate(args, sample, sampling_params)

    plugins.generate, flags = wait_for_a_sandbox, f"{GENERATE} --sample-timeout 1.5"
    with pytest.raises(RunError, match=r"(?s)1.5 s has passed in the generate function, on sample 4.*for_a_sandbox"):
        generate(start([serve()], flags))
    result = generate(start([serve()], f"{flags} {DROP}"))
    assert [sample.index for sample in result.samples if sample.remove_sample] == [4]


def test_a_plain_function_that_hangs_takes_none_of_those_that_queue_behind_it(start, serve, plugins):
    release, calls = threading.Event(), []

    def hang_first(args, sample):
        calls.append(sample.index)
        release.wait() if len(calls) == 1 else time.sleep(0.3)  # together, the others take longer than the deadline
        return 1

    plugins.reward = hang_first
    result = generate(start([serve()], f"{DROP} --sample-timeout 1.2"))
    release.set()
    assert [sample.index for sample in result.samples if sample.remove_sample] == calls[:1]
    assert "in hang_first" in result.warnings[0]


def test_a_reward_function_that_catches_its_timeout_has_still_failed(start, serve, plugins):
    async def reward(args, sample):
        try:
            await asyncio.sleep(60 if sample.index == 1 else 0)
        except BaseException:
            return 0.0
        return 1.0

    plugins.reward = reward
    result = generate(start([serve()], f"{DROP} --sample-timeout 1"))
    assert [sample.index for sample in result.samples if sample.remove_sample] == [1]
    assert result.metrics["rollout/raw_reward"] == 1


def test_a_reward_that_a_failed_call_has_left_in_its_sample_is_not_kept(start, serve, plugins):
    failed = set()

    async def reward(args, sample):
        sample.reward = 0.0
        if sample.index not in failed:
            failed.add(sample.index)
            raise ConnectionError("the judge is away")
        return 1.0

    plugins.reward = reward
    assert generate(start([serve()], RETRY)).raw_rewards == [1] * 6


def test_a_generate_function_that_gives_nan_is_called_again(start, serve, plugins):
    calls = Counter()

    async def nan_once(args, sample, sampling_params):
        sample = await generation.generate(args, sample, sampling_params)
        calls[sample.index] += 1
        sample.reward = sample.index if calls[sample.index] > 1 else float("nan")
        return sample

    plugins.generate = nan_once
    assert generate(start([serve()], f"{RETRY} {GENERATE}")).raw_rewards == list(range(6))


def test_a_sample_that_a_plugin_gave_up_for_a_dead_engine_gets_no_reward(start, serve, plugins):
    async def give_up(args, sample, sampling_params):
        with pytest.raises(RunError):
            await generation.generate(args, sample, sampling_params)
        sample.status, sample.reward = sample.Status.FAILED, 0.0
        return sample

    plugins.generate = give_up
    runner = start([serve()], GENERATE)
    serve.stop_all()
    with pytest.raises(RunError, match="does not answer /model_info"):
        generate(runner)


def test_a_surplus_group_goes_back_to_the_buffer_without_its_failures(start, serve, plugins):
    is_away, surplus = True, set()

    async def reward(args, sample):
        if not is_away:
            return sample.index
        if sample.group_index >= 2:
            surplus.add(sample.index)
            while not generation.GenerateState(args).aborted:
                await asyncio.sleep(0.01)
            raise ConnectionError("the judge is away")
        while len(surplus) < 6:
            await asyncio.sleep(0.01)
        return 0.0

    plugins.reward = reward
    runner = start([serve()], f"{DROP} --partial-rollout --over-sampling-batch-size 4")
    generate(runner)
    is_away = False
    runner._args.over_sampling_batch_size = 2  # so that the round has the buffer's groups alone
    result = generate(runner, 1)
    assert result.raw_rewards == list(range(6, 12))
    assert [(sample.response_length, sample.remove_sample) for sample in result.samples] == [(1, False)] * 6


def test_a_sample_may_take_longer_than_the_rounds_deadline_if_its_own_says_so(start, serve, plugins):
    async def reward(args, sample):
        await asyncio.sleep(60 if sample.index == 1 else 0)
        return 1.0

    plugins.reward = reward
    result = generate(start([serve()], f"{DROP} --sample-timeout 1.5 --distributed-timeout-minutes 0.01"))
    assert result.metrics["rollout/dropped_samples"] == 1
