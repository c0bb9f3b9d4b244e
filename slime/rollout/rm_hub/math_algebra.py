"""Decides whether two math answers have the same value. Numbers are exact: nothing is rounded or chopped."""

import re
from decimal import Decimal
from typing import Any

import sympy
from latex2sympy2_extended import NormalizationConfig, normalize_latex
from latex2sympy2_extended.latex2sympy2 import ConversionConfig, _Latex2Sympy
from sympy.core.evalf import PrecisionExhausted
from sympy.core.relational import Relational

from slime.rollout.rm_hub.answers import is_float_of
from slime.rollout.rm_hub.math_text import Items, items_of, plain_latex, split, split_unit

_NORMALIZATION = NormalizationConfig(malformed_operators=True, boxed="none")
_VARIABLE = r"(?:[a-zA-Z]|\\(?!pi|infty)[a-zA-Z]+)(?:_\w|_\{\w+\})?"
_NAME = re.compile(rf"{_VARIABLE}(?:\([^()]*\))?|\\text\s*\{{[^{{}}]*\}}|[a-zA-Z ]+")
_NAMED_GROUP = re.compile(rf"({_VARIABLE}|\((?:\s*{_VARIABLE}\s*,?)+\))\s*(?:=|\\in(?![a-z]))\s*((?:[(\[]|\\\{{).*)")
_EQUALS = r"(?<![<>!])="
_INEQUALITY = re.compile(r"[<>]|!=|\\(?:[lg]eq?(?:slant)?|[lg]t|neq?)(?![a-z])")
_SET_OPERATION = re.compile(r"\\(?:cup|cap|setminus|mathbb|emptyset)")
_WORDS = re.compile(r"(?:\\text\s*\{)?\s*\(?([^\W\d_]+(?:[ '-]+[^\W\d_]+)*)\)?\.?\s*\}?")
_DECIMAL = re.compile(r"-?\d+(?:\.(\d+))?")
# Letters that may be variables, but are none if the label is a plain number.
_SHORT_UNIT = re.compile(r"(?<=\d)(?:st|nd|rd|th|\s+(?:[mgsLNJWV]|men|cup|box|bag|toy|dog|cat|car|egg|pen))$")
_CLOCK = re.compile(r"\d{1,2}:\d\d")
# What the parser would drop or misread. An answer with one of these is compared as text.
_LOSSY = re.compile(r"""\\[lc]?dots|\.\.|['"]|!!|\^\{?T|:.*:|(?<![a-zA-Z_^\d])\d+_|\\text\s*\{[^{}]*\w[^{}]*\w""")
_TWO_NUMBERS = re.compile(r"(?<![_^\d.])[\d.]+\s+\d")
_MIXED_NUMBER = re.compile(r"(?<![\d.^_])(?<![\^_]\s)(\d+)(?:\s*\\frac\{(\d+)\}\{(\d+)\}|\s+(\d+)/(\d+)(?![\d.]))")
_REPEATING = re.compile(r"(\d*)\.(\d*)\\(?:overline|bar)\s*\{(\d+)\}(?!\d)")
_SCIENTIFIC = re.compile(r"(\d*\.\d+|^-?\d+(?=[eE][-+]?\d+$))[eE]([-+]?\d+)")
_DIGITS = 2000  # a difference that cancels to so many is none


class _ExactParser(_Latex2Sympy):
    """latex2sympy2_extended 1.11, which as it stands reads decimals as floats, and `2(3)` as the mixed number 5."""

    def parse_number(self, text: str) -> Any:
        return sympy.Rational(*Decimal(text.replace(",", "")).as_integer_ratio())

    def convert_postfix_list(self, arr: list[Any], i: int = 0) -> Any:
        if i + 1 < len(arr) and isinstance(first := self.convert_postfix(arr[i]), sympy.Integer):
            return first * self.convert_postfix_list(arr, i + 1)
        return super().convert_postfix_list(arr, i)


def equivalent(answer: str, label: str) -> bool:
    return _same(plain_latex(answer), plain_latex(label))


def _same(answer: str, label: str) -> bool:
    if not answer or answer == label:
        return bool(answer)
    if (same := _same_region(answer, label)) is not None:
        return same
    (answer_names, answer), (label_names, label) = _without_names(answer), _without_names(label)
    if answer_names and label_names and answer_names != label_names:
        return False
    found, wanted = items_of(answer), items_of(label)
    if found.texts == [answer] and wanted.texts == [label]:
        return _same_statement(answer, label)
    return _same_items(found, wanted)


def _without_names(text: str) -> tuple[str, str]:
    """Take `(x, y) =` or `x \\in` off a tuple, an interval or a set."""
    found = _NAMED_GROUP.fullmatch(text)
    return (found[1].replace(" ", ""), found[2]) if found and items_of(found[2]).brackets else ("", text)


