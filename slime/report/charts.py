"""Lays out series as SVG paths. Neighbouring rounds share a point, so a chart's size has a bound."""

import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from slime.observability.plain_text import printable
from slime.report import wording
from slime.report.series import Series

SIZE = 1000  # of the square in which paths are drawn, and which the page stretches
_MOST_POINTS = 150
_MOST_DOTS = 40


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: dict[float, str]

    def share(self, value: float) -> float:
        return (value - self.low) / (self.high - self.low)


def value_axis(low: float, high: float) -> Axis:
    """Return an axis that covers `low` to `high`, and begins and ends on a tick."""
    if high - low <= max(1e-4 * abs(high), 1e-30):  # a constant, but for rounding
        low, high = (0, 1) if abs(high) < 1e-29 else (min(0, low), max(0, high))
    step = _round_step((high - low) / 5)
    values = [index * step for index in range(math.floor(low / step + 1e-9), math.ceil(high / step - 1e-9) + 1)]
    return Axis(values[0], values[-1], {value: _tick_text(value, step) for value in values})


def round_axis(first: int, last: int) -> Axis:
    """Return an axis with a slot for each round, so that a single round stands in the middle."""
    step = round(_round_step(max(1, (last - first) / 6)))
    ticks = range(math.ceil(max(first, 0) / step) * step, last + 1, step)
    return Axis(first - 0.5, last + 0.5, {tick: _tick_text(tick, step) for tick in ticks})


