"""Reads memory.jsonl into the peaks of each phase and pool, and the guard's violations."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, Field

from slime.core.units import GIB
from slime.memory.snapshot import FORMAT_VERSION, START, PoolSnapshot, Violation
from slime.observability.run_files import check_version
from slime.report.metric_history import LAST_POSSIBLE_ROUND
from slime.report.series import SeriesTable

# The phases of the page. Those of a run that are not among them are steps of the colocation switch.
PHASES = ("start", "generate", "train", "sync", "switch", "evaluate", "save")


class _Line(BaseModel):
    round: Annotated[int, Field(ge=START, lt=LAST_POSSIBLE_ROUND)]
    phase: str = ""
    pools: dict[str, PoolSnapshot] = {}
    violation: Violation | None = Field(None, alias="verdict")


@dataclass(frozen=True)
class Peak:
    pool: str
    phase: str
    round: int
    snapshot: PoolSnapshot

    @property
    def gib(self) -> float:
        return self.snapshot.peak / GIB


@dataclass
class RepeatedViolation:
    latest: Violation
    first_round: int
    last_round: int
    count: int = 1
    is_current: bool = True  # or from before the run was started again


class PlaceHistory:
    """The memory peaks of all GPUs, or of all hosts. Like the plan, they date from the run's last start."""

    def __init__(self) -> None:
        self.by_phase: dict[str, Peak] = {}
        self.by_pool: dict[str, Peak] = {}
        self.series = SeriesTable()  # by phase: GiB in the fullest pool

    @property
    def highest(self) -> Peak:
        return max(self.by_pool.values(), key=lambda peak: peak.gib)

    def note(self, peak: Peak) -> None:
        for peaks, key in (self.by_phase, peak.phase), (self.by_pool, peak.pool):
            if key not in peaks or peak.gib > peaks[key].gib:
                peaks[key] = peak
        if peak.round != START:
            self.series[peak.phase].raise_to(peak.round, peak.gib)


class MemoryHistory:
    def __init__(self, path: Path) -> None:
        self.gpus, self.hosts = PlaceHistory(), PlaceHistory()
        self.violations: dict[tuple[str, str, str], RepeatedViolation] = {}
        self.snapshots = 0
        self._path, self._round = path, START

    def take(self, record: Any) -> None:
        check_version(record, FORMAT_VERSION, self._path)
        line = _Line.model_validate(record)
        if line.violation:
            self._take_violation(line.violation, line.round)
        elif line.pools:
            self._take_snapshot(line)
        else:
            raise ValueError("neither a snapshot nor a violation")

    def _take_snapshot(self, line: _Line) -> None:
        if line.phase == "start":
            self._start_again()
        if self._round == START and line.round != START:
            for place in self.gpus, self.hosts:
                place.series.forget_from(line.round)
        self._round, self.snapshots = line.round, self.snapshots + 1
        phase = _shown_phase(line)
        for name, pool in line.pools.items():
            (self.gpus if pool.is_card else self.hosts).note(Peak(name, phase, line.round, pool))

    def _start_again(self) -> None:
        self.snapshots = 0
        for place in self.gpus, self.hosts:
            place.by_phase, place.by_pool = {}, {}
        for violation in self.violations.values():
            violation.is_current = False

    def _take_violation(self, violation: Violation, round_id: int) -> None:
        key = violation.check, violation.process, violation.phase
        if (known := self.violations.get(key)) and known.is_current:
            known.latest, known.last_round, known.count = violation, round_id, known.count + 1
        else:
            self.violations[key] = RepeatedViolation(violation, round_id, round_id)


def _shown_phase(line: _Line) -> str:
    if line.round == START and line.phase != "evaluate":
        return "start"
    phase = "generate" if line.phase == "prefetch" else line.phase
    return phase if phase in PHASES else "switch"
