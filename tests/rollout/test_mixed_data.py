"""Several sources in --prompt-data."""

import json
import random
from collections import Counter

import pytest

from slime.config import parse_config
from slime.config.mix import prompt_limit, source_args
from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.core.sample import Sample
from slime.data.cursor import PromptCursor
from slime.data.mixed_cursor import MixedCursor
from slime.data.prompt_rows import PromptRow
from slime.rollout.checks import check_rollout
from slime.rollout.sglang_rollout import generate
from slime.utils.http_utils import post


def cursor_over(count):
    return PromptCursor([PromptRow("", "a", n, {}) for n in range(count)], DataConfig(rollout_shuffle=True))


def mix_of(weights=None, **sizes):
    return MixedCursor({name: cursor_over(size) for name, size in sizes.items()}, weights)


def take(cursor, count):
    samples = [cursor.take(2)[1] for _ in range(count)]
    return [(item.metadata.get("source_name"), item.label, item.group_index, item.index) for item in samples]


def labels(taken, source):
    return [label for name, label, *_ in taken if name == source]


def test_every_stretch_has_the_shares_and_each_source_its_own_order():
    rng = random.Random(0)
    for _ in range(20):
        weights = [rng.uniform(0.01, 5) for _ in "abc"]
        taken, start = take(mix_of(weights, a=3, b=7, c=40), 100), rng.randrange(60)
        counts = Counter(name for name, *_ in taken[start : start + 32])
        assert all(
            abs(counts[name] - 32 * weight / sum(weights)) < 2 for name, weight in zip("abc", weights, strict=True)
        )
        assert [ids[2:] for ids in taken] == [(group, 2 * group + 1) for group in range(100)]
        assert labels(taken, "b") == labels(take(cursor_over(7), len(labels(taken, "b"))), None)


def test_without_weights_an_epoch_takes_each_prompt_once():
    cursor = mix_of(a=3, b=7, c=1)
    assert [len({taken[:2] for taken in take(cursor, 11)}) for _ in range(50)] == [11] * 50


@pytest.mark.parametrize("count", [0, 4, 23])
def test_a_mix_resumes_exactly(count, tmp_path):
    first, second = (mix_of([0.7, 0.3], a=3, b=7) for _ in range(2))
    take(first, count)
    first.save(tmp_path, 0, first.position, {"metadata": 1})
    saved, notices = second.load(tmp_path, 0)
    assert (saved["metadata"], notices) == (1, [])
    assert take(second, 30) == take(first, 30)


def test_a_source_goes_on_when_the_mix_changes(tmp_path):
    alone = labels(take(cursor_over(7), 40), None)
    cursors = cursor_over(7), mix_of([1, 1], a=3, b=7), mix_of([9, 1], b=7, a=3), mix_of(b=7, c=2), cursor_over(7)
    seen, said = [], []
    for number, cursor in enumerate(cursors):
        said.append(" ".join(cursor.load(tmp_path, number - 1)[1]))
        taken = take(cursor, 5)
        seen += labels(taken, None) + labels(taken, "b")
        cursor.save(tmp_path, number, cursor.position, {})
    assert seen == alone[: len(seen)]
    assert "has no source a" in said[1] and said[2] == "" and "go on where b was" in said[4]
    assert "has the source a, and this run does not" in said[3] and "has no source c" in said[3]
    assert "7 prompts shuffled with seed 42 in the source b" in mix_of(b=8, c=2).load(tmp_path, 3)[1][0]


def parse(*words):
    return parse_config(["--rollout-batch-size", "2", *words], 0)


def test_one_source_stays_a_string_and_several_get_names():
    args = parse("--prompt-data", "a.jsonl", "--prompt-options", '{"input_key": "q"}').flat()
    assert (args.prompt_data, args.input_key, args.prompt_options) == ("a.jsonl", "q", None)
    paths = ["x/train.jsonl", "y/train.csv", "openai/gsm8k:main", "a b.parquet@[:5]", "a b.parquet@[5:]"]
    sources = source_args(parse("--prompt-data", *paths).flat())
    assert list(sources) == ["x-train", "y-train", "gsm8k-main", "a-b-4", "a-b-5"]
    assert [own.prompt_data for own in sources.values()] == paths


def test_the_plan_takes_the_longest_prompt_of_any_source():
    flags = ["--prompt-data", "a.jsonl", "b.jsonl", "--prompt-options", "{}", '{"rollout_max_prompt_len": 900}']
    assert prompt_limit(parse(*flags, "--rollout-max-prompt-len", "100")) == 900
    assert prompt_limit(parse(*flags)) is None


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--prompt-weights", "1"], "1 value.* 2 source"),
        (["--prompt-weights", "1", "0"], "greater than 0"),
        (["--prompt-weights", "1", "nan"], "--prompt-weights nan"),
        (["--prompt-options", "{}"], "1 value.* 2 source"),
        (["--prompt-options", "{}", "input_key=q"], "takes JSON"),
        (["--prompt-options", "{}", "[]"], "dictionary"),
        (["--prompt-options", "{}", '{"inputkey": "q"}'], "Source b .*Did you mean input_key"),
        (["--prompt-options", "{}", '{"lr": 1}'], "cannot set lr. It may set name, input_key"),
        (["--prompt-options", "{}", '{"input_key": 1}'], "input_key 1 is not supported"),
        (["--prompt-options", "{}", '{"name": "a"}'], "Two sources"),
        (["--prompt-options", "{}", '{"name": "c/d"}'], "metric names"),
        (["--prompt-options", "{}", '{"group_rm": true}'], "needs custom_rm_path"),
    ],
)
def test_mistakes_in_the_flags(words, cause):
    with pytest.raises(UsageError, match=cause):
        parse("--prompt-data", "a.jsonl", "b.jsonl", *words)


