"""Whatever ends a run between two saves, it keeps the last round that the trainers hold, and never half of one."""

import filecmp
import os
import signal
import subprocess
import sys
import time

import pytest
import yaml

from slime.checkpoint.folder import latest_iteration
from tests.e2e.watched_run import WatchedRun
from tests.runs import DUMPS, ROOT, command, environment, still_alive

REWARD = "--custom-rm-path tests.e2e.faults"
HOOK = "--custom-megatron-before-train-step-hook-path tests.e2e.faults"
RARELY = "--save-interval 20 --num-rollout 5"
SAVES = f"--save RUN_DIR/saved --load RUN_DIR/saved {RARELY}"


@pytest.fixture(scope="module")
def assert_resumes_exactly(train, job, tmp_path_factory):
    alone = train(tmp_path_factory.mktemp("alone"), f"{job} --num-rollout 5").series("sync/checksum")

    def check(saved, last):
        assert latest_iteration(saved) == last
        run = train(saved.with_name("resumed"), f"{job} --num-rollout 5 --load {saved}")
        assert run.series("sync/checksum") == alone[last + 1 :]

    return check


def test_a_reward_error_in_round_3_leaves_round_2(train, job, tmp_path):
    run = train(tmp_path, f"{job} {SAVES} {REWARD}.judge_is_away_in_round_3", expect=1)
    assert "ConnectionError: the judge is away" in run.output
    assert f"Round 2 is saved; --load {tmp_path}/saved resumes after it." in run.output
    assert latest_iteration(tmp_path / "saved") == 2
    assert [path.name for path in tmp_path.glob("saved/rollout/*")] == ["global_dataset_state_dict_2.pt"]


@pytest.mark.slow
@pytest.mark.parametrize(("script", "flags"), [("train_async.py", ""), ("train.py", "--max-staleness 1")])
def test_a_run_that_generates_ahead_saves_too_and_trains_each_prompt_once(script, flags, train, job, tmp_path):
    flags = f"{job.replace('--colocate', DUMPS)} {SAVES} {flags}"
    run = train(tmp_path, f"{flags} {REWARD}.judge_is_away_in_round_3", expect=1, script=script)
    assert latest_iteration(tmp_path / "saved") == run.series("train/step")[-1]
    train(tmp_path, flags, script=script)
    assert sorted(sample["index"] for number in range(5) for sample in run.samples(number)) == list(range(40))


@pytest.mark.slow
def test_a_background_save_that_ends_on_the_way_out_replaces_the_one_before(train, job, tmp_path):
    late = "--async-save --custom-megatron-init-path tests.e2e.faults.write_checkpoints_only_when_awaited"
    flags = f"{job} {SAVES} --save-interval 1 --keep-checkpoints 1 {late} {REWARD}.judge_is_away_in_round_3"
    train(tmp_path, flags, expect=1)
    assert [path.name for path in tmp_path.glob("saved/iter_*")] == ["iter_0000002"]


@pytest.mark.slow
def test_a_deferred_step_is_in_the_save_on_the_way_out(train, job, tmp_path):
    plain = f"{job} --bf16 --lr 1e-5 --adam-beta2 0.98 --num-rollout 5"
    deferring = f"{plain} --defer-optimizer-step on {SAVES}"
    expected = train(tmp_path / "plain", plain).series("sync/checksum")
    train(tmp_path, f"{deferring} {REWARD}.judge_is_away_in_round_3", expect=1)
    run = train(tmp_path, deferring)
    assert run.series("sync/checksum") == expected
    assert len(set(expected)) == 5
    assert min(run.series("train/deferred_share")) > 0.9


@pytest.mark.slow
def test_with_drop_the_same_error_costs_one_sample(train, job, tmp_path):
    run = train(tmp_path, f"{job} {SAVES} {REWARD}.judge_is_away_in_round_3 --on-sample-error drop")
    assert run.series("rollout/dropped_samples") == [0, 0, 0, 1, 0]
    assert "warning: 1 call(s) of a reward or generate function failed" in run.output
    assert latest_iteration(tmp_path / "saved") == 4


