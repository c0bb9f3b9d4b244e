"""The flags of THUDM/slime's own scripts, and of ours."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from slime.commands import train as train_command
from slime.config import parse_config
from slime.models.flags import checked_spec, spec_from_flags
from slime.models.layout import check_layout
from tests.runs import ROOT, environment

PROMPTS = ROOT / "examples/quickstart/prompts.jsonl"
TWO = "--actor-num-gpus-per-node 2"
# With the GPU counts and sizes that take the place of the real ones.
LINES = {
    "qwen3-4B-grpo": TWO,
    "qwen3-4B-ppo-disaggregated": "--rollout-num-gpus 2 --megatron-config-path examples/ppo/roles.yaml",
    "qwen3-30B-A3B-moe": f"""{TWO} --tensor-model-parallel-size 2 --expert-model-parallel-size 2
        --rollout-num-gpus-per-engine 2 --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 32""",
    "qwen3-4B-base-sft": f"{TWO} --prompt-data examples/sft/conversations.jsonl --num-epoch 1",
}
TINY = f"""--num-layers 7 --hidden-size 64 --ffn-hidden-size 96 --num-attention-heads 4 --num-query-groups 2
    --kv-channels 32 --vocab-size 500 --load RUN_DIR/saved --save RUN_DIR/saved --prompt-data {PROMPTS}
    --rollout-batch-size 4 --rollout-max-response-len 8"""
RL = f"""--num-rollout 2 --n-samples-per-prompt 2 --global-batch-size 8 --eval-prompt-data aime {PROMPTS}@[0:2]
    --eval-max-response-len 8"""


def line_of(shared, name):
    return (shared / "launch-lines" / f"{name}.args").read_text()


@pytest.mark.parametrize("name", [*LINES, "glm4-9B"])
def test_a_line_passes_a_dry_run(name, shared, capsys):
    words = line_of(shared, name).split()
    assert train_command.main([*words, "--dry-run"], is_async="sft" in name) == 0
    assert json.loads(capsys.readouterr().out)["hf_checkpoint"] in words


def test_every_line_passes_a_dry_run(shared, capsys):
    lines = list((shared / "launch-lines").glob("*.args"))
    assert len(lines) >= 17
    for path in lines:
        words, is_async = path.read_text().split(), path.stem.endswith(("async", "sft"))
        assert train_command.main([*words, "--dry-run"], is_async) == 0, path.name
        assert json.loads(capsys.readouterr().out)["hf_checkpoint"] in words
        parse_config([*words, "--dry-run"], gpu_count=8, is_async=is_async)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("deepseek-r1", "DeepSeek-R1"),
        ("mimo-7B-eagle-speculative", "MiMo-7B-Base"),
        ("minimax-m2", "MiniMax-M2"),
        ("moonlight-16B-A3B", "Moonlight-16B-A3B"),
    ],
)
def test_a_lines_shape_flags_describe_its_model(name, model, shared, tmp_path):
    shutil.copy(shared / "data/configs" / f"{model}.json", tmp_path / "config.json")
    without_drafts = re.sub(r"--sglang-speculative\S+\s+\S+", "", line_of(shared, name))  # these configs are in FP8
    config = parse_config(without_drafts.split(), gpu_count=8)
    spec = checked_spec(config.model, tmp_path)
    check_layout(config, spec)
    assert spec_from_flags(config.model).parameter_count == pytest.approx(spec.parameter_count, rel=1e-5)


@pytest.mark.parametrize("name", ["mimo-7B-eagle-speculative", "moonlight-16B-A3B"])
def test_a_line_for_a_newer_family_passes_a_dry_run(name, shared, capsys):
    words = line_of(shared, name).split()
    assert train_command.main([*words, "--dry-run"]) == 0
    assert json.loads(capsys.readouterr().out)["enable_mtp_training"] == ("--enable-mtp-training" in words)


@pytest.mark.slow
@pytest.mark.parametrize("name", LINES)
def test_a_line_runs_at_a_tiny_size(name, shared, presets, train, tmp_path):
    model, is_sft = presets["tiny-moe" if "moe" in name else "tiny"], "sft" in name
    sizes = f"{TINY} {'--global-batch-size 4' if is_sft else RL} {LINES[name]}"
    flags = f"{line_of(shared, name)} --hf-checkpoint {model} --ref-load {model} {sizes}"
    run = train(tmp_path, flags, script="train_async.py" if is_sft else "train.py")
    assert run.series("train/step") == list(range(4 if is_sft else 2))
    assert len(run.series("eval/step")) == (0 if is_sft else 2)  # before the first round and after the last
    assert (tmp_path / "saved/latest_checkpointed_iteration.txt").is_file()


@pytest.mark.parametrize(
    ("flags", "isa", "may_round"), [("", "", True), ("", "AVX2", False), ("--fp32", "", False), ("--save=a", "", False)]
)
def test_the_quickstart_takes_bfloat16_only_where_it_is_fast(flags, isa, may_round, tmp_path):
    """A copy of the script runs in this environment, and installs nothing."""
    (tmp_path / "scripts").mkdir()
    shutil.copy(ROOT / "scripts/quickstart.sh", tmp_path / "scripts")
    (tmp_path / "scripts/python-env.sh").write_text("ensure_environment() { :; }")
    (tmp_path / ".venv").symlink_to(sys.prefix)
    (tmp_path / "train.py").symlink_to(ROOT / "train.py")
    command = ["bash", tmp_path / "scripts/quickstart.sh", *flags.split(), "--dry-run"]
    options = json.loads(subprocess.check_output(command, env=environment(ONEDNN_MAX_CPU_ISA=isa)))
    has_bf16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
    assert options["bf16"] == options["dither_master_weights"] == (may_round and has_bf16)


@pytest.mark.parametrize(
    "script", ["scripts/run-qwen3-8b-rl-eagle3.sh", "examples/long_context/run-qwen3-8b-4x80gb.sh train"]
)
def test_our_scripts_for_gpus_are_parsed(script, tmp_path):
    for name in "config.json", "latest_checkpointed_iteration.txt":
        (tmp_path / name).touch()
    paths = dict.fromkeys(["HF_CHECKPOINT", "REF_LOAD", "DRAFT_MODEL", "PROMPT_DATA"], str(tmp_path))
    variables = os.environ | paths | {"PYTHON": sys.executable}
    output = subprocess.check_output(["bash", *script.split(), "--dry-run"], env=variables, cwd=ROOT)
    assert json.loads(output)["num_layers"] == 36
