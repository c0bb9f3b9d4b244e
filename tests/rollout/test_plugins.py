import asyncio
import dataclasses
import threading

import pytest

from slime.core.errors import RunError
from slime.utils.http_utils import post
from slime.utils.types import Sample

GENERATE = "--custom-generate-function-path plugins.generate"


def generate(runner, rollout_id=0):
    return runner.generate(rollout_id, lambda sample: None)


def answered(sample, **fields):
    return dataclasses.replace(sample, **{"tokens": [1, 2, 3], "response_length": 2} | fields)


def test_a_generate_function_holds_turns_with_the_engine(start, engine_url, plugins):
    async def two_turns(args, sample, sampling_params, evaluation):
        url = f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate"
        sample.tokens = list(sample.prompt.encode())
        for _ in range(2):
            params = sampling_params | {"ignore_eos": True}
            reply = await post(url, {"input_ids": sample.tokens, "sampling_params": params, "return_logprob": True})
            log_probs, tokens, _ = zip(*reply["meta_info"]["output_token_logprobs"], strict=True)
            sample.append_response_tokens(tokens=tokens, log_probs=log_probs, meta_info=reply["meta_info"])
            sample.append_response_tokens(tokens=[10], trainable=evaluation)
        return sample

    plugins.generate = two_turns
    runner = start([engine_url], GENERATE)
    result = generate(runner)
    assert [sample.loss_mask for sample in result.samples] == [([1] * 6 + [0]) * 2] * 6
    assert result.raw_rewards == [0, 1] * 3
    assert all(sample.tokens[-7:] != sample.tokens[-14:-7] for sample in result.samples)


def test_an_episode_of_several_samples_is_scored_as_a_list_and_counts_once(start, serve, plugins):
    async def episode(args, sample, sampling_params):
        return [answered(sample, rollout_id=sample.index) for _ in range(4 if sample.index == 0 else 1)]

    async def reward(args, samples):
        return [3 * (sample.index == 0) for sample in samples]

    plugins.generate, plugins.reward = episode, reward
    runner = start([serve()], f"{GENERATE} --rollout-batch-size 1 --disable-grpo-std-normalization")
    assert generate(runner).rewards == [2, 2, 2, 2, -1, -1]


def test_a_sample_may_bring_its_reward_or_name_its_function(start, serve, plugins):
    async def fresh(args, sample, sampling_params):
        extra = [{"reward": 5}, {"custom_rm_path": "plugins.other"}, {}][sample.index]
        return answered(Sample(), **extra)

    plugins.generate, plugins.other = fresh, lambda args, sample: 9
    assert generate(start([serve()], f"{GENERATE} --rollout-batch-size 1")).raw_rewards == [5, 9, 0]


def test_async_plugins_keep_one_loop_and_plain_ones_stay_off_it(start, serve, plugins):
    loop_threads, reward_threads = set(), set()

    async def note(args, sample, sampling_params):
        loop_threads.add((asyncio.get_running_loop(), threading.current_thread()))
        return answered(sample)

    def reward(args, sample):
        reward_threads.add(threading.current_thread())
        return {"score": sample.index > 8, "other": "text"}

    plugins.generate, plugins.reward = note, reward
    runner = start([serve()], f"{GENERATE} --reward-key score")
    assert [generate(runner, index).raw_rewards for index in range(2)] == [[0] * 6, [0, 0, 0, 1, 1, 1]]
    ((_, loop_thread),) = loop_threads
    assert len(reward_threads) == 1 and loop_thread not in reward_threads


@pytest.mark.parametrize("error", [KeyError, SystemExit, asyncio.CancelledError])
def test_an_exception_comes_with_its_traceback_and_sample(start, serve, plugins, error):
    async def picky(args, sample):
        if sample.index == 4:
            raise error("no such key")
        return 1

    plugins.reward = picky
    expected = f"(?s)plugins.reward failed on sample 4:.*prompt: 'xx'.*response: '7'.*in picky.*{error.__name__}"
    with pytest.raises(RunError, match=expected):
        generate(start([serve()]))


def test_a_cancelled_sample_does_not_go_missing_in_silence(start, serve, plugins):
    async def give_up(args, sample):
        if sample.index == 4:
            asyncio.current_task().cancel()
        return await asyncio.sleep(0, 1)

    plugins.reward = give_up
    with pytest.raises(RunError, match="cancelled the tasks of 1 samples"):
        generate(start([serve()]))


@pytest.mark.parametrize(
    "reward, flags, cause",
    [
        (float("nan"), "", "finite number, but gave nan to sample"),
        (float("inf"), "", "gave inf"),
        ("1", "", "gave '1'"),
        (None, "", "gave None"),
        ([1], "", r"gave \[1\]"),
        ({"score": 1}, "", "keys score.*--reward-key"),
        ({"score": 1}, "--reward-key acc", "keys score.*--reward-key"),
        (1, "--reward-key acc", "not a dict"),
    ],
)
def test_an_unusable_reward_is_an_error(start, serve, plugins, reward, flags, cause):
    plugins.reward = lambda args, sample: reward
    with pytest.raises(RunError, match=f"--custom-rm-path plugins.reward.*{cause}"):
        generate(start([serve()], flags))


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda sample: None, "must return a Sample"),
        (lambda sample: [], "must return a Sample"),
        (lambda sample: answered(sample, response_length=3), "not a prompt and then a response"),
        (lambda sample: answered(sample, loss_mask=[1]), "loss_mask has 1 entries"),
        (lambda sample: answered(sample, status=Sample.Status.ABORTED), "it was aborted"),
        (lambda sample: [answered(sample), answered(sample)], "Give them one rollout_id"),
        (lambda sample: [answered(sample)], "must return as many rewards"),
    ],
)
def test_an_unusable_sample_is_an_error(start, serve, plugins, make, cause):
    plugins.generate, plugins.reward = lambda args, sample, params: make(sample), lambda args, sample: 1
    with pytest.raises(RunError, match=cause):
        generate(start([serve()], GENERATE))


def test_a_generate_function_without_any_reward_is_an_error(start, serve, plugins):
    plugins.generate = lambda args, sample, params: answered(sample)
    with pytest.raises(RunError, match="set no reward"):
        generate(start([serve()], GENERATE, reward=""))


def test_the_deadline_holds_when_a_plugin_blocks_the_loop(start, serve, plugins):
    release = threading.Event()

    async def block(args, sample, sampling_params):
        release.wait(60)

    plugins.generate = block
    with pytest.raises(RunError, match=f"waiting for {GENERATE}"):
        generate(start([serve()], f"{GENERATE} --distributed-timeout-minutes 0.02"))
    release.set()
