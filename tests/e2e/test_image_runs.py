"""Whole runs with images."""

import json
import re
import sys

import pytest

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from tests.image_run import GAP, train_and_check, train_with_images
from tests.models.test_conversion import tensors_in

SHORT = "--lr 1e-3 --rollout-max-response-len 6"


@pytest.fixture
def model(tmp_path):
    make_random_checkpoint("tiny-qwen3_vl", folder := tmp_path / "model", num_hidden_layers=2)
    return folder


@pytest.fixture
def variables(ray_address):
    return {"RAY_ADDRESS": ray_address, "OMP_NUM_THREADS": "1"}


@pytest.mark.slow
def test_a_run_trains_syncs_evaluates_exports_and_shows_its_images(model, tmp_path, variables):
    flags = f"""{SHORT} --n-samples-per-prompt 4 --save {tmp_path}/save --save-hf {tmp_path}/hf
        --eval-interval 3 --eval-prompt-data few {tmp_path}/prompts.jsonl@[2:5] --rollout-data-transport nixl
        --update-weight-transport disk --update-weight-disk-dir {tmp_path}/sync"""
    run = train_and_check(tmp_path, 4, 3, flags, **variables)
    assert len(run.series("eval/few")) == 2
    before, after = tensors_in(model), tensors_in(tmp_path / "hf")
    assert not [name for name in before if before[name].dim() > 1 and before[name].float().equal(after[name])]
    thumbnails = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', (run.folder / "report.html").read_text())
    assert 0 < max(map(len, thumbnails)) <= 6000
    assert "Look: <image>" in (run.folder / "samples.json").read_text()


@pytest.mark.slow
def test_requests_keep_their_images_across_weight_updates_and_a_resume(model, tmp_path, variables):
    flags = f"""--lr 1e-9 --rollout-max-response-len 200 --max-staleness 2 --rollout-batch-size 2 --use-tis
        --n-samples-per-prompt 4 --over-sampling-batch-size 3 --save {tmp_path}/save --load {tmp_path}/save"""
    for rounds in 3, 5:
        run = train_with_images(tmp_path, model, 4, f"{flags} --num-rollout {rounds}", **variables)
        assert max(run.series(GAP)) < 1e-4  # the weights hardly move
    samples = [sample for number in range(5) for sample in run.samples(number)]
    assert any(sample["multimodal_inputs"] and len(sample["weight_version_spans"]) > 1 for sample in samples)


@pytest.mark.slow
def test_a_hybrid_model_with_experts_drafts_by_its_mtp_layer_and_replays_its_routing(tmp_path, variables):
    make_random_checkpoint("tiny-qwen3_5_moe", tmp_path / "model", num_hidden_layers=2, mtp_num_hidden_layers=1)
    flags = f"""{SHORT} --n-samples-per-prompt 4 --sglang-speculative-algorithm EAGLE
        --enable-mtp-training --use-rollout-routing-replay"""
    train_and_check(tmp_path, 4, 2, flags, **variables)


@pytest.mark.slow
@pytest.mark.parametrize(("shuffled", "least", "most"), [("", 0.8, 1), ("1", 0, 0.4)])
def test_the_example_learns_the_colour_from_the_image_alone(shuffled, least, most, train, tmp_path):
    variables = {"PYTHON": sys.executable, "DATA": str(tmp_path / "data"), "SHUFFLE_IMAGES": shuffled}
    run = train(tmp_path / "run", "", script="examples/vision/run.sh", **variables)
    print(json.dumps({name: run.series(name) for name in ("eval/shapes", "rollout/raw_reward")}))
    assert least <= run.series("eval/shapes")[-1] <= most
    assert not run.violations()
