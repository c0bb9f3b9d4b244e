"""A cut-down Moonlight with real SGLang, whose MLA derives tensors as it loads, and whose MTP layer is the draft."""

import json
import os

import pytest

from benchmarks.memory import largest, snapshots
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.units import GIB
from tests.hybrid_run import FLAGS, check_run
from tests.runs import train

pytestmark = pytest.mark.timeout(900)


@pytest.mark.parametrize(
    "draft", ["--enable-mtp-training --sglang-speculative-algorithm EAGLE", ""], ids=["mtp", "plain"]
)
def test_ten_colocated_rounds_keep_the_log_prob_gap_and_the_plan(draft, tmp_path):
    make_random_checkpoint("moonlight", tmp_path / "model", num_hidden_layers=2, num_nextn_predict_layers=1)
    run = train(
        tmp_path / "run",
        f"""{FLAGS} --hf-checkpoint {tmp_path}/model --num-rollout 10 --rollout-batch-size 8 --lr 3e-5
        --rollout-max-response-len 128 --max-tokens-per-gpu 4096 {draft} {os.environ.get("SLIME_TEST_FLAGS", "")}""",
    )
    planned = json.loads((run.folder / "plan.json").read_text())["gpu_peak_gib"]
    measured = max(largest(snapshot, "GPU", "peak") for snapshot in snapshots(run.folder)) / GIB
    print(f"planned {planned:.2f} GiB, measured {measured:.2f} GiB")
    check_run(run, rounds=10)
    if draft:
        assert len(run.series("rollout/spec_accept_length")) == len(run.series("train/mtp_loss")) == 10
    assert planned == pytest.approx(measured, rel=0.1)
