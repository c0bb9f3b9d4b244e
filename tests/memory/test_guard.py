"""The guard's judgement, on the snapshots of a simulated GPU. tests/e2e plants faults in real runs."""

import pytest

from slime.config import parse_config
from slime.core.units import GIB, MIB
from slime.memory.draft_watch import DraftWatch
from slime.memory.guard import Guard
from slime.memory.plan import Limits, make_plan
from slime.memory.snapshot import DraftAudit, PoolSnapshot, ProcessSnapshot, Snapshot
from slime.memory.workload import Workload
from slime.models.flags import spec_from_flags
from tests.memory.test_plan import SHORT

PHASES = ("generate", "release", "train", "resume_weights", "sync", "resume_cache")
ENGINE, TRAINER = "engine-0", "trainer-0"


class FakeGPU:
    """`fault(gpu, round, phase)` may change its figures after each phase."""

    def __init__(self, fault, exact=True):
        config = parse_config(SHORT.split(), gpu_count=1)
        workload = Workload(config, spec_from_flags(config.model), None, 256)
        self.plan = make_plan(workload, Limits(79 * GIB, 125 * GIB))
        weights, cache = workload.engine_weight_bytes, self.plan.kv_tokens * workload.kv_token_bytes
        self._changes = {"release": -weights - cache, "resume_weights": weights, "resume_cache": cache}
        self._fault, self._exact = fault, exact
        self.held, self.host = {ENGINE: GIB + weights + cache, TRAINER: 31 * GIB}, {ENGINE: GIB, TRAINER: GIB}
        self.foreign = self.spike = self.tokens = 0
        self.busy = ()

    def first_violation(self, rounds=6, last_round=None):
        guard = self.guard = Guard(self.plan, [ENGINE], last_round or rounds - 1)
        for index in range(rounds):
            for phase in PHASES:
                violations = guard.check_room(phase) if phase != "generate" else []
                self.held[ENGINE] += self._changes.get(phase, 0)
                self._fault(self, index, phase)
                guard.note_batch(self.tokens, None)
                violations = violations or guard.observe(self._snapshot(index, phase))
                if violations := violations or (guard.end_round() if phase == PHASES[-1] else []):
                    return index, violations[0]
        return None

    def _snapshot(self, index, phase):
        charged = self.held | ({} if self._exact else {ENGINE: self.held[ENGINE] + self.foreign})
        processes = {
            name: ProcessSnapshot("node", self.host[name], "0", charged[name], self._exact, allocated=self.held[name])
            for name in self.held
        }
        used, host = sum(charged.values()), sum(self.host.values())
        peak = charged | {TRAINER: charged[TRAINER] + self.spike}
        pools = {
            "node card 0": PoolSnapshot(
                True, used, 80 * GIB - sum(self.held.values()) - self.foreign, used + self.spike, peak
            ),
            "node host": PoolSnapshot(False, host, 99 * GIB, host, dict(self.host)),
        }
        return Snapshot(index, phase, processes, pools, busy=self.busy)


def grows(process, at, sizes, place="held"):
    def fault(gpu, index, phase):
        if phase == at:
            getattr(gpu, place)[process] += sizes(index)

    return fault


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        (grows(TRAINER, "sync", lambda _: 15 * GIB), (0, "sync", TRAINER, "sync")),
        (grows(TRAINER, "sync", lambda _: 64 * MIB), (3, "leak", TRAINER, "sync")),
        (grows(TRAINER, "train", lambda index: 64 * MIB + GIB * (index == 1)), (3, "leak", TRAINER, "train")),
        (grows(ENGINE, "generate", lambda _: 64 * MIB, "host"), (3, "leak", ENGINE, "generate")),
        (grows(ENGINE, "resume_weights", lambda _: 64 * MIB), (3, "leak", ENGINE, "release and resume")),
        (grows(ENGINE, "resume_cache", lambda index: GIB * (index == 2)), (2, "resume", ENGINE, "release and resume")),
        (grows(ENGINE, "release", lambda _: 15 * GIB), (0, "release", ENGINE, "release")),
    ],
)
def test_growth_is_blamed_on_its_process_and_phase(fault, expected):
    index, violation = FakeGPU(fault).first_violation()
    assert (index, violation.check, violation.process, violation.phase) == expected
    assert violation.fatal


def test_a_violation_counts_the_rounds_that_are_left():
    gpu = FakeGPU(grows(TRAINER, "train", lambda _: 2 * GIB))
    _, violation = gpu.first_violation()
    assert violation.growth_per_round == 2 * GIB
    assert violation.rounds_left == (79 * GIB - sum(gpu.held.values())) // (2 * GIB)


