import asyncio
import inspect
import subprocess
import sys
from argparse import Namespace
from decimal import Decimal

import pytest
from aiohttp import web

from slime.config.sections import RewardConfig
from slime.core.errors import RunError, UsageError
from slime.data.prompt_rows import PromptRow
from slime.rollout import rm_hub
from slime.rollout.generation import score_trajectory
from slime.rollout.rm_hub import remote
from slime.rollout.sglang_rollout import GenerateState, generate, generate_and_rm_group
from slime.utils.types import Sample

CHOICES = {"choices": ["red", "dark green", "-1", "1"]}


def flags(**values):
    return Namespace(**RewardConfig(**values).model_dump())


def reward(rm_type, response, label=None, metadata=None, **values):
    sample = Sample(prompt="Why?", response=response, label=label, metadata=metadata or {})
    return asyncio.run(rm_hub.async_rm(flags(rm_type=rm_type, **values), sample))


@pytest.mark.parametrize(
    "rm_type, response, label, expected",
    [
        ("math", r"\boxed{7}", 7, 1),
        ("boxed_math", r"\boxed{7}", 7, 1),
        ("deepscaler", r"\boxed{6}</think>\boxed{7}", "7", 1),
        ("deepscaler", r"###Response \boxed{7}", 7.0, 1),
        ("deepscaler", r"\boxed{7}</think>So 7.", 7, 0),
        ("deepscaler", r"\boxed{7}", 7, 0),
        ("f1", "The Eiffel Tower!<|im_end|>", "eiffel tower", 1),
        ("f1", "tower of London", "Eiffel Tower", 2 * (1 / 3 * 1 / 2) / (1 / 3 + 1 / 2)),
        ("f1", "go go go", "go", 2 * (1 / 3) / (1 / 3 + 1)),
        ("f1", "yes indeed", "yes", 0),
        ("f1", "", "Paris", 0),
        ("f1", "1889", 1889.0, 1),
        ("f1", "NYC", ["New York", "nyc"], 1),
        ("boxed_f1", r"It is \boxed{Paris}.", "Paris", 1),
        ("boxed_f1", "Paris", "Paris", 0),
        ("boxed_gpqa", r"Answer: A, no, \boxed{B}", "B", 1),
    ],
)
def test_rewards(rm_type, response, label, expected):
    assert reward(rm_type, response, label) == pytest.approx(expected)
    if rm_type == "deepscaler":
        assert rm_hub.get_deepscaler_rule_based_reward(response, label) == expected
    assert rm_hub.take_grader_failures() == []


@pytest.mark.parametrize(
    "response, pred",
    [
        ("Answer: 3\nNo.\nAnswer: 1,000<|im_end|>", "1000"),
        ("**Answer:** $1000$.\nThat is all.", "1000"),
        ("Final answer:\n$\\boxed{1000}$", "1000"),
        ("Answer: 1001", "1001"),
        (r"\boxed{1000}", "[INVALID]"),
        ("Answer: 1000\n" + "x" * 300, "[INVALID]"),
    ],
)
def test_dapo(response, pred):
    expected = {"score": 1 if pred == "1000" else -1, "acc": pred == "1000", "pred": pred}
    assert reward("dapo", response, 1000.0) == rm_hub.math_dapo_utils.compute_score(response, "1,000") == expected


@pytest.mark.parametrize(
    "response, letter",
    [
        ("B<|im_end|>", "B"),
        ("The answer is A.</think>The answer is **(C)**. Option D is wrong.", "C"),
        ("Answer: A\nNo, wait.\nAnswer: D", "D"),
        ("the answer is b.", "B"),
        ("The answer is a matter of taste. A guess: C", "C"),
        ("B is correct, unlike C.", "B"),
        (r"Not D. \boxed{\text{A}}", "A"),
        (r"\boxed{-1}", "C"),
        ("It must be dark green.", "B"),
        ("red or dark green", None),
        ("Answer: E", None),
    ],
)
def test_gpqa_finds_the_choice(response, letter):
    assert [label for label in "ABCD" if reward("gpqa", response, label, CHOICES)] == list(letter or "")


