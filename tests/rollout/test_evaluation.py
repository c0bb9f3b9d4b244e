import json

import pytest
import torch

from slime.core.errors import RunError, UsageError
from slime.rollout.checks import check_rollout
from slime.rollout.eval_sets import eval_sets
from slime.utils.eval_config import EvalDatasetConfig


@pytest.fixture
def held_out(tmp_path):
    path = tmp_path / "held_out.jsonl"
    path.write_text("".join(json.dumps({"input": "e" * size, "q": "q", "label": 7}) + "\n" for size in (8, 9)))
    return path


@pytest.fixture
def with_file(tmp_path, held_out):
    def with_file(text):
        (tmp_path / "eval.yaml").write_text(text.replace("FILE", str(held_out)))
        return f"--eval-interval 1 --eval-config {tmp_path}/eval.yaml"

    return with_file


def test_evaluation_changes_nothing_of_training(start, engine_url, held_out, tmp_path):
    flags = f"""--eval-interval 1 --eval-prompt-data {held_out} --n-samples-per-eval-prompt 2 --eval-max-response-len 3
        --rollout-max-prompt-len 6 --dump-details {tmp_path}"""
    runner, plain = start([engine_url], flags), start([engine_url])
    metrics, warnings = runner.evaluate(4)
    assert (runner.longest_prompt, runner.longest_eval_sample, warnings) == (9, 12, [])
    expected = {"": 0.5, "-pass@1": 0.5, "-pass@2": 1, "-truncated_ratio": 1, "/response_len/max": 3}
    assert {key: metrics[f"eval/aime{key}"] for key in expected} == expected
    assert len(torch.load(tmp_path / "rollout_data/eval_4.pt", weights_only=True)["samples"]) == 4
    assert (tmp_path / "tokenizer/tokenizer.json").is_file()
    ours, theirs = ([item.tokens for item in each.generate(0, lambda sample: None).samples] for each in (runner, plain))
    assert ours == theirs


def test_a_set_wins_over_the_defaults_and_those_over_the_flags(start, serve, plugins, with_file):
    asked = set()

    async def record(body):
        params = body["sampling_params"]
        asked.add((len(body["input_ids"]), params["temperature"], params["top_k"], params["top_p"]))

    plugins.reward = lambda args, sample: {"score": 0, "acc": sample.metadata["worth"]}
    flags = with_file("""eval:
      defaults: {temperature: 0.5, top_k: 5}
      datasets:
        - {name: a, path: "FILE@[:1]", temperature: 0, metadata_overrides: {worth: 3}}
        - {name: b, path: FILE, input_key: q, rm_type: f1, custom_rm_path: null, reward_key: null}""")
    flags += " --eval-top-k 2 --eval-top-p 0.9 --reward-key score --eval-reward-key acc --num-rollout 0"
    metrics, _ = start([serve(record)], flags).evaluate(0)
    assert asked == {(8, 0, 5, 0.9), (1, 0.5, 5, 0.9)}
    assert (metrics["eval/a"], metrics["eval/b"]) == (3, 1)


def test_the_flags_of_evaluation_take_the_place_of_trainings(configure, held_out):
    flags = f"""--eval-interval 1 --eval-prompt-data {held_out} --eval-temperature 0 --eval-input-key q
        --eval-label-key input --eval-tool-key kit --rollout-top-p 0.8"""
    [only] = eval_sets(configure(flags).flat())
    expected = {"rollout_temperature": 0, "input_key": "q", "label_key": "input", "tool_key": "kit"}
    assert vars(only.args).items() >= (expected | {"rollout_top_p": 0.8}).items()


@pytest.mark.parametrize(
    "text, cause",
    [
        ("eval: {sets: []}", "must hold only"),
        ("eval: {datasets: [{name: a}]}", "Set a .*path: field required"),
        ("eval: {datasets: {a: {path: FILE, temprature: 1}}}", "Did you mean temperature"),
        ("eval: {datasets: {a: {path: FILE, top_k: 0}}}", "no token"),
        ("eval: {datasets: [{name: a, path: FILE}, {name: a, path: FILE}]}", "Two evaluation sets"),
        ("eval: {datasets: {openai/gsm8k: {path: FILE}}}", "openai/gsm8k has a /"),
        ("eval: {datasets: {a: {path: absent.jsonl}}}", "set a: .*does not exist"),
        ("eval: {datasets: {a: {path: FILE, rm_type: maths}}}", "set a: .*maths is unknown"),
        ("eval: {datasets: {a: {path: FILE, label_key: answer}}}", "set a: .*no column 'answer'"),
        ("eval: {datasets: {a: {path: FILE, custom_rm_path: plugins.absent}}}", "set a: .*defines no"),
    ],
)
def test_mistakes_are_named_before_launch(configure, with_file, text, cause):
    with pytest.raises(UsageError, match=cause):
        check_rollout(configure(with_file(text), reward="--rm-type math"))


def test_only_evaluating_needs_no_training_prompts(configure, held_out):
    config = configure(f"--num-rollout 0 --eval-interval 1 --eval-prompt-data a {held_out}").updated(prompt_data=None)
    check_rollout(config)
    with pytest.raises(UsageError, match="takes pairs"):
        check_rollout(config.updated(eval_prompt_data=["a", "b", "c"]))


def test_an_evaluation_function_and_its_log_hook(start, plugins, held_out):
    plugins.own = lambda args, rollout_id, source, evaluation: {"own": {"rewards": [1, 0, 0, 0]}} if rollout_id else []
    plugins.log = lambda rollout_id, args, data, extra: rollout_id == 2
    flags = f"""--eval-interval 1 --eval-prompt-data {held_out} --eval-function-path plugins.own
        --n-samples-per-eval-prompt 2 --custom-eval-rollout-log-function-path plugins.log"""
    runner = start([], flags)
    assert runner.evaluate(1) == ({"eval/own": 0.25, "eval/own-pass@1": 0.25, "eval/own-pass@2": 0.5}, [])
    assert runner.evaluate(2) == ({}, [])
    with pytest.raises(RunError, match=r"plugins\.own must return"):
        runner.evaluate(0)


def test_a_limit_of_its_own_leaves_out_long_prompts(start, serve, held_out):
    runner = start([serve()], f"--eval-interval 1 --eval-prompt-data {held_out} --eval-max-prompt-len 8")
    assert runner.longest_prompt == 8
    assert any("1 of 2 prompts have more than 8 tokens (--eval-max-prompt-len)" in text for text in runner.notices)


def test_a_plugin_finds_the_sets_in_its_args(start, serve, plugins, with_file, held_out):
    seen = []
    plugins.log = lambda rollout_id, args, data, extra: seen.extend([args.eval_max_context_len, *args.eval_datasets])
    flags = with_file("eval: {datasets: [{name: a, path: FILE, rm_type: f1, top_k: 5, metadata_overrides: {b: 2}}]}")
    flags += " --eval-temperature 0.5 --rollout-max-context-len 99 --custom-eval-rollout-log-function-path plugins.log"
    start([serve()], flags).evaluate(0)
    context, chosen = seen
    assert isinstance(chosen, EvalDatasetConfig) and (context, chosen.temperature, chosen.top_k) == (99, 0.5, 5)
    assert chosen.cache_key == ("a", str(held_out), "input", "label", "tools", "metadata")
    assert chosen.inject_metadata({"b": 1, "c": 3}) == {"rm_type": "f1", "b": 2, "c": 3}
