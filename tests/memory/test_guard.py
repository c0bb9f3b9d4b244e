"""The guard's judgement, on the readings of a simulated card. tests/e2e plants faults in real runs."""

import pytest

from slime.config import parse_config
from slime.config.shape import shape_from_flags
from slime.core.units import GIB, MIB
from slime.memory.draft_watch import DraftWatch
from slime.memory.guard import Guard
from slime.memory.plan import Limits, make_plan
from slime.memory.readings import DraftAudit, PoolReading, ProcessReading, Reading
from slime.memory.workload import Workload
from tests.memory.test_plan import SHORT

PHASES = ("generate", "release", "train", "resume_weights", "sync", "resume_cache")
ENGINE, TRAINER = "engine-0", "trainer-0"


class Card:
    """`fault(card, round, phase)` may change its figures after each phase."""

    def __init__(self, fault, exact=True):
        config = parse_config(SHORT.split(), gpu_count=1)
        workload = Workload(config, shape_from_flags(config.model), None, 256)
        self.plan = make_plan(workload, Limits(79 * GIB, 125 * GIB))
        weights, cache = workload.engine_weight_bytes, self.plan.kv_tokens * workload.kv_token_bytes
        self._changes = {"release": -weights - cache, "resume_weights": weights, "resume_cache": cache}
        self._fault, self._exact = fault, exact
        self.held, self.host = {ENGINE: GIB + weights + cache, TRAINER: 31 * GIB}, {ENGINE: GIB, TRAINER: GIB}
        self.foreign = self.spike = self.tokens = 0
        self.busy = ()

    def first_verdict(self, rounds=6, last_round=None):
        guard = self.guard = Guard(self.plan, [ENGINE], last_round or rounds - 1)
        for index in range(rounds):
            for phase in PHASES:
                verdicts = guard.check_room(phase) if phase != "generate" else []
                self.held[ENGINE] += self._changes.get(phase, 0)
                self._fault(self, index, phase)
                guard.note_batch(self.tokens, None)
                verdicts = verdicts or guard.observe(self._reading(index, phase))
                if verdicts := verdicts or (guard.end_round() if phase == PHASES[-1] else []):
                    return index, verdicts[0]
        return None

    def _reading(self, index, phase):
        charged = self.held | ({} if self._exact else {ENGINE: self.held[ENGINE] + self.foreign})
        processes = {
            name: ProcessReading("node", self.host[name], "0", charged[name], self._exact, allocated=self.held[name])
            for name in self.held
        }
        used, host = sum(charged.values()), sum(self.host.values())
        peak = charged | {TRAINER: charged[TRAINER] + self.spike}
        pools = {
            "node card 0": PoolReading(
                True, used, 80 * GIB - sum(self.held.values()) - self.foreign, used + self.spike, peak
            ),
            "node host": PoolReading(False, host, 99 * GIB, host, dict(self.host)),
        }
        return Reading(index, phase, processes, pools, busy=self.busy)


def grows(process, at, sizes, place="held"):
    def fault(card, index, phase):
        if phase == at:
            getattr(card, place)[process] += sizes(index)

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
    index, verdict = Card(fault).first_verdict()
    assert (index, verdict.check, verdict.process, verdict.phase) == expected
    assert verdict.fatal


def test_a_verdict_counts_the_rounds_that_are_left():
    card = Card(grows(TRAINER, "train", lambda _: 2 * GIB))
    _, verdict = card.first_verdict()
    assert verdict.growth_per_round == 2 * GIB
    assert verdict.rounds_left == (79 * GIB - sum(card.held.values())) // (2 * GIB)


@pytest.mark.parametrize(("last_round", "fatal"), [(100, False), (100_000, True)])
def test_a_slow_leak_stops_only_a_run_that_it_would_kill(last_round, fatal):
    _, verdict = Card(grows(TRAINER, "train", lambda _: 3 * MIB)).first_verdict(100, last_round)
    assert (verdict.process, verdict.phase, verdict.growth_per_round, verdict.fatal) == (
        TRAINER,
        "train",
        3 * MIB,
        fatal,
    )


def test_a_resume_that_would_not_fit_is_never_asked_for():
    def other_job(card, index, phase):
        card.foreign = 40 * GIB * (index == 1 and phase == "train")

    index, verdict = Card(other_job).first_verdict()
    assert (index, verdict.check, verdict.process, verdict.phase) == (1, "room", ENGINE, "resume_weights")


def test_a_peak_between_boundaries_breaks_the_limit():
    def spike(card, index, phase):
        card.spike = 50 * GIB * (phase == "train")

    index, verdict = Card(spike).first_verdict()
    assert (index, verdict.check, verdict.process, verdict.phase) == (0, "limit", TRAINER, "train")


@pytest.mark.parametrize("is_told", [True, False])
def test_a_replacement_is_not_blamed_for_how_it_differs(is_told):
    def replaced(card, index, phase):
        if (index, phase) == (2, "train") and is_told:
            card.guard.forget([ENGINE])
        card.held[ENGINE] += GIB * ((index, phase) == (2, "resume_weights"))
        card.held[TRAINER] += GIB * ((index, phase) == (2, "sync"))  # a new group's buffers
        card.held[ENGINE] += GIB * ((index, phase) == (4, "resume_cache"))

    assert Card(replaced).first_verdict()[0] == (4 if is_told else 2)


@pytest.mark.parametrize("is_told", [True, False])
def test_a_rollout_that_is_under_way_is_no_leak(is_told):
    def further_each_round(card, index, phase):
        card.busy = (ENGINE,) * (is_told and phase != "generate")
        card.host[ENGINE] = GIB + (phase != "generate") * index * 64 * MIB

    assert (Card(further_each_round).first_verdict() is None) == is_told


def longer_batches(card, index, phase):
    if phase == "generate":
        card.tokens += 1_000_000
        card.host[ENGINE] += 60 * MIB


def another_job_grows(card, index, phase):
    card.foreign += 100 * MIB * (phase == "generate")


warms_up = grows(TRAINER, "train", lambda index: GIB >> index)
swings = grows(ENGINE, "generate", lambda index: [0, 120, 0, 0, -120, 40, 40, 40][index] * MIB if index < 8 else 0)


@pytest.mark.parametrize("exact", [True, False])
@pytest.mark.parametrize("cause", [warms_up, swings, longer_batches, another_job_grows])
def test_these_are_no_leak(cause, exact):
    assert Card(cause, exact).first_verdict(30) is None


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
    assert not watch.check(Reading(0, "start", {}, {}, {ENGINE: loaded}))
    [verdict] = watch.check(Reading(0, "sync", {}, {}, {ENGINE: audit}))
    assert cause in verdict.message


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
        verdicts = watch.check(Reading(0, name, {}, {}, {"engine-0": DraftAudit(fingerprints, ["embed_tokens"], MIB)}))
    assert bool(verdicts) == is_fault
    assert not watch.check_acceptance(1.0)
