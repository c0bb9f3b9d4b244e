"""A run that is dealt random faults, and resumed wherever it ends, learns exactly what an undisturbed one does."""

import contextlib
import os
import random
import re
import signal
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import psutil
import pytest
import torch

from slime.checkpoint.folder import iteration_folder, latest_iteration, read_manifest
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from tests.e2e.watched_run import WatchedRun
from tests.models.test_conversion import tensors_in
from tests.runs import DUMPS, ROOT, Run, still_alive, train

PROCESSES = {
    "trainer": "ray::TrainRayActor",
    "manager": "ray::RolloutManager",
    "node": "ray::NodeActor",
    "engine": "slime.engines.embedded",
    "driver": "train.py",
    "raylet": "raylet/raylet",
    "gcs": "gcs/gcs_server",
}
REPLACEABLE = "trainer", "manager", "node", "engine"
# A deadline that passes on a loaded machine is only one more fault.
TOLERANCE = """--use-fault-tolerance --max-restarts 100 --hang-timeout 12 --on-sample-error retry --max-sample-retries 1
    --rollout-health-check-interval 0.5 --rollout-health-check-timeout 6 --save-interval 3 --async-save
    --keep-checkpoints 2 --custom-rm-path tests.e2e.faults.reward_that_fails_on_request"""
ALONE = {"RAY_ADDRESS": "local", "OMP_NUM_THREADS": "1"}
PATIENCE_SECONDS = 600


@dataclass(frozen=True)
class Fault:
    name: str
    deal: Callable  # gets the run and the process
    target: str = "driver"
    code: int | None = None  # if it ends the run
    saves: bool = False  # and if that loses no round
    is_mild: bool = False


def kill(name):
    code = {"driver": -signal.SIGKILL, "raylet": 1, "gcs": 1}.get(name)
    return Fault(f"kill {name}", lambda run, process: process.kill(), name, code)


def hang(name):
    return Fault(f"stop {name}", lambda run, process: process.suspend(), name)


def pause(name):
    def deal(run, process):
        process.suspend()
        time.sleep(1)
        process.resume()

    return Fault(f"pause {name}", deal, name, is_mild=True)


def preempt(number, whom):
    def deal(run, driver):
        if whom == "group":
            return os.killpg(driver.pid, number)
        for process in [driver, *driver.children(recursive=True)] if whom == "all" else [driver]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    return Fault(f"{number.name} to {whom}", deal, code=130, saves=True)


def reward(how, **effects):
    return Fault(f"reward {how}", lambda run, _: (run.folder / f"reward {how}").touch(), **effects)


def fill_disk(part):
    def deal(run, _):
        with contextlib.suppress(FileExistsError):
            (run.folder / "full").symlink_to(run.folder / part)

    return Fault(f"full disk in /{part}", deal, code=1)


SEVERE = [
    *map(kill, PROCESSES),
    *map(hang, REPLACEABLE),
    preempt(signal.SIGTERM, "group"),
    preempt(signal.SIGTERM, "all"),
    preempt(signal.SIGUSR1, "driver"),
    preempt(signal.SIGINT, "group"),
    reward("fails", code=1, saves=True),
    reward("holds the GIL"),
    fill_disk("saved"),
    fill_disk(""),
]
MILD = [*map(pause, PROCESSES), reward("fails once", is_mild=True)]