def _same_items(found: Items, wanted: Items) -> bool:
    brackets = {found.brackets, wanted.brackets} - {""}
    if len(found.texts) != len(wanted.texts) or len(brackets) > 1:
        return False
    if brackets - {"()", r"\{\}"} and found.brackets != wanted.brackets:
        return False
    # `x = 1, y = 2` has an order, unless the other side names its values too.
    if brackets - {r"\{\}"} or _has_several_names(found) != _has_several_names(wanted):
        return all(map(_same, _in_order(found), _in_order(wanted)))
    unmatched = list(found.texts)
    for text in wanted.texts:
        match = next((candidate for candidate in unmatched if _same(candidate, text)), None)
        if match is None:
            return False
        unmatched.remove(match)
    return True


def _has_several_names(items: Items) -> bool:
    return len({text.partition("=")[0].partition("_")[0].strip() for text in items.texts if "=" in text}) > 1


def _in_order(items: Items) -> list[str]:
    are_coordinates = all(re.match(r"[xyz]\s*=", text) for text in items.texts)
    return sorted(items.texts, key=lambda text: text[0]) if are_coordinates else items.texts


def _same_statement(answer: str, label: str) -> bool:
    """Compare answers that may be equations. `x = 5` stands for 5, where the other side is no equation."""
    found, wanted = _sides(answer), _sides(label)
    if not all(found + wanted):
        return False
    numbers = [side for side in found[:-1] if not _NAME.fullmatch(side) and _is_number(side)]
    if not all(_same_quantity(side, found[-1]) for side in numbers):
        return False
    if len(wanted) == 1:
        return (len(found) == 1 or _may_be_asked_for(found[0])) and _same_quantity(found[-1], label)
    if len(found) == 1:
        return bool(_NAME.fullmatch(wanted[0]) or _is_number(wanted[0])) and _same_quantity(answer, wanted[-1])
    if _same_quantity(found[0], wanted[0]) and _same_quantity(found[-1], wanted[-1]):
        return True
    sides = [_parse(side) for side in (found[0], found[-1], wanted[0], wanted[-1])]
    return all(isinstance(side, sympy.Expr) for side in sides) and bool(
        _factor(sides[0] - sides[1], sides[2] - sides[3])
    )


def _sides(text: str) -> list[str]:
    exact, *rounded = split(text, r"\\approx")
    if rounded and (not exact or _NAME.fullmatch(exact)):
        return [exact, rounded[0]] if exact else rounded[:1]
    sides = split(exact, _EQUALS)
    return sides if all(_rounds_to(sides[-1], text) for text in rounded) else [""]


def _rounds_to(exact: str, rounded: str) -> bool:
    value, other = (_parse(split_unit(text)[0]) for text in (exact, rounded))
    if not (isinstance(value, sympy.Expr) and isinstance(other, sympy.Expr) and (value - other).is_number):
        return False
    if rounded.endswith("%") and not exact.endswith("%"):
        value *= 100
    decimal = _DECIMAL.fullmatch(split_unit(rounded)[0])
    return bool(abs(value - other) < (sympy.Rational(1, 10) ** len(decimal[1] or "") if decimal else abs(value) / 20))


def _is_number(text: str) -> bool:
    return bool(getattr(_parse(split_unit(text)[0]), "is_number", False))


def _may_be_asked_for(text: str) -> bool:
    """Return whether the left side of an equation names its right side. `2x = 18` is an equation left unsolved."""
    left = None if _NAME.fullmatch(text) else _parse(text)
    return not (isinstance(left, sympy.Expr) and len(left.free_symbols) == 1 and left.is_algebraic_expr())


def _same_quantity(answer: str, label: str) -> bool:
    if answer == label:
        return True
    if (same := _same_words(answer, label)) is not None:
        return same
    if _DECIMAL.fullmatch(label):
        answer = _SHORT_UNIT.sub("", answer)
    (answer, answer_unit), (label, label_unit) = split_unit(answer), split_unit(label)
    if answer_unit != label_unit and answer_unit and (label_unit or answer_unit[0] == "base"):
        return False
    found, wanted = _parse(answer), _parse(label)
    if found is None or wanted is None or (_CLOCK.fullmatch(answer) and _CLOCK.fullmatch(label)):
        return answer.replace(" ", "") == label.replace(" ", "") and not _TWO_NUMBERS.search(answer)
    if answer_unit != label_unit and "%" in (answer_unit + label_unit)[:1] and isinstance(found, sympy.Expr):
        # 12.5% is 0.125, and also the answer 12.5 to "what percentage?". A label below 1 is a fraction.
        if _same_value(found / 100 if answer_unit else found * 100, wanted):
            return True
        return _same_value(found, wanted) and bool(answer_unit == () or not found.is_number or not 0 < abs(found) < 1)
    if _same_value(found, wanted):
        return True
    is_real = isinstance(found, sympy.Expr) and found.is_number and found.is_real
    return bool(is_real) and is_float_of(label, Decimal(str(found.evalf(30))), answer)


def _same_words(answer: str, label: str) -> bool | None:
    """Compare words, which algebra would take for products that equal their anagrams. Return None for the rest."""
    found, wanted = _WORDS.fullmatch(answer), _WORDS.fullmatch(label)
    if not (found and wanted):
        return None
    letters = wanted[1].replace(" ", "")
    if letters != "no" and label == wanted[1] and 1 < len(letters) < 4 and list(letters) == sorted(letters.lower()):
        return None  # xy
    if len(letters) == 1 and letters.upper() not in "ABCDE":  # r is not R
        return found[1] == wanted[1]
    return found[1].casefold().split() == wanted[1].casefold().split()


