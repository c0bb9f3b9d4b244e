"""The report's memory section: each phase's peak on GPUs and hosts, against the plan and the limit."""

from collections import Counter
from dataclasses import dataclass

from slime.core.units import GIB
from slime.report.charts import Chart, Line, line_chart
from slime.report.memory_history import PHASES, Peak, PlaceHistory
from slime.report.run_record import RunRecord

OWNERS = ("trainer", "engine", "other")
_CHARTED = ("generate", "train", "sync")
_PLANNED_AS = {"generate": ("generate",), "train": ("reference", "train"), "sync": ("sync",), "evaluate": ("generate",)}
_MOST_POOLS = 64


@dataclass(frozen=True)
class PhaseUse:
    name: str
    peak: Peak | None
    planned: float | None

    @property
    def by_owner(self) -> dict[str, float]:
        if not self.peak:
            return {}
        sizes = Counter[str]()
        for process, size in self.peak.snapshot.peak_by_process.items():
            sizes[kind if (kind := process.partition("-")[0]) in OWNERS else "other"] += size
        return {owner: sizes[owner] / GIB for owner in OWNERS if sizes[owner]}


@dataclass(frozen=True)
class MemoryUse:
    """The memory section's figures for the GPUs or for the hosts, in GiB."""

    place: str
    phases: list[PhaseUse]
    highest: Peak | None
    planned: float | None
    limit: float | None
    pool_count: int
    fullest_pools: list[Peak]
    chart: Chart | None

    @property
    def title(self) -> str:
        return self.place[0].upper() + self.place[1:]

    @property
    def scale(self) -> float:
        return max(self.limit or 0, self.planned or 0, self.highest.gib if self.highest else 0) or 1

    def is_over(self, peak: Peak | None) -> bool:
        return bool(peak and self.limit and peak.gib > self.limit)


def memory_uses(run: RunRecord) -> list[MemoryUse]:
    plan, phases = run.plan, run.plan.phases if run.plan else []
    uses = (
        _use("GPU", run.memory.gpus, {item.name: item.gpu_gib for item in phases}, plan.gpu_limit_gib if plan else 0),
        _use(
            "host", run.memory.hosts, {item.name: item.host_gib for item in phases}, plan.host_limit_gib if plan else 0
        ),
    )
    return [use for use in uses if use.phases]


def gib(size: float) -> str:
    return f"{size:,.2f} GiB"


def _use(place: str, history: PlaceHistory, plan: dict[str, float], limit: float) -> MemoryUse:
    phases = []
    for name in PHASES:
        planned = max((plan.get(phase, 0) for phase in _PLANNED_AS.get(name, ())), default=0) or None
        if name in history.by_phase or (planned and name in plan):
            phases.append(PhaseUse(name, history.by_phase.get(name), planned))
    planned, highest = max(plan.values(), default=0) or None, history.highest if history.by_pool else None
    pools = sorted(history.by_pool.values(), key=lambda peak: -peak.gib)
    levels = {"plan": planned} if planned else {}
    if limit and highest and limit < 2 * highest.gib:  # a distant one would flatten the curves
        levels["limit"] = limit
    lines = [Line(name, history.series[name], name) for name in _CHARTED if name in history.series]
    chart = line_chart(lines, 0, levels, gib) if lines else None
    return MemoryUse(place, phases, highest, planned, limit or None, len(pools), pools[:_MOST_POOLS], chart)
