"""LoRA in a whole run."""

import pytest

from tests.runs import TASK, train


@pytest.mark.slow
def test_the_engine_follows_the_adapters_through_a_resume(tiny_model, tmp_path):
    flags = f"""--hf-checkpoint {tiny_model} {TASK} --colocate --rollout-batch-size 4 --n-samples-per-prompt 4
        --rollout-max-response-len 8 --lora-rank 4 --lr 1e-2 --use-kl-loss --kl-loss-type k3 --ci-test
        --check-weight-update-equal --save {tmp_path}/save --load {tmp_path}/save --save-hf {tmp_path}/hf"""
    first = train(tmp_path / "first", f"{flags} --num-rollout 3")
    second = train(tmp_path / "second", f"{flags} --num-rollout 4")
    distances = first.series("train/kl_loss") + second.series("train/kl_loss")
    assert len(distances) == 4
    assert distances[0] == 0 < 1e-4 < min(distances[1:])
    for run in first, second:
        assert max(run.series("train/train_rollout_logprob_abs_diff")) < 1e-5
        assert not run.violations()
    assert (tmp_path / "hf/adapter/adapter_model.safetensors").is_file()
