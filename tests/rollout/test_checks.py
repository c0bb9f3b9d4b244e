import subprocess
import sys
from pathlib import Path

import pytest

from slime.core.errors import UsageError
from slime.rollout.checks import check_rollout

MATH = "--rm-type math"
NONZERO = "slime.rollout.filter_hub.dynamic_sampling_filters.check_reward_nonzero_std"
TEACHER = "--custom-rm-path slime.rollout.on_policy_distillation.reward_func"
SFT = "--rollout-function-path slime.rollout.sft_rollout.generate_rollout --n-samples-per-prompt 1"
GOOD = {"input": "a", "label": 1}


@pytest.mark.parametrize(
    "reward, row, cause",
    [
        ("", GOOD, "No reward is given"),
        ("--rm-type maths", GOOD, "maths is unknown. Use --rm-type math"),
        (f"{MATH} --reward-key score", GOOD, "Leave --reward-key out"),
        (f"{MATH} --prompt-data absent.jsonl", GOOD, "does not exist"),
        (f"{MATH} --input-key question", GOOD, "columns are: 'input', 'label'"),
        (f"{MATH} --save-debug-rollout-data {__file__}/a/{{rollout_id}}", GOOD, "not a folder that you can write to"),
        (MATH, GOOD | {"label": None}, "line 2.*label None"),
        (MATH, GOOD | {"label": float("nan")}, "line 2.*not a finite number"),
        (MATH, GOOD | {"label": {"truth": 1}}, "line 2.*column.field"),
        (MATH, GOOD | {"metadata": {"rm_type": "f2"}}, "line 2.*rm_type 'f2'"),
        (MATH, GOOD | {"input": [{"role": "user", "content": "a"}]}, "line 2.*Add --apply-chat-template"),
        ("--custom-rm-path no_such_module.reward", GOOD, "--custom-rm-path: Cannot import"),
        ("--custom-rm-path plugins.absent", GOOD, "defines no 'absent'"),
        ("--custom-rm-path math.pi", GOOD, r"must be a function of \(args, sample\)"),
        ("--custom-generate-function-path plugins.reward", GOOD, r"function of \(args, sample, sampling_params\)"),
        (f"{MATH} --rollout-function-path plugins.reward", GOOD, r"\(args, rollout_id, data_source, evaluation\)"),
        (f"{MATH} --rollout-sample-filter-path plugins.reward", GOOD, "is async"),
        (f"{MATH} --rollout-sample-hook-path plugins.absent --rollout-sample-hook-path plugins.reward", GOOD, "absent"),
        (f"{MATH} --data-source-path fractions.Fraction", GOOD, "lacks get_samples, add_samples"),
        (f"{MATH} --data-source-path slime.rollout.data_source.RolloutDataSource --partial-rollout", GOOD, "no buffer"),
        (f"{MATH} --debug-train-only", GOOD, "starts no engines"),
        (f"{MATH} --reward-clip 1 --custom-convert-samples-to-train-data-path a.b", GOOD, "Leave --reward-clip out"),
        (f"{MATH} --n-samples-per-prompt 1 --dynamic-sampling-filter-path {NONZERO}", GOOD, "drops every group"),
        (f"{MATH} --use-opd --opd-type sglang", GOOD, "the reward asks the teacher"),
        (TEACHER, GOOD, "needs --rm-url"),
        (f"{TEACHER} --rm-url http://localhost/generate", GOOD, "Nothing reads"),
        (f"{SFT} --apply-chat-template", GOOD, "Drop --apply-chat-template"),
        (SFT, GOOD, "line 1: SFT needs a list"),
    ],
)
def test_mistakes_are_named(configure, reward, row, cause):
    with pytest.raises(UsageError, match=cause):
        check_rollout(configure(reward=reward, rows=[GOOD, row]))


def test_math_needs_labels(configure):
    with pytest.raises(UsageError, match="needs --label-key"):
        check_rollout(configure(reward=MATH).updated(label_key=None))


def test_a_plugin_that_fails_at_import_shows_where(configure, tmp_path, monkeypatch):
    (tmp_path / "broken_plugin.py").write_text("import json\nlimit = 1 / 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(UsageError, match=r'(?s)broken_plugin.py", line 2.*ZeroDivisionError'):
        check_rollout(configure(reward="--custom-rm-path broken_plugin.reward"))


def test_a_replay_needs_only_the_dumps_of_the_rounds_that_are_left(configure, tmp_path):
    for name in "2.pt", "3.pt":
        (tmp_path / name).touch()
    flags = f"--load-debug-rollout-data {tmp_path}/{{rollout_id}}.pt --load {tmp_path} --prompt-data absent"
    with pytest.raises(UsageError, match="no dump for round 0"):
        check_rollout(configure(f"{flags} --num-rollout 4", reward=""))
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1\n")
    check_rollout(configure(f"{flags} --num-rollout 4", reward=""))
    with pytest.raises(UsageError, match=r"no dump for round 4.*Use --num-rollout 4"):
        check_rollout(configure(f"{flags} --num-rollout 9", reward=""))


def test_a_replay_finds_its_first_round_in_the_home_folder(configure, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "2.pt").touch()
    (tmp_path / "latest_checkpointed_iteration.txt").write_text("1\n")
    check_rollout(configure("--load-debug-rollout-data ~/{rollout_id}.pt --load ~ --num-rollout 3", reward=""))


def test_checks_and_plugin_imports_load_nothing_heavy():
    script = """
import sys
import slime.utils.arguments, slime.utils.async_utils, slime.utils.http_utils, slime.utils.misc, slime.utils.types
import slime.rollout.sglang_rollout, slime.rollout.filter_hub.dynamic_sampling_filters
from slime.config import parse_config
from slime.rollout.checks import check_rollout
check_rollout(parse_config(sys.argv[1:], gpu_count=0))
print(sorted({"torch", "transformers", "ray", "sympy"} & set(sys.modules)))
"""
    flags = """--prompt-data examples/quickstart/prompts.jsonl --input-key prompt --label-key label
        --rollout-batch-size 4 --custom-rm-path examples.quickstart.reward.last_number_is_label"""
    root = Path(__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", script, *flags.split()], cwd=root, timeout=120) == b"[]\n"