@pytest.mark.parametrize(("last_round", "fatal"), [(100, False), (100_000, True)])
def test_a_slow_leak_stops_only_a_run_that_it_would_kill(last_round, fatal):
    _, violation = FakeGPU(grows(TRAINER, "train", lambda _: 3 * MIB)).first_violation(100, last_round)
    assert (violation.process, violation.phase, violation.growth_per_round, violation.fatal) == (
        TRAINER,
        "train",
        3 * MIB,
        fatal,
    )


def test_a_resume_that_would_not_fit_is_never_asked_for():
    def other_job(gpu, index, phase):
        gpu.foreign = 40 * GIB * (index == 1 and phase == "train")

    index, violation = FakeGPU(other_job).first_violation()
    assert (index, violation.check, violation.process, violation.phase) == (1, "room", ENGINE, "resume_weights")


def test_a_peak_between_boundaries_breaks_the_limit():
    def spike(gpu, index, phase):
        gpu.spike = 50 * GIB * (phase == "train")

    index, violation = FakeGPU(spike).first_violation()
    assert (index, violation.check, violation.process, violation.phase) == (0, "limit", TRAINER, "train")


@pytest.mark.parametrize("is_told", [True, False])
def test_a_replacement_is_not_blamed_for_how_it_differs(is_told):
    def replaced(gpu, index, phase):
        if (index, phase) == (2, "train") and is_told:
            gpu.guard.forget([ENGINE])
        gpu.held[ENGINE] += GIB * ((index, phase) == (2, "resume_weights"))
        gpu.held[TRAINER] += GIB * ((index, phase) == (2, "sync"))  # a new group's buffers
        gpu.held[ENGINE] += GIB * ((index, phase) == (4, "resume_cache"))

    assert FakeGPU(replaced).first_violation()[0] == (4 if is_told else 2)


@pytest.mark.parametrize("is_told", [True, False])
def test_a_rollout_that_is_under_way_is_no_leak(is_told):
    def further_each_round(gpu, index, phase):
        gpu.busy = (ENGINE,) * (is_told and phase != "generate")
        gpu.host[ENGINE] = GIB + (phase != "generate") * index * 64 * MIB

    assert (FakeGPU(further_each_round).first_violation() is None) == is_told


def longer_batches(gpu, index, phase):
    if phase == "generate":
        gpu.tokens += 1_000_000
        gpu.host[ENGINE] += 60 * MIB


def another_job_grows(gpu, index, phase):
    gpu.foreign += 100 * MIB * (phase == "generate")


warms_up = grows(TRAINER, "train", lambda index: GIB >> index)
swings = grows(ENGINE, "generate", lambda index: [0, 120, 0, 0, -120, 40, 40, 40][index] * MIB if index < 8 else 0)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("cause", [warms_up, swings, longer_batches, another_job_grows])
def test_these_are_no_leak(cause, exact):
    assert FakeGPU(cause, exact).first_violation(30) is None


@pytest.mark.parametrize(
    ("audit", "cause"),
    [
        (DraftAudit({"norm.weight": 2}, ["embed_tokens.weight"], MIB), "norm.weight changed"),
        (DraftAudit({"norm.weight": 1, "embed_tokens.weight": 1}, [], MIB), "stopped sharing embed_tokens.weight"),
        (DraftAudit({"norm.weight": 1}, ["embed_tokens.weight"], 3 * MIB), "changed its size by 2 MiB"),
    ],
)
def test_a_draft_that_changes(audit, cause):
    watch, loaded = DraftWatch(), DraftAudit({"norm.weight": 1}, ["embed_tokens.weight"], MIB)
    assert not watch.check(Snapshot(0, "start", {}, {}, {ENGINE: loaded}))
    [violation] = watch.check(Snapshot(0, "sync", {}, {}, {ENGINE: audit}))
    assert cause in violation.message


def test_a_collapse_of_acceptance_is_told_once():
    watch = DraftWatch()
    alarms = [watch.check_acceptance(length) for length in (2.6, 2.4, 2.0, 2.5, 1.1, 1.0)]
    assert [len(alarm) for alarm in alarms] == [0, 0, 0, 0, 1, 0]
    assert "collapsed from 2.45 to 1.10" in alarms[4][0].message


@pytest.mark.parametrize(
    ("phase", "changed", "is_fault"),
    [("sync_draft", "fc.weight", False), ("sync_draft", "hot_token_id", True), ("sync", "fc.weight", True)],
)
def test_a_draft_that_learns_may_change_only_its_weights_and_only_in_its_own_sync(phase, changed, is_fault):
    watch, loaded = DraftWatch(learns=True), {"fc.weight": 1, "hot_token_id": 1}
    for name, fingerprints in ("start", loaded), (phase, loaded | {changed: 2}):
        violations = watch.check(
            Snapshot(0, name, {}, {}, {"engine-0": DraftAudit(fingerprints, ["embed_tokens"], MIB)})
        )
    assert bool(violations) == is_fault
    assert not watch.check_acceptance(1.0)
