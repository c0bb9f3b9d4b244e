"""Finds the answer in a response and in a label. Text only: nothing here can take long."""

import math
import re
from decimal import Decimal
from typing import Any

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_FINAL_LINE = re.compile(r"####([^#\n]*)\Z")
_THOUSANDS_MARK = re.compile(r"\{,\}|,\\!|\\,|,")
_GROUPED_NUMBER = re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:(?:{_THOUSANDS_MARK.pattern})\d{{3}})+(?:\.\d*)?")
_WHOLE_NUMBER = re.compile(r"[-+]?\d+(?:\.0*)?")
_SCIENTIFIC = re.compile(r"[-+]?\d+(?:\.\d+)?[eE][-+]?\d{1,2}")
_MATH_MODE = re.compile(r"\$+([^$]*)\$+|\\\((.*)\\\)|\\\[(.*)\\\]", re.DOTALL)


def extract_answer(text: str) -> str | None:
    """What the last `\\boxed{}` holds. A box that the text ends in is no answer."""
    start = max((box.end() for box in _BOX.finditer(text)), default=None)
    if start is None:
        return None
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return text[start : brace.start()]
    return None


def label_answer(label: Any) -> str:
    """Raises ValueError for a label that holds no answer."""
    if isinstance(label, bool) or not isinstance(label, str | int | float | Decimal):
        raise ValueError("it is neither a string nor a number")
    if not isinstance(label, str):
        if not isinstance(label, int) and not math.isfinite(label):
            raise ValueError("it is not a finite number")
        return format(Decimal(str(label)), "f")
    if final := _FINAL_LINE.search(label.rstrip()):
        label = final[1]
    boxed = extract_answer(label)
    answer = tidy(label if boxed is None else boxed)
    if not answer:
        raise ValueError("it is empty")
    return answer


def tidy(answer: str) -> str:
    """Rewrites the spellings of a number that LaTeX would read as a pair or as a product with e."""
    answer = answer.strip().replace("\N{MINUS SIGN}", "-")
    if inner := _MATH_MODE.fullmatch(answer):
        answer = "".join(inner.groups("")).strip()
    number = answer.removeprefix("\\$").removeprefix("$").strip()
    if _GROUPED_NUMBER.fullmatch(number):
        return _THOUSANDS_MARK.sub("", number)
    if _SCIENTIFIC.fullmatch(number):
        return format(Decimal(number), "f")
    return number if _WHOLE_NUMBER.fullmatch(number) else answer


def plain_verdict(answer: str, expected: str) -> bool | None:
    """None if it takes algebra to tell."""
    if not answer or answer == expected:
        return bool(answer)
    if _WHOLE_NUMBER.fullmatch(answer) and _WHOLE_NUMBER.fullmatch(expected):
        return Decimal(answer) == Decimal(expected)
    return None
