"""Qwen3.5 with fla's kernels and real SGLang. Both tests have the heads of the 0.8B, so fla compiles only once."""

import json
import os

import pytest

from benchmarks.memory import largest, snapshots
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.units import GIB
from tests.hybrid_run import FLAGS, check_run
from tests.runs import train
from tests.training.harness import gradients_of, make_samples, make_trainer, shard_of
from tests.training.ranks import on_trainers

pytestmark = pytest.mark.timeout(900)


def gradient_errors(model, device):
    """Against plain torch in float32, which the tests on the CPU hold against transformers."""
    gradients = []
    for kernels in "--bf16", "--fp32 --no-fused-kernels":
        flags = f"--debug-train-only --clip-grad 0 --max-tokens-per-gpu 999 {kernels}"
        trainer, config = make_trainer(model, flags, device=device)
        trainer.train(0, shard_of(make_samples(0), config, device))
        gradients.append(gradients_of(trainer))
    return {name: float((gradients[0][name] - own).norm() / own.norm()) for name, own in gradients[1].items()}


def test_fla_over_shared_prompts_gives_the_gradient(tmp_path):
    heads = {f"linear_num_{kind}_heads": 16 for kind in ("key", "value")}
    widths = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "head_dim": 256}
    make_random_checkpoint("tiny-qwen3_5", tmp_path, num_hidden_layers=2, **heads, **widths)
    errors = on_trainers(1, gradient_errors, tmp_path, "cuda:0", device="cuda:0")
    assert max(errors.values()) < 0.1, errors


def test_ten_colocated_rounds_keep_the_log_prob_gap_and_the_plan(tmp_path):
    make_random_checkpoint("qwen3.5-0.8B", tmp_path / "model")
    run = train(
        tmp_path / "run",
        f"""{FLAGS} --hf-checkpoint {tmp_path}/model --num-rollout 10 --rollout-batch-size 8 --lr 2e-5
        --rollout-max-response-len 128 --max-tokens-per-gpu 4096 {os.environ.get("SLIME_TEST_FLAGS", "")}""",
    )
    planned = json.loads((run.folder / "plan.json").read_text())["gpu_peak_gib"]
    measured = max(largest(snapshot, "GPU", "peak") for snapshot in snapshots(run.folder)) / GIB
    print(f"planned {planned:.2f} GiB, measured {measured:.2f} GiB")
    check_run(run, rounds=10)
    assert planned == pytest.approx(measured, rel=0.1)
