from slime.checkpoint.random_checkpoint import make_random_checkpoint
from tests.hybrid_run import FLAGS, check_run
from tests.models.test_conversion import tensors_in


def test_a_vision_language_model_with_experts_trains_syncs_and_exports(train, tmp_path):
    make_random_checkpoint("tiny-qwen3_5_moe", model := tmp_path / "model", num_hidden_layers=2)
    run = train(
        tmp_path / "run",
        f"""{FLAGS} --hf-checkpoint {model} --num-rollout 3 --rollout-batch-size 2 --rollout-max-response-len 8
        --max-tokens-per-gpu 512 --lr 1e-3 --use-rollout-routing-replay --check-weight-update-equal
        --save RUN_DIR/saved --save-hf RUN_DIR/export""",
    )
    check_run(run, rounds=3)
    before, after = tensors_in(model), tensors_in(run.folder / "export")
    assert before.keys() == after.keys()
    unchanged = {name for name in before if after[name].equal(before[name].float())}
    assert unchanged == {name for name in before if name.startswith("model.visual.")}