@pytest.fixture
def mixed(tmp_path, plugins):
    """The flags of three sources, which differ in format, columns, reward and generate function."""

    async def anew(args, sample, sampling_params):  # which drops the metadata
        return await generate(args, Sample(sample.group_index, sample.index, prompt=sample.prompt), sampling_params)

    plugins.anew, plugins.of_group = anew, lambda args, samples: [{"mine": len(samples)}] * len(samples)
    (tmp_path / "quiz.csv").write_text("question,answer\n" + "".join(f"q{number},7\n" for number in range(3)))
    (tmp_path / "chat.jsonl").write_text(json.dumps({"messages": [{"role": "user", "content": "Hi"}]}))
    quiz = {"input_key": "question", "label_key": "answer", "rm_type": "f1"}
    chat = {"name": "talk", "input_key": "messages", "label_key": None, "apply_chat_template": True, "group_rm": True}
    chat |= {
        "custom_rm_path": "plugins.of_group",
        "reward_key": "mine",
        "custom_generate_function_path": "plugins.anew",
    }

    def mixed(**changes):
        options = " ".join(json.dumps(own, separators=",:") for own in ({}, quiz | changes, chat))
        paths = " ".join(str(tmp_path / name) for name in ("prompts.jsonl", "quiz.csv", "chat.jsonl"))
        return f"--prompt-data {paths} --prompt-weights 2 1 1 --prompt-options {options} --rollout-batch-size 4"

    return mixed


def test_each_source_has_its_own_columns_reward_and_metrics(mixed, start, serve, configure, tmp_path):
    flags, url = f"{mixed()} --rollout-shuffle --save {tmp_path} --load {tmp_path} --num-rollout 9", serve()
    check_rollout(configure(flags))
    runner = start([url], flags)
    assert (runner.prompt_count, runner.longest_prompt) == (9, 21)
    assert "a mix of 50.0% prompts (5 prompts), 25.0% quiz (3 prompts), 25.0% talk" in runner.notices[0]
    result = runner.generate(0, lambda sample: None)
    for sample, reward in zip(result.samples, result.raw_rewards, strict=True):
        expected = {"prompts": ("x", sample.index % 2), "quiz": ("q", 1), "talk": ("<", 3)}
        assert (sample.prompt[0], reward) == expected[sample.metadata["source_name"]]
        assert sample.get_reward_value(configure(flags).flat()) == reward
    logged = {key.removeprefix("rollout/source/"): value for key, value in result.metrics.items()}
    assert [logged[f"{name}/share"] for name in ("prompts", "quiz", "talk")] == [0.5, 0.25, 0.25]
    assert [logged[f"{name}/raw_reward"] for name in ("prompts", "quiz", "talk")] == [0.5, 1, 3]

    runner.save(0)
    following = [runner.generate(number, lambda sample: None).samples for number in (1, 2, 3)]
    resumed = start([url], flags)
    resumed.load(0)
    assert [resumed.generate(number, lambda sample: None).samples for number in (1, 2, 3)] == following


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"input_key": "q"}, "has no column 'q'"),
        ({"rm_type": "maths"}, "maths is unknown"),
        ({"custom_rm_path": "plugins.absent"}, "defines no 'absent'"),
    ],
)
def test_a_mistake_names_its_source_before_launch(changes, cause, mixed, configure):
    with pytest.raises(UsageError, match=f"Source quiz: .*{cause}"):
        check_rollout(configure(mixed(**changes)))


def test_an_evaluation_set_takes_nothing_of_the_sources(mixed, start, serve, tmp_path):
    row = {"input": "a", "label": 7, "metadata": {"source_name": "talk"}}
    (tmp_path / "held.jsonl").write_text(json.dumps(row))
    flags = f"{mixed()} --eval-interval 1 --eval-prompt-data held {tmp_path}/held.jsonl"
    assert start([serve()], flags, reward="--rm-type f1").evaluate(0)[0]["eval/held"] == 1


@pytest.mark.parametrize("is_the_runs", [False, True])
def test_one_source_has_an_agent_and_the_other_a_template(is_the_runs, start, engine_url, configure, plugins, tmp_path):
    async def agent(args, sample, base_url):
        body = {"model": "policy", "messages": [{"role": "user", "content": sample.prompt}]}
        await post(f"{base_url}/chat/completions", body)
        return 5

    plugins.agent, path, key = agent, tmp_path / "prompts.jsonl", "agent_function_path"
    options = ({}, {key: None}) if is_the_runs else ({key: "plugins.agent"}, {})
    words = " ".join(json.dumps(own, separators=",:") for own in options)
    flags = f"--prompt-data {path} {path} --prompt-options {words} --apply-chat-template --num-rollout 1"
    flags += " --agent-function-path plugins.agent" * is_the_runs
    check_rollout(configure(flags))
    result = start([engine_url], flags).generate(0, lambda sample: None)
    found = {(item.metadata["source_name"], item.prompt[0], item.reward == 5) for item in result.samples}
    assert found == {("prompts-1", "x", True), ("prompts-2", "<", False)}
    assert result.metrics["rollout/source/prompts-1/raw_reward"] == 5
