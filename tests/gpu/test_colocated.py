"""Whole runs of a random Qwen3-0.6B on one GPU, with real SGLang, torch_memory_saver and NIXL."""

import itertools
from statistics import fmean

import pytest

from tests.runs import TASK, train

ROUND = f"{TASK} --rollout-batch-size 8 --n-samples-per-prompt 8 --use-dynamic-batch-size --max-tokens-per-gpu 4096"


def test_the_reward_rises_and_each_sync_arrives(qwen3, tmp_path):
    run = train(
        tmp_path / "run",
        f"""{qwen3[1]} {ROUND} --num-rollout 20 --n-samples-per-prompt 64 --rollout-max-response-len 8 --lr 1.5e-5
        --rollout-data-transport nixl
        --custom-rm-path tests.plugins.first_coordinate --use-kl-loss --save {tmp_path}/saved
        --custom-megatron-init-path tests.gpu.plugins.record_sglang_checksums""",
    )
    rewards, checksums = run.series("rollout/raw_reward"), run.records("checksums.jsonl")
    assert len(checksums) == 21
    assert all(earlier != later for earlier, later in itertools.pairwise(checksums))
    assert max(run.series("train/train_rollout_logprob_abs_diff")) < 0.05
    assert not run.violations()
    assert (tmp_path / "saved/iter_0000019/.metadata").is_file()
    assert fmean(rewards[-5:]) > fmean(rewards[:5]) + 0.1


@pytest.mark.parametrize(
    ("plugin", "check", "process"),
    [("leak_by_handles_that_two_models_open", "sync", "trainer-0"), ("overwrite_the_draft", "draft", "engine-0")],
    ids=["leak", "overwrite"],
)
def test_the_guard_catches_the_faults_of_stock_syncs(plugin, check, process, qwen3, tmp_path):
    folder, flags = qwen3
    run = train(
        tmp_path,
        f"""{flags} {ROUND} --num-rollout 5 --rollout-batch-size 1 --rollout-max-response-len 16
        --sglang-speculative-algorithm EAGLE3 --sglang-speculative-draft-model-path {folder}/draft
        --custom-megatron-init-path tests.gpu.plugins.{plugin}""",
        expect=1,
    )
    found = {
        (violation["check"], violation["process"], violation["phase"], violation["round"])
        for violation in run.violations()
    }
    assert found == {(check, process, "sync", 1)}
