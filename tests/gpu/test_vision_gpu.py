"""Images with real SGLang. Where it lacks FlashAttention 3, add `--sglang-mm-attention-backend sdpa`."""

import json
import os

import pytest

from benchmarks.memory import largest, snapshots
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.units import GIB
from tests.image_run import train_and_check

pytestmark = pytest.mark.timeout(900)
FLAGS = f"--memory-guard warn {os.environ.get('SLIME_TEST_FLAGS', '')}"  # a violation fails the test at the end


def test_ten_colocated_rounds_of_qwen3_vl_keep_the_gap_of_text_and_the_plan(tmp_path):
    make_random_checkpoint("qwen3-vl-2B-Instruct", tmp_path / "model")
    flags = "--lr 2e-5 --rollout-max-response-len 128 --max-gpu-memory-gib 34"
    run = train_and_check(tmp_path, 32, 10, f"{FLAGS} {flags}", "cuda:0")
    planned = json.loads((run.folder / "plan.json").read_text())["gpu_peak_gib"]
    measured = max(largest(snapshot, "GPU", "peak") for snapshot in snapshots(run.folder)) / GIB
    print(f"planned {planned:.2f} GiB, measured {measured:.2f} GiB")
    assert planned == pytest.approx(measured, rel=0.1)


def test_sglang_gives_the_images_of_qwen3_5_their_positions(tmp_path):
    """Every second layer has full attention, and the weights are large, so that a wrong position shows."""
    shape = {"num_hidden_layers": 4, "full_attention_interval": 2, "vocab_size": 32000, "initializer_range": 0.04}
    make_random_checkpoint("qwen3.5-0.8B", tmp_path / "model", **shape)
    flags = "--lr 1e-4 --rollout-max-response-len 32 --n-samples-per-prompt 4 --max-tokens-per-gpu 2048"
    train_and_check(tmp_path, 32, 4, f"{FLAGS} {flags} --no-fused-kernels --max-gpu-memory-gib 12", "cuda:0")