def _same_value(found: Any, wanted: Any) -> bool:
    if isinstance(found, sympy.MatrixBase) and isinstance(wanted, sympy.MatrixBase):
        return found.shape == wanted.shape and all(map(_same_value, found, wanted))
    if not (isinstance(found, sympy.Expr) and isinstance(wanted, sympy.Expr)) or found.is_Matrix or wanted.is_Matrix:
        return _same_relation(found, wanted)
    if found.has(sympy.nan, sympy.zoo):
        return False
    if found == wanted:
        return True
    difference = found - wanted
    if difference.is_Number:
        return difference == 0
    if not difference.is_number:
        return sympy.expand(difference) == 0 or sympy.simplify(difference) == 0
    try:
        return difference.evalf(15, maxn=_DIGITS, strict=True) == 0
    except PrecisionExhausted:
        return not difference.evalf(15, maxn=_DIGITS).is_comparable or sympy.simplify(difference) == 0


def _same_relation(found: Any, wanted: Any) -> bool:
    if isinstance(found, sympy.And) and isinstance(wanted, sympy.And) and len(found.args) == len(wanted.args):
        return all(any(_same_relation(one, other) for one in found.args) for other in wanted.args)
    if not (isinstance(found, Relational) and isinstance(wanted, Relational)):
        return False
    factor = _factor(found.lhs - found.rhs, wanted.lhs - wanted.rhs)
    return bool(factor) and found.rel_op == (wanted if factor.is_positive else wanted.reversed).rel_op


def _factor(found: Any, wanted: Any) -> Any:
    """Return the number by which one expression in variables is a multiple of another, or None."""
    factor = sympy.simplify(found / wanted)
    return factor if found.free_symbols and factor.is_number and factor.is_finite else None


def _same_region(answer: str, label: str) -> bool | None:
    """Compare intervals, their unions, and inequalities in one variable. Return None for the rest."""
    if not any(pattern.search(f"{answer} {label}") for pattern in (_INEQUALITY, _SET_OPERATION)):
        return None
    (found, variables), (wanted, others) = _region(answer), _region(label)
    if found is None or wanted is None or len(variables | others) > 1:
        return None
    return found == wanted or found.symmetric_difference(wanted).is_empty is True


def _region(text: str) -> tuple[Any, set[Any]]:
    parts, variables = [], set()
    for item in split(text, r",?\s*\b(?:or|and)\b|,"):
        part = _parse(_without_names(item)[1] if items_of(item).texts == [item] else item)
        if isinstance(part, sympy.Eq) and isinstance(part.rhs, sympy.Set):
            part = part.rhs
        if isinstance(part, Relational | sympy.And) and len(part.free_symbols) == 1:
            variables |= part.free_symbols
            try:
                part = part.as_set()
            except NotImplementedError:
                return None, variables
        if not isinstance(part, sympy.Set):
            return None, variables
        parts.append(part)
    union = sympy.Union(*parts)
    # With commas, `x > 0, x \ne 1` means both, and `x < 0, x > 1` either.
    is_both = re.search(r"\band\b", text) or (union == sympy.Reals and not re.search(r"\bor\b", text))
    return sympy.Intersection(*parts) if is_both and variables else union, variables


def _parse(text: str) -> Any:
    """Return the value of LaTeX, or None if it cannot be read without loss."""
    if _LOSSY.search(text):
        return None
    text = _REPEATING.sub(_repeating_as_fraction, text)
    text = _SCIENTIFIC.sub(r"(\1\\cdot 10^{\2})", text)
    text = re.sub(r"(?<!\d)\.(?=\d)", "0.", text)
    text = re.sub(r"(?<![a-zA-Z\\])pi\b", r"\\pi", text)
    text = re.sub(r"\\sqrt\[([3579])\]\{-(\d+)\}", r"(-\\sqrt[\1]{\2})", text)  # SymPy's root would be complex
    text = normalize_latex(text, _NORMALIZATION)
    text = _MIXED_NUMBER.sub(r"(\1+\\frac{\2\4}{\3\5})", text)
    if _TWO_NUMBERS.search(text):
        return None
    config = ConversionConfig(lowercase_symbols=False)
    parser = _ExactParser(is_real=True, config=config)
    try:
        value = parser.parse(text)
    except Exception:  # the parser raises nothing narrower
        return None
    if isinstance(value, Relational | sympy.And):
        return value
    if not isinstance(value, sympy.Basic | sympy.MatrixBase):
        return None
    return value.xreplace({sympy.Symbol("i", real=True): sympy.I}).doit()


def _repeating_as_fraction(found: re.Match[str]) -> str:
    whole, fixed, period = found.groups()
    numerator = int(whole + fixed + period) - int(whole + fixed or "0")
    return rf"(\frac{{{numerator}}}{{{'9' * len(period)}{'0' * len(fixed)}}})"
