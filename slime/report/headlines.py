"""The few figures that say at a glance how a run is doing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from slime.report import wording
from slime.report.curves import curves_of
from slime.report.memory_use import MemoryUse
from slime.report.run_record import RunRecord
from slime.report.series import Series
from slime.report.timing import Timing

_WINDOW = 5  # rounds: one alone is too noisy
_MOST_SCORES = 2


@dataclass(frozen=True)
class Headline:
    title: str
    value: str
    detail: str
    tone: str = ""  # good, warn or bad
    hint: str = ""


def headlines_of(run: RunRecord, timing: Timing | None, uses: list[MemoryUse]) -> list[Headline]:
    headlines = [
        _trend(curve.title, series, min(_WINDOW, max(1, len(series) // 2)))
        for index, curve in enumerate(curves_of(run))
        if (series := run.metrics.series[curve.key]) and (curve.is_headline or index == 0)
    ]
    scores = list(run.metrics.scores.items())[:_MOST_SCORES]
    headlines[1:1] = [_trend(f"Eval: {name}", series, 1) for name, series in scores]
    if timing:
        longest = max(timing.parts, key=lambda part: part.seconds)
        headlines.append(
            Headline("Mean round", wording.duration(timing.seconds), f"{longest.share:.0%} {longest.label}")
        )
    return [*headlines, *_peaks(uses), _guard(run)]


def _trend(title: str, series: Series, window: int) -> Headline:
    first, last = series.mean(slice(window)), series.mean(slice(-window, None))
    detail = f"from {wording.number(first)}" if len(series) > 1 else f"at {wording.rounds(*[series.rounds[0]] * 2)}"
    hint = f"Means of the last and the first {window} rounds" if window > 1 else ""
    return Headline(title, wording.number(last), detail, "bad" if math.isnan(series.values[-1]) else "", hint)


def _peaks(uses: list[MemoryUse]) -> Iterator[Headline]:
    for use in uses:
        if use.highest:
            bounds = {"plan": use.planned, "limit": use.limit}
            detail = ", ".join(f"{name} {wording.number(size)}" for name, size in bounds.items() if size)
            tone = "bad" if use.is_over(use.highest) else ""
            yield Headline(f"{use.title} peak", f"{wording.number(use.highest.gib)} GiB", detail, tone)


def _guard(run: RunRecord) -> Headline:
    title, snapshots = "Memory guard", run.memory.snapshots
    if run.config.get("memory_guard") == "off":
        return Headline(title, "Off", "no snapshots")
    if violations := [item.latest for item in run.memory.violations.values() if item.is_current]:
        checks = ", ".join(dict.fromkeys(violation.check for violation in violations))
        tone = "bad" if any(violation.fatal for violation in violations) else "warn"
        return Headline(title, wording.counted(len(violations), "violation"), checks, tone)
    if not snapshots:
        return Headline(title, "Waiting", "no snapshots yet")
    return Headline(title, "Clear", f"in {wording.counted(snapshots, 'snapshot')}", "good")
