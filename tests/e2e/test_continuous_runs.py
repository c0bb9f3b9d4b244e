"""Whole runs with --max-staleness: colocated and on separate devices, through a kill and an engine's death."""

import signal

import pytest

from tests.runs import DUMPS, ROOT

PLUGINS = "tests.e2e.two_turns"
FLAGS = f"""{DUMPS} --custom-generate-function-path {PLUGINS}.generate --rollout-max-response-len 301 --use-tis
    --max-tokens-per-gpu 2048 --over-sampling-batch-size 3"""
EVALUATION = f"--eval-interval 2 --eval-prompt-data few {ROOT}/examples/quickstart/prompts.jsonl@[1:3]"


def check_samples(samples_by_round, bound):
    samples = [sample for own in samples_by_round for sample in own]
    assert sorted(sample["index"] for sample in samples) == list(range(8 * len(samples_by_round)))
    staleness = []
    for rollout_id, own in enumerate(samples_by_round):
        for sample in own:
            spans = sample["weight_version_spans"]
            sampled = [position for position, is_trained in enumerate(sample["loss_mask"]) if is_trained]
            assert [position for _, start, end in spans for position in range(start, end)] == sampled
            staleness += [rollout_id + 1 - int(version) for version, _, _ in spans]
    assert min(staleness) == 0 < max(staleness) <= bound
    assert any(len(sample["weight_version_spans"]) > 2 for sample in samples)  # a turn has spanned an update


@pytest.mark.slow
def test_a_two_turn_plugin_runs_unchanged_through_a_kill_and_a_resume(train, job, tmp_path):
    saved = tmp_path / "saved"
    flags = f"{job} {FLAGS} --max-staleness 3 --num-rollout 7 --save {saved} --load {saved} --save-interval 1"
    kill = f"--custom-rollout-log-function-path {PLUGINS}.kill_the_driver_in_round_3"
    first = train(tmp_path / "first", f"{flags} {kill}", expect=-signal.SIGKILL)
    second = train(tmp_path / "second", flags)
    check_samples([(first if number < 3 else second).samples(number) for number in range(7)], bound=3)
    assert not second.violations()
    assert all(0 < share < 1 for share in second.series("perf/engine_idle_ratio"))
    assert "Idle share" in (second.folder / "report.html").read_text()


def test_separate_engines_generate_during_training_and_one_is_replaced(train, job, tmp_path):
    kill = f"--use-fault-tolerance --custom-rollout-log-function-path {PLUGINS}.kill_an_engine_in_round_1"
    run = train(
        tmp_path, f"{job.replace('--colocate', '')} {FLAGS} {EVALUATION} {kill} --max-staleness 2 --num-rollout 5"
    )
    check_samples([run.samples(number) for number in range(5)], bound=2)
    assert run.series("faults/engine_restarts") == [0, 1, 1, 1, 1]
    for number in 1, 3:
        versions = {name for sample in run.samples(f"eval_{number}") for name in sample["weight_versions"]}
        assert versions == {str(number + 2)}
    phases = [record["phase"] for record in run.records("memory.jsonl") if record["round"] == 0 and "phase" in record]
    assert phases.index("train") < phases.index("release")
    assert not run.violations()
