"""The report's time section: a round's time by phase."""

from dataclasses import dataclass

from slime.observability.phase_times import SWITCH_PHASES, time_metric
from slime.report import wording
from slime.report.charts import Chart, Line, line_chart, stacked_chart
from slime.report.metric_history import ROUND_SECONDS
from slime.report.run_record import RunRecord

_GENERATION, _WAIT = time_metric("generate"), time_metric("rollout_wait")
_AFTER_GENERATION = {name: time_metric(name) for name in ("train", "switch", "evaluate", "save")}
_SWITCH_METRICS = {name.replace("_", " "): time_metric(name) for name in SWITCH_PHASES}
_IDLE = {"perf/engine_idle_ratio": ("engines", "generate"), "perf/trainer_idle_ratio": ("trainers", "train")}
TIME_METRICS = (_GENERATION, _WAIT, *_AFTER_GENERATION.values(), *_SWITCH_METRICS.values(), *_IDLE)


@dataclass(frozen=True)
class Part:
    label: str
    colour: str
    seconds: float  # in a mean round
    share: float


@dataclass(frozen=True)
class Timing:
    seconds: float
    parts: list[Part]
    switch: list[Part]
    chart: Chart
    idle: Chart | None  # of a continuous rollout


def timing_of(run: RunRecord) -> Timing | None:
    series = run.metrics.series
    if ROUND_SECONDS not in series or not (seconds := series[ROUND_SECONDS].mean()) > 0:
        return None

    def part(label: str, colour: str, key: str) -> Part:
        """Return a phase's time in a mean round. A phase that few rounds have is spread over all."""
        own = series[key].mean() * len(series[key]) / len(series[ROUND_SECONDS])
        return Part(label, colour, own, own / seconds)

    # Under async, generation overlaps training, and only the wait for it is a part of the round.
    first = ("wait for rollout", "generate", _WAIT) if _WAIT in series else ("generate", "generate", _GENERATION)
    phases = [first, *((name, name, key) for name, key in _AFTER_GENERATION.items())]
    if not (phases := [(label, colour, key) for label, colour, key in phases if key in series]):
        return None
    parts = [part(*phase) for phase in phases]
    if (rest := seconds - sum(each.seconds for each in parts)) >= 0.005 * seconds:
        parts.append(Part("other", "other", rest, rest / seconds))
    switch = [part(label, "switch", key) for label, key in _SWITCH_METRICS.items() if key in series]
    lines = [Line(label, series[key].over(series[ROUND_SECONDS]), colour) for label, colour, key in phases]
    idle = [Line(label, series[key], colour) for key, (label, colour) in _IDLE.items() if key in series]
    idle_chart = line_chart(idle, floor=0, write="{:.0%}".format) if idle else None
    return Timing(seconds, parts, switch, stacked_chart(lines, wording.duration), idle_chart)
