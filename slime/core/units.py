"""Sizes in bytes, and how they are written for people."""

MIB = 1 << 20
GIB = 1 << 30


def format_bytes(count: float) -> str:
    return f"{count / GIB:.2f} GiB" if abs(count) >= GIB else f"{count / MIB:.0f} MiB"


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
