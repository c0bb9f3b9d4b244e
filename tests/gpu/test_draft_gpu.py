"""Speculation in real SGLang on one GPU."""

import os
from statistics import fmean

import pytest

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from tests.runs import TASK, train


def test_a_new_draft_learns_and_survives_each_sleep(qwen3, tmp_path):
    """A random model, sampled this cold, soon repeats itself."""
    run = train(
        tmp_path,
        f"""{qwen3[1]} {TASK} --train-draft --num-rollout 12 --rollout-batch-size 16 --n-samples-per-prompt 4
        --rollout-max-response-len 128 --rollout-temperature 0.02 --use-dynamic-batch-size --max-tokens-per-gpu 4096""",
    )
    lengths = run.series("rollout/spec_accept_length")
    assert fmean(lengths[-3:]) > lengths[0] + 0.5
    assert not run.violations()


@pytest.mark.parametrize(
    "flags",
    [
        "--sglang-speculative-algorithm NGRAM",
        "--train-draft --speculative-max-batch-size 4 --sglang-kv-cache-dtype fp8_e4m3 --max-staleness 2 --use-tis",
    ],
    ids=["ngram", "small batches with an FP8 cache"],
)
def test_guesses_keep_the_trainers_log_probs(flags, tmp_path):
    make_random_checkpoint("tiny", tmp_path / "model", num_hidden_layers=8, head_dim=64, initializer_range=0.02)
    run = train(
        tmp_path / "run",
        f"""--hf-checkpoint {tmp_path}/model {TASK} {flags} --colocate --actor-num-gpus-per-node 1 --num-rollout 5
        --rollout-batch-size 4 --n-samples-per-prompt 4 --rollout-max-response-len 256 --rollout-temperature 0.2
        --use-dynamic-batch-size --max-tokens-per-gpu 4096 {os.environ.get("SLIME_TEST_FLAGS", "")}""",
    )
    gaps, lengths = run.series("train/train_rollout_logprob_abs_diff"), run.series("rollout/spec_accept_length")
    print(f"log-prob gaps {gaps}, accept lengths {lengths}")
    assert max(gaps) < 0.05
    assert max(lengths) > 1
    assert not [violation for violation in run.violations() if violation["check"] != "acceptance"]
