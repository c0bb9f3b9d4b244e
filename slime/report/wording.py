"""Formats numbers, durations and rounds for the report."""

import math

from slime.memory.snapshot import START


def number(value: float) -> str:
    """Format a number with three significant digits, or with all those before the point."""
    if math.isnan(value):
        return "not finite"
    size = abs(value)
    if size == 0:
        return "0"
    if not 1e-3 <= size < 1e7:
        return exponential(value, 2)
    return f"{value:,.{max(0, 2 - math.floor(math.log10(size)))}f}"


def exponential(value: float, digits: int) -> str:
    mantissa, exponent = f"{value:.{digits - 1}e}".split("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def duration(seconds: float) -> str:
    if not seconds >= 60:
        return f"{seconds * 1000:.0f} ms" if 0 < seconds < 0.1 else f"{number(seconds)} s"
    minutes, rest = divmod(round(seconds), 60)
    return f"{minutes} min {rest} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def rounds(first: int, last: int) -> str:
    if first == last:
        return "the start" if first == START else f"round {first:,}"
    return f"the start to round {last:,}" if first == START else f"rounds {first:,} to {last:,}"
