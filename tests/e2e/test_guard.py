"""Each fault is planted in a real run, in round 1 or earlier."""

from pathlib import Path

import pytest

from slime.core.units import MIB
from tests.e2e.engine_faults import sitecustomize as faults
from tests.observability.folders import Report


def blamed(run):
    return {(item["check"], item["process"], item["phase"], item["round"]) for item in run.violations()}


def test_a_trainer_that_keeps_memory_is_stopped_and_saved(train, job, tmp_path):
    hook = "--custom-megatron-before-train-step-hook-path tests.e2e.plugins.keep_64_mib"
    run = train(tmp_path / "run", f"{job} {hook} --num-rollout 9 --save {tmp_path}/saved --max-host-memory-gib 4", 1)
    assert blamed(run) == {("leak", "trainer-0", "train", 3)}
    [violation] = run.violations()
    assert violation["growth_per_round"] == pytest.approx(64 * MIB, rel=0.1)
    assert violation["rounds_left"] == pytest.approx((4 - run.series("memory/host_peak_gib")[-1]) * 16, rel=0.15)
    assert f"{violation['rounds_left']} rounds are left" in run.output
    assert (tmp_path / "saved/latest_checkpointed_iteration.txt").read_text() == "3"
    assert f"leak {violation['message']}" in Report(run.folder).text
    assert "The memory guard stopped the run in round 3" in Report(run.folder).text


@pytest.mark.parametrize(
    ("fault", "check", "phase", "named"),
    [
        (faults.FREES_NOTHING, "release", "release", "freed 0 MiB"),
        (faults.LOSES_THE_DRAFT, "draft", "resume_weights", "fc.weight"),
        pytest.param(
            faults.DAMAGES_THE_TOKEN_MAP, "draft", "resume_weights", "had hot_token_id changed", marks=pytest.mark.slow
        ),
    ],
)
def test_an_engine_fault_is_blamed_on_the_engine(fault, check, phase, named, train, job, speculation, tmp_path):
    flags = f"{job} {speculation} --num-rollout 4 --seed {fault} --sglang-max-total-tokens 30000"
    run = train(tmp_path, flags, 1, PYTHONPATH=str(Path(faults.__file__).parent))
    assert blamed(run) == {(check, "engine-0", phase, 1)}
    assert named in run.output


@pytest.mark.slow
def test_200_clean_rounds_raise_no_alarm(train, job, speculation, tmp_path):
    generate = "--custom-generate-function-path tests.e2e.plugins.generate_varying_lengths"
    flags = f"{job} {speculation} {generate} --num-rollout 200 --rollout-batch-size 1 --sglang-max-total-tokens 30000"
    run = train(tmp_path, f"{flags} --use-kl-loss --lr 1e-5")
    lengths = run.series("rollout/total_lengths")
    assert len(lengths) == 200
    assert max(lengths) > 10 * min(lengths)
    assert not run.violations()