@pytest.mark.slow
def test_a_reward_that_holds_the_gil_is_shown_and_the_round_before_is_saved_without_its_process(
    train, job, assert_resumes_exactly, tmp_path
):
    run = train(tmp_path, f"{job} {SAVES} {REWARD}.hold_the_gil_in_round_3 --hang-timeout 15", expect=1)
    assert "error: rollout-manager made no progress for 15 s" in run.output
    assert "in hold_the_gil_in_round_3" in run.output
    assert_resumes_exactly(tmp_path / "saved", 2)


@pytest.mark.slow
def test_a_rank_that_hangs_outside_a_collective_is_shown_and_replaced_but_not_for_ever(train, job, tmp_path):
    ranks = "--actor-num-gpus-per-node 2 --rollout-num-gpus 1 --save-interval 1"
    faults = f"{HOOK}.last_rank_hangs_in_round_2 --hang-timeout 20 --use-fault-tolerance --max-restarts 1"
    run = train(tmp_path, f"{job} --save RUN_DIR/saved {RARELY} {ranks} {faults}", expect=1)
    assert run.output.count("in last_rank_hangs_in_round_2") == 2
    assert "The run goes on after round 1" in run.output
    assert "The run has used up --max-restarts 1" in run.output


@pytest.mark.slow
def test_a_round_that_fails_before_its_first_step_leaves_the_one_before(train, job, assert_resumes_exactly, tmp_path):
    train(tmp_path, f"{job} {SAVES} {HOOK}.nan_gradient_in_round_2", expect=1)
    assert_resumes_exactly(tmp_path / "saved", 1)


@pytest.mark.slow
def test_a_round_that_fails_between_its_steps_is_not_saved(train, job, tmp_path):
    run = train(tmp_path, f"{job} {SAVES} {HOOK}.fail_after_a_step_of_round_2 --num-steps-per-rollout 2", expect=1)
    assert "Round 1 could not be saved: the trainers have begun the optimizer steps of the next round" in run.output
    assert latest_iteration(tmp_path / "saved") is None


def to_the_group_as_timeout_does(run):
    run.driver.terminate()
    os.killpg(run.driver.pid, signal.SIGTERM)


def to_every_process_as_slurm_does(run):
    for process in run.driver, *still_alive(run.processes, 0):
        process.send_signal(signal.SIGUSR1)


@pytest.mark.slow
@pytest.mark.parametrize("send", [to_the_group_as_timeout_does, to_every_process_as_slurm_does])
def test_a_signal_during_generation_saves_the_round_before(send, job, assert_resumes_exactly, tmp_path):
    with WatchedRun(tmp_path, f"{job} {RARELY} {REWARD}.wait_in_round_3") as run:
        run.wait_until((tmp_path / "waiting").exists)
        send(run)
        run.assert_ends_cleanly(130, "Round 2 is saved")
    assert_resumes_exactly(tmp_path / "saved", 2)


