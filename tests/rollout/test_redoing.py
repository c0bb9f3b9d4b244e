"""A round that was cut short keeps its whole groups, in memory and in a checkpoint."""

import asyncio
import threading

import pytest
from aiohttp import web

from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.utils.async_utils import run
from slime.utils.http_utils import post


def generate(runner, rollout_id=0):
    return runner.generate(rollout_id, lambda sample: None).samples


def recording(serve, lengths):
    async def record(body):
        lengths.append(len(body["input_ids"]))

    return serve(record)


def test_an_interrupted_round_generates_only_the_groups_that_were_not_whole(start, serve):
    arrivals, finished, again = [], [], []

    async def hold_one_of_the_second_group(body):
        arrivals.append(len(body["input_ids"]))
        if arrivals[-1] == 2 and arrivals.count(2) == 1:
            await asyncio.Event().wait()

    def interrupt_after_five(sample):
        finished.append(sample)
        if len(finished) == 5:
            for _ in range(50):  # a group counts as whole some turns of the loop after its last sample is reported
                run(asyncio.sleep(0))
            threading.Thread(target=runner.interrupt).start()

    runner = start([serve(hold_one_of_the_second_group)])
    with pytest.raises(RunError, match="interrupted"):
        runner.generate(0, interrupt_after_five)
    runner.connect(start.addresses([recording(serve, again)]))
    assert [(item.index, item.response_length) for item in generate(runner)] == [(index, 1) for index in range(6)]
    assert again == [2] * 3
    assert generate(runner, 1)[0].index == 6


def test_a_group_that_is_scored_as_one_keeps_nothing_of_the_attempt_that_failed(start, serve, plugins):
    arrivals, scored = [], []

    async def fail_the_third(body):
        arrivals.append(body)
        if len(arrivals) == 3:
            await asyncio.sleep(0.5)  # the other two wait for it by then
            return web.Response(status=500)

    async def reward(args, samples):
        scored.append([sample.index for sample in samples])
        return [0] * len(samples)

    plugins.reward = reward
    runner = start([serve(fail_the_third)], "--group-rm --rollout-batch-size 1 --distributed-timeout-minutes 0.3")
    with pytest.raises(RunError, match="with 500"):
        generate(runner)
    runner.connect(start.addresses([serve()]))
    generate(runner)
    assert scored == [[0, 1, 2]]


def test_a_plugin_that_swallows_an_engines_death_does_not_get_its_failures_trained_on(start, serve, plugins):
    async def swallow(args, sample, sampling_params):
        sample.tokens = [1]
        try:
            await post(f"http://{args.sglang_router_ip}:{args.sglang_router_port}/generate", {}, max_retries=1)
        except RunError:
            sample.status = Sample.Status.FAILED
        return sample

    async def refuse(body):
        return web.Response(status=400)

    plugins.generate, url = swallow, serve(refuse)
    runner = start([url], "--use-fault-tolerance --custom-generate-function-path plugins.generate")
    assert {sample.status for sample in generate(runner)} == {Sample.Status.FAILED}  # by the plugin's own fault
    serve.stop_all()
    with pytest.raises(RunError, match="does not answer"):
        generate(runner, 1)


@pytest.mark.parametrize(("is_async", "size", "generated"), [(True, 3, []), (False, 3, [3, 4]), (True, 2, [3, 4])])
def test_a_checkpoint_holds_the_prefetched_round(is_async, size, generated, start, serve, tmp_path):
    flags, lengths = f"--save {tmp_path} --load {tmp_path}", []
    first = start([serve()], flags, is_async=True)
    rounds = [generate(first, rollout_id) for rollout_id in range(3)]
    first.save(0)  # as the guard does, if it stops round 1 while round 2 is generated
    second = start([recording(serve, lengths)], f"{flags} --n-samples-per-prompt {size}", is_async=is_async)
    second.load(0)
    samples = generate(second, 1)
    assert sorted(set(lengths)) == generated
    assert samples == rounds[1] if size == 3 else [sample.label for sample in samples] == [3, 3, 4, 4]
    assert bool(generated) == any("generated again" in notice for notice in second.notices)
