"""A draft that learns, in real SGLang on one GPU."""

from statistics import fmean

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
