"""Finds the answer in a response and in a label. Text only: nothing here can take long."""

import math
import re
from decimal import Decimal
from typing import Any

from slime.data.prompt_text import nested_value

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_FINAL_LINE = re.compile(r"####([^#\n]*)\Z")
_THOUSANDS_MARK = re.compile(r"\{,\}|,\\!|\\,|,")
_GROUPED_NUMBER = re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:(?:{_THOUSANDS_MARK.pattern})\d{{3}})+(?:\.\d*)?")
_NAMED_OR_WITH_UNIT = re.compile(
    rf"([a-zA-Z]\s*=\s*)?(?:\\?\$)?({_GROUPED_NUMBER.pattern})((?:\s|\\[ ,;])*+(?:\\text\{{[^{{}}]*\}}|\\?%|[a-z]*))"
)
_DECIMAL = re.compile(r"[-+]?\d+(?:\.\d*)?")
_SCIENTIFIC = re.compile(r"[-+]?\d+(?:\.\d+)?[eE][-+]?\d{1,3}")
_MATH_MODE = re.compile(r"\$++([^$]*+)\$++|\\\((.*)\\\)|\\\[(.*)\\\]", re.DOTALL)
_STYLED = re.compile(r"\\(?:text|textbf|mathbf|mathrm|boldsymbol)\s*\{([^{}]*)\}")
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c][^<>\s]{1,40}[|\uff5c]>|</s>|<end_of_turn>|<eos>")
# What pandas and spreadsheets write into a CSV file for a value that is missing.
_MISSING = re.compile(r"nan|NaN|null|NULL|<NA>|#(?:N/A|DIV/0!|VALUE!|REF!|NAME\?|NUM!)")
_FLOAT_DIGITS = range(15, 18)


def extract_answer(passage: str) -> str | None:
    r"""Return the content of the last `\boxed{}`. A box that is never closed is no answer."""
    start = max((box.end() for box in _BOX.finditer(passage)), default=None)
    if start is None:
        return None
    depth = 1
    for brace in _BRACE.finditer(passage, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return passage[start : brace.start()]
    return None


def without_special_tokens(response: str) -> str:
    """Strip special tokens. A response keeps its end-of-turn token without --rollout-skip-special-tokens."""
    return _SPECIAL_TOKEN.sub(" ", response)


def after_reasoning(response: str) -> str:
    """Return what follows the reasoning, without special tokens. Reasoning that never ends leaves nothing."""
    return without_special_tokens(response).rpartition("</think>")[2].partition("<think>")[0]


def label_values(label: Any) -> list[Any]:
    """Return the values of a label that may be a list, or the text of one, as a CSV file has it."""
    if hasattr(label, "tolist"):  # NumPy's
        label = label.tolist()
    if isinstance(label, str):
        if _MISSING.fullmatch(label.strip()):
            raise ValueError("it stands for a missing value")
        if label.lstrip().startswith("[") and isinstance(values := nested_value(label), list):
            return values
    return label if isinstance(label, list) else [label]


def label_answer(label: Any) -> str:
    """Return the answer in a label, or raise ValueError if it holds none."""
    values = label_values(label)
    if len(values) == 1 and not (isinstance(label, str) and isinstance(values[0], list)):
        label = values[0]
    elif not isinstance(label, str) or any(isinstance(value, str) for value in values):  # [1, 2] is an interval
        raise ValueError("it is a list, but not of one answer")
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
    if answer.lower() == "n/a":
        raise ValueError("it stands for a missing value. Write a fraction with \\frac")
    return answer


def tidy(answer: str) -> str:
    """Normalize the spellings of a number that LaTeX would read as a pair or as a product with e."""
    answer = answer.strip().replace("\N{MINUS SIGN}", "-")
    if inner := _MATH_MODE.fullmatch(answer):
        answer = "".join(inner.groups("")).strip()
    styled = _STYLED.fullmatch(answer)
    number = (styled[1] if styled else answer).strip().removeprefix("\\$").removeprefix("$").strip()
    if grouped := _NAMED_OR_WITH_UNIT.fullmatch(number):
        return (grouped[1] or "") + _THOUSANDS_MARK.sub("", grouped[2]) + grouped[3]
    if _SCIENTIFIC.fullmatch(number):
        return format(Decimal(number), "f")
    return number if _DECIMAL.fullmatch(number) else answer


def equal_as_text(answer: str, expected: str) -> bool | None:
    """Compare two answers without algebra. Return None if that cannot decide."""
    if not answer or answer == expected:
        return bool(answer)
    if _DECIMAL.fullmatch(answer) and _DECIMAL.fullmatch(expected):
        return Decimal(answer) == Decimal(expected) or is_float_of(expected, Decimal(answer), answer)
    return None


def is_float_of(label: str, value: Decimal, answer: str) -> bool:
    """Return whether a label is what a program prints for a value, such as 0.30000000000000004 for 0.3."""
    if not _DECIMAL.fullmatch(label) or (digits := _significant_digits(label)) not in _FLOAT_DIGITS:
        return False
    if _DECIMAL.fullmatch(answer) and _significant_digits(answer) >= _FLOAT_DIGITS.start - 2:
        return False  # then its last digits are meant too
    error = abs(Decimal(label) - value)
    return error < Decimal("1e-9") and error <= abs(value) * Decimal("5e-15" if digits == 15 else "1e-15")


def _significant_digits(number: str) -> int:
    return len(re.sub(r"\D", "", number).strip("0"))