def _round_step(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(factor * power for factor in (1, 2, 5, 10) if factor * power >= least * (1 - 1e-9))


def _tick_text(value: float, step: float) -> str:
    if value == 0:
        return "0"
    if not 1e-4 <= step < 1e6:
        return wording.exponential(value, 6)
    return f"{value / 1000:g}k" if step >= 1000 else f"{value:g}"


@dataclass(frozen=True)
class Line:
    label: str
    series: Series
    colour: str  # a class of the style sheet


@dataclass(frozen=True)
class Trace:
    label: str
    colour: str
    line: str = ""
    dots: str = ""
    band: str = ""
    bars: str = ""


@dataclass(frozen=True)
class Chart:
    x: Axis
    y: Axis
    traces: list[Trace]
    levels: Mapping[str, float]
    gaps: list[float]  # the rounds about which a value was not finite
    hover: str  # JSON, for the page's script


class _Buckets:
    def __init__(self, lines: Sequence[Line]) -> None:
        rounds = np.unique(np.concatenate([np.array(line.series.rounds) for line in lines]))
        width = -(-len(rounds) // _MOST_POINTS)
        self.firsts = rounds[::width]
        self.lasts = np.append(rounds[width - 1 :: width], rounds[-1])[: len(self.firsts)]
        self.centres = (self.firsts + self.lasts) / 2
        self.axis = round_axis(int(rounds[0]), int(rounds[-1]))


class _Points:
    """The mean, minimum and maximum of a series in each bucket, or NaN where it has no finite value."""

    def __init__(self, series: Series, buckets: _Buckets) -> None:
        values, count = np.array(series.values), len(buckets.firsts)
        places = np.searchsorted(buckets.firsts, np.array(series.rounds), side="right") - 1
        is_finite = ~np.isnan(values)
        self.has_gap = np.bincount(places[~is_finite], minlength=count) > 0
        places, values = places[is_finite], values[is_finite]
        counts = np.bincount(places, minlength=count)
        self.mean = np.bincount(places, values, count) / np.where(counts, counts, np.nan)
        self.low, self.high = self.mean.copy(), self.mean.copy()
        np.minimum.at(self.low, places, values)
        np.maximum.at(self.high, places, values)

    def text(self, index: int, write: Callable[[float], str]) -> str:
        if np.isnan(self.mean[index]):
            return "not finite" if self.has_gap[index] else ""
        low, high = write(self.low[index]), write(self.high[index])
        spread = f" ({low} to {high})" if low != high else ""
        gap = ", some not finite" if self.has_gap[index] else ""
        return write(self.mean[index]) + spread + gap


def line_chart(
    lines: Sequence[Line],
    floor: float | None = None,
    levels: Mapping[str, float] | None = None,
    write: Callable[[float], str] = wording.number,
) -> Chart:
    """Lay out a line chart whose axis reaches down to `floor` at least.

    A band spans the values of the rounds that share a point, so no spike is lost.
    """
    buckets, levels = _Buckets(lines), levels or {}
    points = [_Points(line.series, buckets) for line in lines]
    given = [*levels.values(), *([] if floor is None else [floor])]
    extent = np.concatenate([given, *(part for each in points for part in (each.low, each.high))])
    extent = extent[~np.isnan(extent)]
    y = value_axis(float(extent.min()), float(extent.max())) if extent.size else value_axis(0, 1)
    traces = [_line_trace(line, each, buckets, y) for line, each in zip(lines, points, strict=True)]
    return _chart(buckets, y, points, traces, levels, write)


def stacked_chart(lines: Sequence[Line], write: Callable[[float], str]) -> Chart:
    buckets = _Buckets(lines)
    points = [_Points(line.series, buckets) for line in lines]
    tops = np.cumsum([np.nan_to_num(each.mean) for each in points], axis=0)
    y, traces = value_axis(0, float(tops.max())), []
    margin = 0.5 if len(buckets.firsts) > _MOST_DOTS else 0.4
    lefts, rights = _across(buckets, buckets.firsts - margin), _across(buckets, buckets.lasts + margin)
    for line, bottom, top in zip(lines, [np.zeros(len(lefts)), *tops[:-1]], tops, strict=True):
        corners = zip(lefts, rights, _down(y, bottom), _down(y, top), strict=True)
        bars = "".join(f"M{left} {low}V{high}H{right}V{low}z" for left, right, low, high in corners if low != high)
        traces.append(Trace(line.label, line.colour, bars=bars))
    return _chart(buckets, y, points, traces, {}, write)


def _chart(
    buckets: _Buckets,
    y: Axis,
    points: list[_Points],
    traces: list[Trace],
    levels: Mapping[str, float],
    write: Callable[[float], str],
) -> Chart:
    spans = zip(_across(buckets, buckets.centres), buckets.firsts.tolist(), buckets.lasts.tolist(), strict=True)
    rows = [
        [x / SIZE, wording.rounds(first, last), *(each.text(index, write) for each in points)]
        for index, (x, first, last) in enumerate(spans)
    ]
    labels = [[printable(trace.label), trace.colour] for trace in traces]
    hover = json.dumps({"lines": labels, "rows": rows}, separators=(",", ":"))
    gaps = buckets.centres[np.any([each.has_gap for each in points], axis=0)].tolist()
    return Chart(buckets.axis, y, traces, levels, gaps, hover)


def _line_trace(line: Line, points: _Points, buckets: _Buckets, y: Axis) -> Trace:
    has_value = ~np.isnan(points.mean)
    xs = _across(buckets, buckets.centres[has_value])
    mean, low, high = (
        [f"{across} {down}" for across, down in zip(xs, _down(y, values[has_value]), strict=True)]
        for values in (points.mean, points.low, points.high)
    )
    if not mean:
        return Trace(line.label, line.colour)
    return Trace(
        line.label,
        line.colour,
        line=f"M{' '.join(mean)}",
        dots="".join(f"M{point}h0" for point in (mean if len(mean) <= _MOST_DOTS else mean[-1:])),
        band=f"M{' '.join([*low, *reversed(high)])}z" if low != high else "",
    )


def _across(buckets: _Buckets, rounds: NDArray) -> list[int]:
    return [round(SIZE * buckets.axis.share(value)) for value in rounds.tolist()]


def _down(axis: Axis, values: NDArray) -> list[int]:
    return [round(SIZE * (1 - axis.share(value))) for value in values.tolist()]