@pytest.mark.parametrize("label, extra", [("(b)", {}), (1, {}), ("Dark green", {}), (None, {"correct_letter": "B"})])
def test_gpqa_labels(label, extra):
    assert [reward("gpqa", f"Answer: {letter}", label, CHOICES | extra) for letter in "AB"] == [0, 1]


def test_random_gives_both_values():
    samples = [Sample() for _ in range(64)]
    assert set(asyncio.run(rm_hub.batched_async_rm(flags(rm_type="random"), samples))) == {0, 1}


def test_a_row_overrides_the_flag():
    assert [reward("math", "7", "7", metadata) for metadata in ({}, {"rm_type": "f1"})] == [0, 1]


@pytest.mark.parametrize("rm_type", ["math", "f1", "gpqa"])
def test_a_useless_label_counts_as_a_failure(rm_type):
    assert reward(rm_type, "B", None) == 0
    (failure,) = rm_hub.take_grader_failures()
    assert "holds no answer" in failure and "response: 'B'" in failure


def test_a_server_gives_the_reward_after_a_retry(serve):
    bodies = []

    async def score(body):
        bodies.append(body)
        return web.json_response({"score": 0.5}, status=503 if len(bodies) == 1 else 200)

    assert reward("boxed_remote_rm", r"\boxed{7}", Decimal(7), rm_url=f"{serve(score)}/generate") == {"score": 0.5}
    assert bodies == [{"prompt": "Why?", "response": "7", "label": "7"}] * 2


@pytest.mark.parametrize("hangs, cause", [(True, "no reply within 0.2 s"), (False, "attempt 1 with 500")])
def test_a_failing_server_ends_the_run_and_its_key_stays_hidden(serve, monkeypatch, hangs, cause):
    async def fail(body):
        await asyncio.sleep(60 * hangs)
        return web.Response(status=500)

    monkeypatch.setattr(remote, *(("DEADLINE_SECONDS", 0.2) if hangs else ("ATTEMPTS", 1)))
    with pytest.raises(RunError, match=f"(?s){cause}.*--rm-url.*Why") as failure:
        reward("remote_rm", "7", rm_url=f"{serve(fail)}/generate?key=hunter2")
    assert "hunter2" not in str(failure.value)


@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_reply_past_the_limit_is_refused_and_not_asked_for_again(serve, is_compressed):
    calls = []

    async def flood(body):
        calls.append(body)
        response = web.Response(body=b"1" + b" " * remote.LARGEST_REPLY)
        if is_compressed:  # its stated length is then small
            response.enable_compression()
        return response

    with pytest.raises(RunError, match=r"more than 32 MiB.*--rm-url") as failure:
        reward("remote_rm", "7", rm_url=f"{serve(flood)}/generate?key=hunter2")
    assert len(calls) == 1
    assert "hunter2" not in str(failure.value)


def test_a_plugin_gets_keywords_and_may_build_on_the_built_in_reward(plugins):
    async def with_bonus(args, sample, **kwargs):
        return await rm_hub.async_rm(args, sample) + kwargs["bonus"]

    plugins.reward = with_bonus
    args, sample = flags(rm_type="f1", custom_rm_path="plugins.reward"), Sample(response="x", label="x")
    assert asyncio.run(rm_hub.async_rm(args, sample, bonus=2)) == 3


def test_aborted_and_scored_samples_are_left_alone():
    samples = [Sample(response="x", label="x", **extra) for extra in ({"status": Sample.Status.ABORTED}, {"reward": 0})]
    samples.append(Sample(response="x", label="x"))
    asyncio.run(score_trajectory(flags(rm_type="f1", group_rm=True), samples[2]))
    assert samples[2].reward is None
    for sample in samples:
        asyncio.run(score_trajectory(flags(rm_type="f1"), sample))
    assert [sample.reward for sample in samples] == [None, 0, 1]


