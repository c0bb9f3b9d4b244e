from slime.checkpoint.random_checkpoint import make_random_checkpoint
from tests.hybrid_run import FLAGS, check_run
from tests.models.test_conversion import tensors_in


def test_a_model_with_mla_trains_its_mtp_layer_and_drafts_with_it(train, tmp_path):
    make_random_checkpoint("tiny-deepseek_v3", model := tmp_path / "model", num_hidden_layers=2)
    run = train(
        tmp_path / "run",
        f"""{FLAGS} --hf-checkpoint {model} --num-rollout 3 --rollout-batch-size 2 --rollout-max-response-len 8
        --max-tokens-per-gpu 512 --lr 1e-3 --use-rollout-routing-replay --moe-router-bias-update-rate 0.01
        --enable-mtp-training --sglang-speculative-algorithm EAGLE --save RUN_DIR/saved --save-hf RUN_DIR/export""",
    )
    check_run(run, rounds=3)
    assert len(run.series("rollout/spec_accept_length")) == len(run.series("train/mtp_loss")) == 3
    before, after = tensors_in(model), tensors_in(run.folder / "export")
    assert before.keys() == after.keys()
    unchanged = {name for name in before if after[name].equal(before[name].float())}
    assert unchanged == {"model.layers.2.mlp.gate.e_score_correction_bias"}  # that of the MTP layer