class Chaos(contextlib.AbstractContextManager):
    """Keeps a run going by its one command line, and checks what each end of it leaves behind."""

    def __init__(self, folder, flags, seed):
        self.folder, self._flags, self._random = folder, flags, random.Random(seed)
        self.run, self.counts = None, Counter()
        self._is_settled = False

    def __exit__(self, *_):
        if self.run:
            self.run.__exit__()

    def deal(self, burst):
        """Deal the faults in quick succession, so that the later ones hit the recovery from the first.

        Return those whose process was gone by then.
        """
        self._settle()
        self.run.look()
        trained, dealt = self._rounds()[-1], []
        for fault in burst:
            time.sleep(self._random.uniform(0, 0.7))
            with contextlib.suppress(psutil.NoSuchProcess, ProcessLookupError, IndexError):
                fault.deal(self.run, self._find(fault.target)[0])
                dealt.append(fault)
        print(f"dealt after round {trained}: {', '.join(fault.name for fault in dealt)}", flush=True)
        self.counts["faults"] += len(dealt)
        self._is_settled = bool(dealt) and all(fault.is_mild for fault in dealt)
        if ending := [fault for fault in dealt if fault.code is not None]:
            code, output = self._end()
            assert code in (1, *(fault.code for fault in ending)), output
            if len(dealt) == 1:
                assert code == ending[0].code, output
                assert not ending[0].saves or latest_iteration(self.folder / "saved") >= trained, output
        return [fault for fault in burst if fault not in dealt]

    def _settle(self):
        """Wait for rounds that have begun after the last fault."""
        if not self._is_settled:
            run, known = self.run, len(self._rounds()) if self.run else 0
            self._wait(lambda: len(self._rounds()) > (known + 2 if self.run is run else 0))
        self._is_settled = True

    def _wait(self, condition):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            if self.run and self.run.driver.poll() is not None:
                assert self._end()[0] == 1  # as after too many restarts of an engine
            if not self.run:
                faulty = {"PYTHONPATH": f"{ROOT}/tests/e2e/full_disk", "FULL_DISK": f"{self.folder}/full"}
                self.run = WatchedRun(self.folder, self._flags, RAY_gcs_rpc_server_reconnect_timeout_s="10", **faulty)
                self.counts["starts"] += 1
            if "report.html go to" in self.run.output and condition():
                return
            assert time.monotonic() < deadline
            time.sleep(0.1)

    def _end(self):
        run, deadline = self.run, time.monotonic() + PATIENCE_SECONDS
        while run.driver.poll() is None:
            assert time.monotonic() < deadline
            run.look()
            time.sleep(0.5)
        if run.processes:  # else it has ended before any fault, as when Ray's start times out
            run.assert_leaves_nothing()
        run.__exit__()
        self.run = None
        self.counts.update(restarts=run.output.count("\nRestart "), engines=run.output.count("Replacing engine"))
        for planted in self.folder / "full", *self.folder.glob("reward *"):
            planted.unlink(missing_ok=True)
        return run.driver.returncode, run.output

    def _rounds(self):
        return [int(number) for number in re.findall(r"^round +(\d+) ", self.run.output, re.MULTILINE)]

    def _find(self, name):
        with contextlib.suppress(psutil.Error):
            own = still_alive([self.run.driver, *self.run.driver.children(recursive=True)], 0)
            return [process for process in own if PROCESSES[name] in " ".join(process.cmdline()[:4])]
        return []


def assert_survives(bursts, seed, job, folder):
    make_random_checkpoint("tiny", folder / "model", num_hidden_layers=1)
    job = f"{job} {DUMPS} --hf-checkpoint {folder}/model --fp32 --rollout-shuffle --save-hf RUN_DIR/hf/{{rollout_id}}"
    with Chaos(folder / "chaos", f"{job} {TOLERANCE}".replace("RUN_DIR", f"{folder}/chaos"), seed) as chaos:
        missed = [fault for burst in bursts for fault in chaos.deal(burst)]
        while missed:
            missed = chaos.deal(missed)
        assert not chaos.deal([preempt(signal.SIGTERM, "group")])
    saved = chaos.folder / "saved"
    last = latest_iteration(saved)
    alone = train(folder / "alone", f"{job} --save RUN_DIR/saved --num-rollout {last + 1}", **ALONE)
    weights, expected = (tensors_in(run.folder / "hf" / str(last)) for run in (chaos, alone))
    assert {tensor.dtype for tensor in weights.values()} == {torch.float32}
    torch.testing.assert_close(weights, expected, rtol=0, atol=1e-5)
    assert max((weights[name] - first).abs().max() for name, first in tensors_in(folder / "model").items()) > 1e-3
    assert read_manifest(iteration_folder(saved, last)).optimizer_steps == last + 1
    for number in range(last + 1):
        ours, theirs = (run.samples(number) for run in (Run(chaos.folder, 0, ""), alone))
        assert [(item["index"], item["tokens"]) for item in ours] == [
            (item["index"], item["tokens"]) for item in theirs
        ]
    assert len(list(saved.glob("iter_*"))) <= 2
    error = max(float((weights[name] - expected[name]).abs().max()) for name in weights)
    print(f"{dict(chaos.counts)} in {last + 1} rounds; the weights differ by {error}")
    return chaos.counts


def test_a_few_faults(job, tmp_path):
    faults = [reward("fails once", is_mild=True), pause("trainer"), kill("manager"), kill("engine"), fill_disk("saved")]
    counts = assert_survives([[fault] for fault in faults], 0, job, tmp_path)
    assert counts["restarts"] >= 1 and counts["engines"] >= 1 and counts["starts"] == 2


@pytest.mark.slow
@pytest.mark.timeout(7200)
def test_fifty_faults(job, tmp_path):
    """Each severe fault comes once, and each mild one four times. Try other orders with CHAOS_SEED."""
    dice = random.Random(seed := int(os.environ.get("CHAOS_SEED", "0")))
    severe, bursts = dice.sample(SEVERE, len(SEVERE)), [[fault] for fault in MILD * 4]
    while severe:
        bursts.append([severe.pop() for _ in range(min(dice.randint(1, 4), len(severe)))])
    dice.shuffle(bursts)
    assert assert_survives(bursts, seed, job, tmp_path)["faults"] > 50
