"""--config, and the file that repeats a run."""

import json
import shlex

import pytest

from slime.commands import plan
from slime.config import parse_config
from slime.config.config_file import config_text
from slime.core.errors import UsageError
from slime.observability.run_folder import RunFolder
from tests.memory.test_plan import SHORT
from tests.stored.interface import call

BASE = "rollout_batch_size: 2\ncolocate: true\n"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def parse(flags, is_async=False):
    return parse_config(shlex.split(flags), 1, is_async)


def from_file(content, flags="", base=BASE):
    with open("own.yaml", "w") as file:
        file.write(base + content)
    return parse(f"--config own.yaml {flags}")


@pytest.mark.parametrize(
    ("content", "flags"),
    [
        ("lr: 1e-5\n--weight-decay: 0\nmemory_guard: off", "--lr 1e-5 --weight-decay 0 --memory-guard off"),
        ("label_key: 010\nsave: 2025-01-01\nload: 1.10", "--label-key 010 --save 2025-01-01 --load 1.10"),
        ("rollout_stop: ['--end', no, a b]", "--rollout-stop=--end no 'a b'"),
        ("rollout_shuffle: yes\nbalance_data: false\nlabel_key:\nrollout_stop: []", "--rollout-shuffle"),
        ("fused_kernels: false\noffload_train: false", "--no-fused-kernels --no-offload-train"),
        ("no_fused_kernels: true\nno_offload_train: false\nrewards_normalization: true", "--no-fused-kernels"),
        ("sglang_page_size: 0\nsglang_a: true\nsglang_b: false\nfp16: false", "--sglang-page-size 0 --sglang-a"),
        ("train_env_vars: {A: b}\nswiglu: true", """--train-env-vars '{"A": "b"}' --swiglu"""),
        (
            "prompt_data:\n- {path: a.csv, weight: 3, input_key: q}\n- {path: b.csv, weight: 1}",
            """--prompt-data a.csv b.csv --prompt-weights 3 1 --prompt-options '{"input_key": "q"}' {}""",
        ),
    ],
)
def test_a_file_gives_what_its_flags_give_and_so_does_the_file_of_that_run(content, flags):
    expected = parse(f"--rollout-batch-size 2 --colocate {flags}")
    for config in from_file(content), from_file(config_text(expected.command_line), base=""):
        assert (config.flat(), config.notices, config.given) == (expected.flat(), expected.notices, expected.given)


def test_the_command_line_wins_and_so_does_a_later_file(tmp_path):
    content = "lr: 1\nseed: 1\nno_offload_train: true\nrollout_sample_hook_path: [a.b, c.d]\nrollout_shuffle: true"
    (tmp_path / "later.yaml").write_text("lr: 2\nseed: 2\nrollout_shuffle: false")
    from_file(content)
    args = parse("--lr 3 --offload-train --rollout-sample-hook-path e.f --config own.yaml later.yaml").flat()
    assert (args.lr, args.seed, args.offload_train, args.rollout_shuffle) == (3, 2, True, False)
    assert args.rollout_sample_hook_path == ["e.f"]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("num_rolout: 3", "Did you mean --num-rollout"),
        ("rollout_shufle: false", "Did you mean --rollout-shuffle"),
        ("optimizer_options:\n  lr: 1", "Unknown flag --optimizer-options"),
        ("lr: 1\nlr: 2", "twice, in lines 3 and 4"),
        ("lr: [1, 2]", "takes one value"),
        ("lr: true", "no switch"),
        ("rollout_shuffle: 'false'", "is a switch"),
        ("rollout_stop: [a, [b]]", "holds a list"),
        ("fp16: true", "is refused"),
        ("lr: 1\n\tseed: 2", "line 4"),
        ("lr: !!python/name:os.getcwd ''", "Cannot read"),
        ("config: other.yaml", "cannot name another"),
        ("format_version: 2", "Upgrade slime"),
        ("prompt_data: [{path: a, weight: 1}, b]", "all or none"),
        ("train_env_vars: {A: 2025-01-01}", "Quote a date"),
        pytest.param("#" * 1_000_000, "more than 1,000,000", id="large"),
    ],
)
def test_a_mistake_names_the_file(content, cause):
    with pytest.raises(UsageError, match=f"(?s)In --config own.yaml: .*{cause}"):
        from_file(content)


def test_a_run_writes_its_flags_without_secrets_and_keeps_the_users_file(tmp_path):
    secrets = """--wandb-key hunter2 --rm-url http://me:hunter2@host --train-env-vars '{"HF_TOKEN": "hunter2"}'"""
    config = parse(f"--rollout-batch-size 2 --rollout-num-gpus 1 --run-dir out {secrets}", is_async=True)
    for _ in range(2):
        RunFolder(config)
    text = (tmp_path / "out/run.yaml").read_text()
    assert "hunter2" not in text and "Give --rm-url again" in text and not (tmp_path / "out/repeat.yaml").exists()
    again = parse("--config out/run.yaml")
    assert (again.is_async, again.run.run_dir, again.reward.rm_url) == (True, None, None)
    (tmp_path / "out/run.yaml").write_text(BASE)
    RunFolder(config)
    assert [(tmp_path / f"out/{name}.yaml").read_text() for name in ("run", "repeat")] == [BASE, text]


def test_a_plan_takes_the_file(tmp_path, capsys):
    flags = f"{SHORT} --max-gpu-memory-gib 80"
    (tmp_path / "run.yaml").write_text(config_text(parse(flags).command_line))
    plans = [(plan.main([*words.split(), "--json"]), capsys.readouterr().out) for words in (flags, "--config run.yaml")]
    assert json.loads(plans[0][1])["phases"] and plans[0] == plans[1]


@pytest.mark.parametrize("command", ["train", "train-async"])
def test_the_training_commands_take_the_file(command, tmp_path):
    (tmp_path / "run.yaml").write_text("rollout_batch_size: 2\nrollout_num_gpus: 1\nlr: 0.25\n")
    code, output = call("slime", f"{command} --config run.yaml --dry-run")
    assert code == 0 and '"lr": 0.25' in output


@pytest.mark.parametrize("command", ["convert-hf-to-torch-dist", "selftest"])
def test_other_commands_say_that_they_take_no_file(command, capsys):
    assert call("slime", f"{command} --config run.yaml")[0] == 2
    assert "takes no --config" in capsys.readouterr().err


def test_each_launch_line_of_thudm_slime_survives_the_file(shared):
    repeated = 0
    for path in shared.glob("launch-lines/*.args"):
        try:
            config = parse_config([*shlex.split(path.read_text(), comments=True), "--dry-run"], 8)
        except UsageError:
            continue
        with open("run.yaml", "w") as file:
            file.write(config_text(config.command_line))
        assert parse_config(["--config", "run.yaml", "--dry-run"], 8).shown() == config.shown(), path
        repeated += 1
    assert repeated > 5