def test_group_rm_leaves_a_group_with_an_aborted_sample_alone(start, serve, plugins):
    scored = []

    async def abort_the_second(args, sample, sampling_params):
        if sample.index != 1:
            return await generate(args, sample, sampling_params)
        sample.status = Sample.Status.ABORTED
        return sample

    async def rank(args, samples):
        scored.append([sample.index for sample in samples])
        return [0, 1, 2]

    def rollout(args, rollout_id, source, evaluation=False):
        params = GenerateState(args).sampling_params
        groups = [asyncio.run(generate_and_rm_group(args, group, params)) for group in source.get_samples(3)]
        return groups[1:]

    plugins.generate, plugins.reward, plugins.rollout = abort_the_second, rank, rollout
    paths = "--custom-generate-function-path plugins.generate --rollout-function-path plugins.rollout"
    start([serve()], f"--group-rm {paths}").generate(0, lambda sample: None)
    assert scored == [[3, 4, 5], [6, 7, 8]]


def test_group_rm_scores_each_group_in_one_call(start, serve, plugins):
    calls = []

    async def rank(args, samples):
        calls.append([sample.index for sample in samples])
        return [0, 1, 2]

    plugins.reward = rank
    assert start([serve()], "--group-rm").generate(0, lambda sample: None).raw_rewards == [0, 1, 2] * 2
    assert sorted(calls) == [[0, 1, 2], [3, 4, 5]]


@pytest.mark.parametrize(
    "values, label, metadata, cause",
    [
        ({"rm_type": "maths"}, 1, {}, "maths is unknown. Use --rm-type math"),
        ({"rm_type": "ifbench"}, 1, {}, "ifbench is not built.*--custom-rm-path"),
        ({"rm_type": "dapo"}, 1, {}, "--reward-key score"),
        ({"rm_type": "f1", "reward_key": "score"}, 1, {}, "Leave --reward-key out"),
        ({"rm_type": "boxed_remote_rm"}, 1, {}, "needs --rm-url"),
        ({}, 1, {"rm_type": "dapo"}, "line 2: the metadata's rm_type 'dapo'.*--reward-key score"),
        ({"rm_type": "deepscaler"}, None, {}, "line 2.*label None.*--label-key"),
        ({"rm_type": "gpqa"}, "blue", CHOICES, "line 2.*not one of A, B, C, D"),
        ({"rm_type": "math"}, "", {"rm_type": "random"}, None),
        ({"rm_type": "dapo", "reward_key": "score"}, 1, {}, None),
        ({"rm_type": "mine", "custom_rm_path": "plugins.reward"}, None, {}, None),
    ],
)
def test_mistakes_are_found_early(values, label, metadata, cause):
    arguments = RewardConfig(**values), PromptRow("line 2", "Why?", label, metadata)
    if cause is None:
        return rm_hub.check_reward(*arguments)
    with pytest.raises(UsageError, match=cause):
        rm_hub.check_reward(*arguments)


@pytest.mark.parametrize("rm_type, part", [("deepscaler", "</think>"), ("boxed_f1", r"\boxed"), (None, "too hard")])
def test_the_hint_fits_the_type(rm_type, part):
    assert part in rm_hub.flat_reward_hint(RewardConfig(rm_type=rm_type))


def test_signatures_are_slimes():
    for function, names in {
        rm_hub.async_rm: "args sample kwargs",
        rm_hub.batched_async_rm: "args samples kwargs",
        rm_hub.grade_answer_verl: "solution_str ground_truth",
        rm_hub.get_deepscaler_rule_based_reward: "response label",
        rm_hub.math_utils.extract_answer: "passage",
        rm_hub.math_dapo_utils.compute_score: "solution_str ground_truth strict_box_verify",
    }.items():
        assert list(inspect.signature(function).parameters) == names.split()
        assert inspect.iscoroutinefunction(function) == names.startswith("args")


def test_imports_are_light():
    script = """
import sys, slime.rollout.rm_hub, slime.utils.data, slime.utils.mask_utils, slime.utils.processing_utils
print(sorted({"torch", "sympy", "transformers", "ray"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], timeout=120) == b"[]\n"
