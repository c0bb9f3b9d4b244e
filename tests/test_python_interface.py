"""`slime.train` and `slime.plan`, as far as they need no run."""

import functools
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import slime
from slime import api
from slime.commands import plan
from slime.config import parse_config
from slime.core.plugins import check_importable, load_function, pickled
from tests import plugins, runs
from tests.memory.test_plan import SHORT


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def args_of(monkeypatch):
    """Returns the `args` of the run that `slime.train` would start."""

    def args_of(**options):
        found = []

        def drive(argv):
            found.append(parse_config(argv, 0).flat())
            Path(found[0].run_dir, "logs").mkdir(parents=True, exist_ok=True)

        monkeypatch.setattr(api, "_drive", drive)
        assert slime.train(rollout_batch_size=2, **options).run_dir == Path(found[0].run_dir)
        return found[0]

    return args_of


def test_keywords_win_over_flags_and_those_over_the_file(args_of, tmp_path):
    (tmp_path / "base.yaml").write_text("lr: 1\nseed: 1\nclip_grad: 5\nrollout_shuffle: true\nlabel_key: a")
    options = {"lr": np.float64(3), "rollout_shuffle": False, "label_key": None, "save": Path("a b")}
    args = args_of(config="base.yaml", flags="--lr 2 --seed 2", sglang_page_size=4, **options)
    assert (args.lr, args.seed, args.clip_grad, args.sglang_page_size) == (3, 2, 5, 4)
    assert (args.rollout_shuffle, args.label_key, args.save) == (False, None, "a b")
    assert args_of().run_dir != args.run_dir


def test_a_function_goes_by_its_path_or_else_by_value(args_of):
    calls = []
    sources = [{"path": "a.csv", "custom_rm_path": lambda args, sample: calls.append(sample) or len(calls)}, "b.csv"]
    hooks = [functools.partial(max, 7)]
    args = args_of(custom_rm_path=plugins.even_tokens, prompt_data=sources, rollout_sample_hook_path=hooks)
    assert args.custom_rm_path == "tests.plugins.even_tokens"
    assert load_function(args.rollout_sample_hook_path[0])(3) == 7
    path = args.prompt_options[0]["custom_rm_path"]
    assert [load_function(path)(None, None) for _ in range(2)] == [1, 2] and not calls


def test_a_stored_function_that_cannot_be_run_is_named(tmp_path):
    name, content = pickled(lambda: 1, "custom_rm_path")
    for load in load_function, check_importable:
        (tmp_path / name).write_bytes(content.replace(b"Python 3.", b"Python 2.", 1))
        with pytest.raises(slime.UsageError, match=r"Python 2\..*Python 3\..*again"):
            load(str(tmp_path / name))
        with pytest.raises(slime.UsageError, match="All nodes must see"):
            load(str(tmp_path / "gone" / name))


def test_a_mistake_raises_and_leaves_no_folder(tmp_path):
    lock, base = threading.Lock(), {"rollout_batch_size": 2, "colocate": True, "num_rollout": 1, "hf_checkpoint": "."}
    for options, cause in [
        ({"num_rolout": 1}, "Did you mean --num-rollout"),
        ({"custom_rm_path": lambda args, sample: lock}, "custom_rm_path runs in another process.*lock"),
        ({"rm_type": len}, "rm_type holds a builtin"),
        ({"custom_rm_path": lambda sample: 1}, r"^--custom-rm-path .*lambda.* must be a function of \(args, sample\)"),
    ]:
        with pytest.raises(slime.UsageError, match=cause):
            slime.train(prompt_data="a.jsonl", **base | options)
    assert not list(tmp_path.glob("runs/*"))


@pytest.mark.parametrize(("gib", "search"), [(80, False), (1, False), (80, True)])
def test_a_plan_is_that_of_the_command(gib, search, capsys):
    found = slime.plan(flags=SHORT, max_gpu_memory_gib=gib, max_host_memory_gib=999, search=search)
    words = f"{SHORT} --max-gpu-memory-gib {gib} --max-host-memory-gib 999 {'--search' * search}".split()
    assert (plan.main(words), capsys.readouterr().out) == (int(gib == 1), f"{found}\n")
    plan.main([*words, "--json"])
    assert json.loads(capsys.readouterr().out) == json.loads(json.dumps(found.details))
    assert found.fits == (gib == 80)


def test_importing_the_package_imports_nothing_else():
    code = "import sys, slime; assert 'pydantic' not in sys.modules; slime.train; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], env=runs.environment(), check=True)


@pytest.mark.slow
def test_a_type_checker_finds_wrong_keywords(tmp_path):
    lines = [
        "slime.train(lr=1e-5, custom_rm_path=len, prompt_data=[{'path': 'a', 'weight': 1}]).run_dir.name",
        "slime.train(lr='high')",
        "slime.plan(num_rolout=1)",
    ]
    (tmp_path / "user.py").write_text("\n".join(["import slime", *lines]))
    options = ["--config-file", str(runs.ROOT / "pyproject.toml"), "--cache-dir", str(runs.ROOT / ".mypy_cache")]
    command = [sys.executable, "-m", "mypy", *options, str(tmp_path / "user.py")]
    found = subprocess.run(command, cwd=runs.ROOT, capture_output=True, text=True).stdout
    assert [line.split(":")[1] for line in found.splitlines() if ": error:" in line] == ["3", "4"], found
