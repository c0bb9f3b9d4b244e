"""A run that is killed and resumed, or loses an engine, learns what one does that is left alone."""

import json
import shutil
import signal

import pytest

from tests.runs import DUMPS, ROOT

PROMPTS = f"{ROOT}/examples/quickstart/prompts.jsonl"
GAP = "train/train_rollout_logprob_abs_diff"


def seen(run, rounds):
    keys = "index", "prompt", "tokens", "weight_versions"
    return [[[sample[key] for key in keys] for sample in run.samples(number)] for number in rounds]


def prompts_of(run, rounds):
    return [sample["prompt"] for number in rounds for sample in run.samples(number)[::4]]


def as_it_was(saved, rollout_id, folder):
    shutil.copytree(saved, folder, ignore=lambda _, names: [name for name in names if _round_in(name) > rollout_id])
    (folder / "latest_checkpointed_iteration.txt").write_text(str(rollout_id))
    return f"--load {folder} --save {folder}"


def _round_in(name):
    number = name.removesuffix(".pt").rpartition("_")[2]
    return int(number) if number.isdecimal() and name.startswith(("iter_", "global_dataset")) else -1


@pytest.fixture(scope="module")
def left_alone(train, job, tmp_path_factory):
    """Three prompts, two a round: one epoch ends within round 1, and the next with round 2."""
    flags = f"{job} {DUMPS} --prompt-data {PROMPTS}@[0:3] --rollout-shuffle --num-rollout 4 --save-interval 1"
    return flags, train(tmp_path_factory.mktemp("alone"), f"{flags} --save RUN_DIR/saved")


def test_a_resumed_run_goes_on_exactly(left_alone, train, tmp_path):
    flags, whole = left_alone
    checksums, prompts = whole.series("sync/checksum"), prompts_of(whole, range(4))
    assert len(set(checksums)) == 4
    assert len(set(prompts[:3])) == len(set(prompts[3:6])) == 3 and prompts[:3] != prompts[3:6]
    run = train(tmp_path / "run", f"{flags} {as_it_was(whole.folder / 'saved', 0, tmp_path / 'saved')}")
    assert seen(run, range(1, 4)) == seen(whole, range(1, 4))
    assert run.series("sync/checksum") == checksums[1:]


@pytest.mark.slow
def test_a_run_that_is_killed_after_each_round_goes_on_exactly(left_alone, train, tmp_path):
    flags, whole = left_alone
    checksums = whole.series("sync/checksum")
    flags += " " + as_it_was(whole.folder / "saved", 0, tmp_path / "saved")
    # Each of the first two dies while its second round is generating, and that round would never end.
    endings = [("e2e.faults.kill_the_trainer", 1), ("e2e.faults.kill_the_driver", -signal.SIGKILL)]
    for k, (reward, code) in enumerate([*endings, ("plugins.even_tokens", 0)], start=1):
        run = train(tmp_path / str(k), f"{flags} --custom-rm-path tests.{reward}", expect=code)
        assert seen(run, [k]) == seen(whole, [k])
        assert run.series("sync/checksum") == [checksums[k]]
        assert ("error: trainer-0 died" in run.output) == (k == 1)


@pytest.mark.slow
def test_the_only_engine_is_replaced_when_it_hangs_or_dies_but_not_for_ever(left_alone, train, tmp_path):
    flags, whole = left_alone
    faults = """--use-fault-tolerance --rollout-health-check-interval 0.2 --rollout-health-check-timeout 3
        --custom-megatron-init-path tests.e2e.faults.write_checkpoints_only_when_awaited
        --custom-generate-function-path tests.e2e.faults.generate_and_harm_the_engine
        --custom-megatron-before-train-step-hook-path tests.e2e.faults.kill_the_sleeping_engine_in_round_2"""
    run = train(tmp_path, f"{flags} {faults} --num-rollout 5 --save RUN_DIR/saved --async-save", expect=1)
    assert "Replacing engine-0. engine-0 failed a probe" in run.output
    assert run.series("faults/engine_restarts") == [0, 1, 2, 2]
    assert seen(run, range(4)) == seen(whole, range(4))
    assert run.series("sync/checksum") == whole.series("sync/checksum")
    assert not run.violations()
    assert "error: engine-0 has failed again after 3 restarts" in run.output
    assert "Round 3 is saved" in run.output


@pytest.fixture(scope="module")
def async_left_alone(train, job, presets, tmp_path_factory):
    """With experts that are replayed, so those too must outlive the checkpoint. NIXL reads batches where they lie."""
    flags = f"""{job.replace("--colocate", DUMPS)} --hf-checkpoint {presets["tiny-moe"]} --use-rollout-routing-replay
        --prompt-data {PROMPTS}@[0:7] --rollout-batch-size 4 --num-rollout 6 --rollout-data-transport nixl
        --update-weights-interval 2 --save-interval 2 --sglang-server-concurrency 4"""
    return flags, train(tmp_path_factory.mktemp("async"), f"{flags} --save RUN_DIR/saved", script="train_async.py")


def test_async_takes_the_prompts_in_order_and_is_as_stale_as_its_interval_says(async_left_alone):
    _, whole = async_left_alone
    with open(PROMPTS) as file:
        in_order = [json.loads(line)["prompt"] for line in file][:7] * 4
    assert prompts_of(whole, range(6)) == in_order[:24]
    assert [whole.samples(number)[0]["weight_versions"] for number in range(6)] == [[name] for name in "111335"]
    assert whole.series("rollout/staleness/max") == [0, 1, 2, 1, 2, 1]
    assert whole.series(GAP)[0] < 1e-3 < whole.series(GAP)[2]
    assert whole.samples(0)[0]["rollout_routed_experts"].element_size() == 1
    assert not whole.violations()


@pytest.mark.slow
def test_async_resumes_exactly_and_neither_skips_nor_repeats_a_prompt(async_left_alone, train, tmp_path):
    flags, whole = async_left_alone
    faults = "--use-fault-tolerance --custom-rm-path tests.e2e.faults.kill_engine_0_in_round_5"
    folders = as_it_was(whole.folder / "saved", 1, tmp_path / "saved")
    run = train(tmp_path / "resumed", f"{flags} {folders} {faults}", script="train_async.py")
    assert seen(run, range(2, 5)) == seen(whole, range(2, 5))
    assert run.series("sync/checksum")[0] == whole.series("sync/checksum")[1]
    assert run.series("faults/engine_restarts") == [0, 0, 0, 1]
    # The groups that were whole stay, and the others come from the weights that the trainer had by then.
    assert prompts_of(run, range(2, 6)) == prompts_of(whole, range(2, 6))
    assert {sample["weight_versions"][0] for sample in run.samples(5)} == {"5", "6"}
    assert not run.violations()
