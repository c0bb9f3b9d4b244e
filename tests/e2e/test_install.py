"""An installed slime needs no checkout. Each test makes a new environment, so it needs a package index."""

import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests.runs import ROOT

REWARD = """
async def even_tokens(args, sample, **kwargs):
    return sum(token % 2 == 0 for token in sample.tokens[-sample.response_length :])
"""
JOB = """--hf-checkpoint model --ref-load converted --prompt-data prompts.jsonl --custom-rm-path rewards.even_tokens
    --colocate --lr 1e-3 --num-rollout 3 --rollout-batch-size 2 --n-samples-per-prompt 4 --rollout-max-response-len 8"""


def run(folder, *command, expect=0):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"RAY_ADDRESS": "local"}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert done.returncode == expect, done.stdout + done.stderr
    return done.stdout + done.stderr


def weights(folder):
    return {name: value.float() for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


@pytest.fixture
def repository(tmp_path):
    """The working tree as a commit would have it."""
    copy = tmp_path / "repository"
    for name in run(ROOT, "git", "ls-files", "--cached", "--others", "--exclude-standard").splitlines():
        if (ROOT / name).is_file():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, copy / name)
    for step in "init", "add --all", "-c user.name=test -c user.email=test@localhost commit --message all":
        run(copy, "git", *step.split())
    return copy


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_slime_converts_and_trains(origin, repository, tmp_path, request):
    venv, work = tmp_path / "venv", tmp_path / "work"
    run(tmp_path, sys.executable, "-m", "venv", venv)
    request.addfinalizer(lambda: shutil.rmtree(venv))  # gigabytes
    package = f"git+{repository.as_uri()}"
    if origin == "wheel":
        run(repository, venv / "bin/pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ".")
        package = next(tmp_path.glob("slime-*.whl")).as_uri()
    run(tmp_path, venv / "bin/pip", "install", "--constraint", ROOT / "requirements/cpu.lock", package)
    installed = next(venv.glob("lib/*/site-packages/slime"))
    assert not [
        name for name in run(repository / "slime", "git", "ls-files").split() if not (installed / name).exists()
    ]
    shutil.rmtree(repository)

    def slime(words, expect=0):
        return run(work, venv / "bin/slime", *words.split(), expect=expect)

    work.mkdir()
    (work / "rewards.py").write_text(REWARD)
    (work / "prompts.jsonl").write_text("".join(json.dumps({"input": f"Count to {n}."}) + "\n" for n in range(8)))
    slime("make-random-checkpoint --preset tiny --save model")
    slime("convert-hf-to-torch-dist --hf-checkpoint model --save converted")
    slime(f"plan {JOB}")
    assert slime(f"train {JOB} --save saved").count("| reward") == 3
    for name in "converted", "saved":
        slime(f"convert-torch-dist-to-hf --input-dir {name} --output-dir {name}-hf --origin-hf-dir model")
    first, back, trained = (weights(work / name) for name in ("model", "converted-hf", "saved-hf"))
    assert first and first.keys() == back.keys() == trained.keys()
    assert all(torch.equal(first[name], back[name]) for name in first)
    assert not any(torch.equal(first[name], trained[name]) for name in first)
    slime("doctor")

    fix = shlex.split(slime(f"train {JOB} --rollout-engine sglang", expect=2).partition("Run: ")[2])
    package = package.replace("git+file://", "git+file://localhost")
    assert fix[:2] == ["pip", "install"] and fix[2].startswith(f"slime[gpu] @ {package}")
