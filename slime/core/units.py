"""Sizes, their rounding, and how they are written for people."""

MIB = 1 << 20
GIB = 1 << 30


def format_bytes(count: float) -> str:
    return f"{count / GIB:.2f} GiB" if abs(count) >= GIB else f"{count / MIB:.0f} MiB"


def round_up(value: int, multiple: int) -> int:
    return cdiv(value, multiple) * multiple


# Triton has these two as well, in a wrapper that costs a few microseconds before each launch.
def cdiv(value: int, divisor: int) -> int:
    return -(-value // divisor)


def next_power_of_2(value: int) -> int:
    return 1 << (value - 1).bit_length()
