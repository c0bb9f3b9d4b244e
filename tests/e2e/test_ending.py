"""However a run ends, it says why and leaves no process."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.runs import ROOT, command, environment


@pytest.fixture
def running(job, tmp_path):
    """A run on a private cluster that has finished its first round, and all its processes."""
    flags = f"{job} --num-rollout 10000 --run-dir {tmp_path}"
    variables = environment(RAY_ADDRESS="local", OMP_NUM_THREADS="1")
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        command("train.py", flags), env=variables, cwd=ROOT, start_new_session=True, **streams
    ) as run:
        assert any(line.startswith("round") for line in run.stdout)
        processes = psutil.Process(run.pid).children(recursive=True)
        yield run, processes
        for process in [run, *alive(processes, timeout=0)]:
            process.kill()


def alive(processes, timeout=20):
    return [item for item in psutil.wait_procs(processes, timeout)[1] if item.status() != psutil.STATUS_ZOMBIE]


def test_ctrl_c(running):
    run, processes = running
    addresses = [
        item.laddr.ip for process in processes for item in process.net_connections() if item.status == "LISTEN"
    ]
    os.killpg(run.pid, signal.SIGINT)
    output = run.communicate(timeout=60)[0]
    assert run.returncode == 130
    assert output.endswith("Interrupted.\n")
    assert "Traceback" not in output
    assert not alive(processes)
    assert addresses
    assert all(address.endswith("127.0.0.1") for address in addresses)


@pytest.mark.slow
def test_a_dead_engine(running):
    run, processes = running
    [engine] = [process for process in processes if "slime.backends.embedded" in process.cmdline()]
    engine.kill()
    output = run.communicate(timeout=60)[0]
    assert run.returncode == 1
    assert "engine-0 ended with exit code -9" in output
    assert not alive(processes)


def test_one_of_two_trainers_dies_and_is_named_though_the_other_fails_too(train, job, tmp_path):
    hook = "--custom-megatron-before-train-step-hook-path tests.e2e.faults.second_trainer_dies"
    run = train(tmp_path, f"{job} {hook} --num-rollout 3 --actor-num-gpus-per-node 2 --rollout-num-gpus 1", expect=1)
    assert "error: trainer-1 died" in run.output


def test_a_failing_plugin_shows_its_own_traceback(train, job, tmp_path):
    run = train(tmp_path, f"{job} --custom-megatron-init-path tests.e2e.plugins.fail --num-rollout 1", expect=1)
    assert "error: trainer-0 failed" in run.output
    assert 'raise KeyError("planted")' in run.output