@pytest.mark.slow
def test_a_signal_does_not_wait_for_the_replacement_of_an_engine(job, tmp_path):
    flags = f"{job} {RARELY} --use-fault-tolerance {REWARD}.wait_in_round_3"
    with WatchedRun(tmp_path, flags) as run:
        run.wait_until((tmp_path / "waiting").exists)
        (first := run.process("-m slime.engines.embedded")).kill()

        def replacements():
            run.look()
            return [
                each for each in still_alive(run.processes - {first}, 0) if "slime.engines.embedded" in each.cmdline()
            ]

        run.wait_until(replacements)
        replacements()[0].suspend()  # it never gets ready
        run.driver.terminate()
        run.assert_ends_cleanly(130, "Round 2 is saved", within=120)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grace", "then", "last_words", "saved"),
    [
        (300, lambda run: (run.folder / "go on").touch(), "Round 2 is saved", 2),
        (300, lambda run: run.driver.terminate(), "Interrupted. A second signal", None),
        (2, lambda run: None, "Interrupted. --preemption-grace-seconds 2 has passed", None),
    ],
    ids=["in time", "second signal", "too late"],
)
def test_a_signal_between_two_steps_waits_for_the_end_of_the_round(grace, then, last_words, saved, job, tmp_path):
    flags = f"{HOOK}.wait_for_a_file_in_round_2 --num-steps-per-rollout 2 --preemption-grace-seconds {grace}"
    with WatchedRun(tmp_path, f"{job} {RARELY} {flags}") as run:
        run.wait_until((tmp_path / "waiting").exists)
        run.driver.terminate()
        run.wait_until(lambda: "SIGTERM: saving" in run.output)
        time.sleep(0.5)  # two signals in one instant are one request
        then(run)
        run.assert_ends_cleanly(130, last_words)
    assert latest_iteration(tmp_path / "saved") == saved


@pytest.mark.slow
def test_a_resume_redoes_the_export_of_the_last_round_and_old_rounds_go(train, job, tmp_path):
    flags = f"{job} {SAVES} --save-interval 1 --async-save --save-hf RUN_DIR/hf/{{rollout_id}} --keep-checkpoints 2"
    train(tmp_path, flags)
    kept = [sorted(path.name[-4:] for path in tmp_path.glob(name)) for name in ("saved/it*", "saved/rollout/*", "hf/*")]
    assert kept == [["0003", "0004"], ["3.pt", "4.pt"], ["3", "4"]]
    lost = (tmp_path / "hf/4").rename(tmp_path / "lost")
    assert "Exporting round 4" in train(tmp_path, flags).output
    assert not filecmp.dircmp(lost, tmp_path / "hf/4").diff_files
    assert sorted(os.listdir(lost)) == sorted(os.listdir(tmp_path / "hf/4"))


@pytest.mark.slow
@pytest.mark.parametrize("scheduler", ["slurm", "kuberay"])
def test_the_examples_for_schedulers_save_before_the_job_ends(scheduler, job, ray_address, tmp_path):
    """Each is run as its scheduler would run it, with a stand-in for scontrol."""
    examples, flags = ROOT / "examples/preemption", f"{job} {RARELY} {REWARD}.wait_in_round_3"
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" > {tmp_path}/asked\n')
    (tmp_path / "scontrol").chmod(0o755)
    variables = {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": sys.executable, "RAY_ADDRESS": ray_address}
    spec = yaml.safe_load((examples / "rayjob.yaml").read_text().replace("/data", str(tmp_path)))["spec"]
    words = ["bash", examples / "slurm.sbatch", *flags.split()]
    if scheduler == "kuberay":
        smaller = "--actor-num-gpus-per-node 1"
        words = command("train.py", f"{spec['entrypoint'].partition('train.py')[2]} {flags} {smaller}")
    variables |= {"SLURM_JOB_ID": "7", "FOLDER": str(tmp_path / "run"), "OMP_NUM_THREADS": "1"}
    started = subprocess.Popen(words, cwd=ROOT, env=environment(**variables), start_new_session=True)
    try:
        while not (tmp_path / "run/waiting").exists():
            assert started.poll() is None
            time.sleep(0.1)
        if scheduler == "slurm":
            started.send_signal(signal.SIGUSR1)
            assert started.wait(120) == 130
            assert (tmp_path / "asked").read_text() == "requeue 7\n"
            assert latest_iteration(tmp_path / "run/ckpt") == 2
        else:
            [container] = spec["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"]
            subprocess.run(container["lifecycle"]["preStop"]["exec"]["command"], timeout=120)
            assert latest_iteration(tmp_path / "ckpt") == 2
            assert started.wait(60) == 130
    finally:
        if started.poll() is None:
            os.killpg(started.pid, signal.SIGKILL)
