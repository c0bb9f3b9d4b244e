"""However a run ends, it says why, leaves no process or scratch file, and can be resumed."""

import http.server
import os
import signal
import threading

import pytest

from slime.checkpoint.folder import latest_iteration
from tests.e2e.preempted_run import assert_survives_a_dead_engine_and_sigterm
from tests.e2e.watched_run import WatchedRun
from tests.engines.harness import needs_sglang
from tests.runs import run_script

SERVERS = {"embedded": "slime.engines.embedded", "sglang": "slime.engines.sglang.server"}
# What is done to a run, its exit code, and what it says.
ENDINGS = {
    "ctrl-c": (lambda run, _: os.killpg(run.driver.pid, signal.SIGINT), 130, "Interrupted."),
    "sigterm": (lambda run, _: run.driver.terminate(), 130, "Interrupted."),
    "killed driver": (lambda run, _: run.driver.kill(), -signal.SIGKILL, ""),
    "killed manager": (lambda run, _: run.process("ray::RolloutManager").kill(), 1, "error: rollout-manager died"),
    "killed engine": (lambda run, engine: run.process(SERVERS[engine]).kill(), 1, "engine-0 ended with exit code -9"),
}


@pytest.fixture
def assert_resumes(train, job, tmp_path):
    def check(saved):
        last = latest_iteration(saved)
        run = train(tmp_path / "resumed", f"{job} --load {saved} --save {saved} --num-rollout {last + 2}")
        assert set(run.series("rollout/step")) == {last + 1}
        assert latest_iteration(saved) == last + 1
        assert not list(saved.glob("*.unfinished"))

    return check


@pytest.fixture
def reward_server():
    """Answers until `hangs` is set."""
    hangs, ends = threading.Event(), threading.Event()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            length = len(self.rfile.read(int(self.headers["Content-Length"])))
            if hangs.is_set():
                ends.wait()
            else:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n%d" % length)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/score", hangs
        ends.set()
        server.shutdown()


def test_a_run_keeps_to_loopback_and_others_out_of_its_folders_until_ctrl_c(job, tmp_path):
    with WatchedRun(tmp_path, job) as run:
        run.wait_for_round(0)
        connections = [item for process in run.processes for item in process.net_connections()]
        addresses = [item.laddr.ip for item in connections if item.status == "LISTEN"]
        for taken in f"--run-dir {tmp_path}", f"--save {tmp_path}/saved":
            rival = run_script("train.py", f"{job} --num-rollout 1 --run-dir {tmp_path}/rival {taken}")
            assert rival.returncode == 2
            assert f"{taken} is in use by process {run.driver.pid}" in rival.stderr
        os.killpg(run.driver.pid, signal.SIGINT)
        run.assert_ends_cleanly(130, "Interrupted.")
    assert addresses
    assert all(address.endswith("127.0.0.1") for address in addresses)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("engine", "ending"),
    [
        *(("embedded", ending) for ending in ENDINGS),
        *(
            pytest.param("sglang", ending, marks=needs_sglang)
            for ending in ("ctrl-c", "killed driver", "killed engine")
        ),
    ],
)
def test_a_signal_from_outside(engine, ending, job, assert_resumes, tmp_path):
    end_run, code, last_words = ENDINGS[ending]
    with WatchedRun(tmp_path, f"{job} --rollout-engine {engine} --async-save") as run:
        run.wait_for_round(1)
        end_run(run, engine)
        run.assert_ends_cleanly(code, last_words)
    assert_resumes(tmp_path / "saved")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "last_words"),
    [
        ("--custom-rm-path tests.e2e.faults.nan_reward_in_round_2", "must give a finite number, but gave nan"),
        (
            "--custom-megatron-before-train-step-hook-path tests.e2e.faults.nan_gradient_in_round_2",
            "The gradient's norm is nan, so no step was taken",
        ),
    ],
)
def test_a_nan_reaches_no_checkpoint(flags, last_words, job, assert_resumes, tmp_path):
    with WatchedRun(tmp_path, f"{job} {flags} --async-save") as run:
        run.wait_for_round(0)
        run.assert_ends_cleanly(1, last_words)
    assert latest_iteration(tmp_path / "saved") == 1
    assert_resumes(tmp_path / "saved")


@pytest.mark.slow
@needs_sglang
@pytest.mark.timeout(1200)
def test_sglang_is_replaced_and_then_preempted(tmp_path):
    assert_survives_a_dead_engine_and_sigterm(tmp_path, "")


@pytest.mark.slow
def test_a_hung_reward_server(job, reward_server, assert_resumes, tmp_path):
    url, hangs = reward_server
    flags = job.replace("--custom-rm-path tests.plugins.even_tokens", f"--rm-type remote_rm --rm-url {url}")
    with WatchedRun(tmp_path, f"{flags} --distributed-timeout-minutes 1") as run:
        run.wait_for_round(0)
        hangs.set()
        run.assert_ends_cleanly(1, "No sample was finished for 60 s, while waiting for rewards", within=90)
    assert_resumes(tmp_path / "saved")


@pytest.mark.slow
def test_a_checkpoint_with_any_file_cut_is_refused_and_the_one_before_resumes(train, job, tmp_path):
    saved = tmp_path / "saved"
    flags = f"{job} --load {saved} --save {saved} --save-interval 1"
    train(tmp_path, f"{flags} --num-rollout 2")
    last = saved / "iter_0000001"
    small = [last / name for name in (".metadata", "slime.json", "rng_state_0.json")]
    for path in [*last.glob("*[0-9].distcp"), *small, *saved.glob("rollout/*_1.pt")]:  # only Megatron reads the others
        whole = path.read_bytes()
        path.write_bytes(whole[:-10])
        assert str(path) in train(tmp_path, f"{flags} --num-rollout 3", expect=2).output
        assert latest_iteration(saved) == 1
        path.write_bytes(whole)
    os.truncate(last / ".metadata", 0)
    assert "--ckpt-step 0" in train(tmp_path, f"{flags} --num-rollout 3", expect=2).output
    checksums = train(tmp_path, f"{flags} --num-rollout 2 --ckpt-step 0").series("sync/checksum")
    assert checksums[1] == checksums[2]


@pytest.mark.slow
def test_two_jobs_at_once_and_the_end_of_one_leaves_the_other_alone(job, tmp_path):
    with WatchedRun(tmp_path / "first", job) as first, WatchedRun(tmp_path / "second", job) as second:
        first.wait_for_round(0)
        second.wait_for_round(0)
        assert first.process("gcs/gcs_server") != second.process("gcs/gcs_server")
        first.driver.terminate()
        first.assert_ends_cleanly(130, "Interrupted.")
        second.wait_for_round(latest_iteration(second.folder / "saved") + 3)
        second.driver.terminate()
        second.assert_ends_cleanly(130, "Interrupted.")


@pytest.mark.slow
def test_one_of_two_ranks_dies_and_is_named_though_the_other_fails_too(train, job, tmp_path):
    hook = "--custom-megatron-before-train-step-hook-path tests.e2e.faults.second_trainer_dies"
    run = train(tmp_path, f"{job} {hook} --num-rollout 3 --actor-num-gpus-per-node 2 --rollout-num-gpus 1", expect=1)
    assert "error: trainer-1 died" in run.output


@pytest.mark.slow
def test_a_failing_plugin_shows_its_own_traceback(train, job, tmp_path):
    run = train(tmp_path, f"{job} --custom-megatron-init-path tests.e2e.plugins.fail --num-rollout 1", expect=1)
    assert "error: trainer-0 failed" in run.output
    assert 'raise KeyError("planted")' in run.output
