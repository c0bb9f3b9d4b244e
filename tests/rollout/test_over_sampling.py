"""Filters, the abort of the surplus, and partial rollout."""

import asyncio

import pytest

from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.rollout.fully_async_rollout import generate_rollout_fully_async
from slime.rollout.sglang_rollout import generate as default_generate

NONZERO = "--dynamic-sampling-filter-path slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
PARTIAL = "--rollout-batch-size 1 --over-sampling-batch-size 2 --partial-rollout"


def generate(runner, rollout_id=0):
    return runner.generate(rollout_id, lambda sample: None)


def groups_of(result):
    return sorted({sample.group_index for sample in result.samples})


@pytest.fixture
def stalling(serve):
    """Holds each request of an even length until an abort, which ends it with three tokens. The others end soon."""
    held, bodies = [], []

    async def answer(body):
        bodies.append(body)
        if len(body["input_ids"]) % 2:
            return await asyncio.sleep(0.2)
        held.append(event := asyncio.Event())
        await event.wait()
        return {"finish_reason": {"type": "abort"}, "output_token_logprobs": [[-2.0, 66, None]] * 3}

    return serve(answer, on_abort=lambda: [event.set() for event in held]), bodies


def test_dropped_groups_are_replaced_counted_and_shown_to_the_hook(start, serve, plugins):
    seen = []
    plugins.reward = lambda args, sample: sample.index % 2 if sample.group_index in (1, 3) else 1
    plugins.look = lambda args, groups, get_samples: seen.extend(group[0].group_index for group in groups)
    flags = f"{NONZERO} --rollout-all-samples-process-path plugins.look --sglang-server-concurrency 1"
    result = generate(start([serve()], flags))
    assert (groups_of(result), seen) == ([1, 3], [0, 1, 2, 3])
    assert result.metrics["rollout/dynamic_filter/drop_zero_std_1.0"] == 2


def test_a_filter_that_passes_nothing_stops_the_run_unless_it_falls_back(start, serve, plugins):
    async def flat(args, sample, sampling_params):
        return Sample(tokens=[1, 2], response_length=1, reward=0)

    plugins.flat, flags = flat, f"--custom-generate-function-path plugins.flat {NONZERO}"
    with pytest.raises(RunError, match=r"dropped 256 groups in a row \(zero_std_0.0: 256\)"):
        generate(start([serve()], flags))
    assert groups_of(generate(start([serve()], f"{flags}_with_fallback"))) == [0, 1]


def test_without_partial_rollout_the_surplus_is_aborted_and_left(start, stalling):
    runner = start([stalling[0]], "--rollout-batch-size 1 --over-sampling-batch-size 2")
    results = [generate(runner, rollout_id) for rollout_id in range(2)]
    assert [groups_of(result) for result in results] == [[0], [2]]
    assert results[0].metrics["rollout/surplus_groups"] == 1


@pytest.mark.parametrize("masks", [False, True])
def test_an_aborted_group_goes_on_after_a_resume(start, stalling, tmp_path, plugins, masks):
    url, bodies = stalling
    flags = f"{PARTIAL} --save {tmp_path} --load {tmp_path}" + " --mask-offpolicy-in-partial-rollout" * masks
    rows = [{"input": text, "label": 0} for text in ("x", "xx", "yy")]
    first, second = start([url], flags, rows=rows), start([url], flags, rows=rows)
    assert groups_of(generate(first)) == [0]
    first.save(0)
    second.load(0)
    result = generate(second, 1)
    assert groups_of(result) == [1]
    for sample in result.samples:
        assert (sample.tokens[2:], sample.rollout_log_probs) == ([66, 66, 66, 55], [-2, -2, -2, -1])
        assert (sample.loss_mask, sample.metadata) == ([int(not masks)] * 3 + [1], {"start_rollout_id": 0})
    assert {body["sampling_params"]["max_new_tokens"] for body in bodies if len(body["input_ids"]) == 5} == {3}


def test_an_async_resume_with_a_buffer_neither_skips_nor_repeats(start, stalling, tmp_path):
    flags = f"{PARTIAL} --save {tmp_path} --load {tmp_path}"
    options = {"rows": [{"input": text, "label": 0} for text in ("x", "xx", "yy", "zz", "ww")], "is_async": True}
    first, second = (start([stalling[0]], flags, **options) for _ in range(2))
    results = [generate(first, rollout_id) for rollout_id in range(2)]
    first.save(0)
    second.load(0)
    assert generate(second, 1).samples == results[1].samples
    assert [groups_of(generate(second, rollout_id)) for rollout_id in (2, 3)] == [[2], [3]]


def test_a_buffer_filter_chooses_and_must_remove(start, stalling, plugins):
    plugins.choose = lambda args, rollout_id, buffer, count: [buffer.pop()]
    runner = start(
        [stalling[0]],
        f"{PARTIAL} --over-sampling-batch-size 3 --buffer-filter-path plugins.choose",
        rows=[{"input": "x" * length, "label": 0} for length in (1, 2, 2, 2, 2, 2)],
    )
    assert [groups_of(generate(runner, rollout_id)) for rollout_id in range(2)] == [[0], [2]]
    plugins.choose = lambda args, rollout_id, buffer, count: buffer[:1]
    with pytest.raises(RunError, match="remove them from the buffer"):
        generate(runner, 2)


def test_the_real_engine_is_aborted_and_a_continued_sample_is_the_one_it_would_have_been(start, engine_url, plugins):
    async def uneven(args, sample, sampling_params):
        length = {0: 20, 1: 300}.get(sample.group_index, 500)
        return await default_generate(args, sample, sampling_params | {"max_new_tokens": length, "ignore_eos": True})

    plugins.uneven = uneven
    flags = "--custom-generate-function-path plugins.uneven --rollout-batch-size 1 --n-samples-per-prompt 1"
    plugins.wrapper, path = generate_rollout_fully_async, "plugins.wrapper"
    runners = start([engine_url], f"{flags} --rollout-function-path {path}"), start([engine_url], flags)
    [continued], [whole] = ([generate(runner, index) for index in range(2)][1].samples for runner in runners)
    assert (len(continued.weight_versions), len(whole.weight_versions)) == (2, 1)
    assert (continued.tokens, continued.response_length) == (whole.tokens, 300)
