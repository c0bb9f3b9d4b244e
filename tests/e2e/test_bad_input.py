"""Mistakes end with exit code 2 and their cause, before any actor starts."""

import json

import pytest

from tests.runs import run_script


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--rollout-batchsize 4", "Did you mean --rollout-batch-size?"),
        ("--prompt-data /no/such.jsonl", "/no/such.jsonl"),
        ("--input-key question", "question"),
        ("--hidden-size 128", "--hidden-size: the flags say 128, config.json says 64"),
        ("--hf-checkpoint /no/such/model", "is not a folder"),
        ("--ref-load tests", "no model.safetensors"),
        ("--custom-rm-path tests.plugins.missing", "defines no 'missing'"),
        ("--custom-megatron-init-path no_such.plugin", "Cannot import"),
        ("--rollout-data-transport pigeon", "unknown"),
        ("--max-host-memory-gib 0.5", "the host is short of"),
        ("--sglang-max-total-tokens 4", "KV cache"),
        ("--recompute-granularity full --recompute-num-layers 2", "does not divide"),
    ],
)
def test_mistake(flags, cause, job, tmp_path):
    done = run_script("train.py", f"{job} --num-rollout 1 --run-dir {tmp_path}/run {flags}", timeout=60)
    assert done.returncode == 2
    assert cause in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "run").exists()  # which is made before Ray starts


def test_a_dry_run_opens_no_path():
    done = run_script("train.py", "--dry-run --hf-checkpoint /no --prompt-data /no --rollout-batch-size 3 --colocate")
    assert json.loads(done.stdout).items() >= {"global_batch_size": 3, "offload_train": True, "ref_load": "/no"}.items()


def test_help_lists_the_flags():
    text = run_script("train.py", "--help").stdout
    assert "--memory-guard {error,warn,off}" in text
    assert "--offload-train, --no-offload-train" in text
