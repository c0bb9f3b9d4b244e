"""Takes a math answer apart, as text: its list or tuple, its equation, its unit. SymPy gets only what is left."""

import itertools
import re
import string
import unicodedata
from dataclasses import dataclass

_SYMBOLS = str.maketrans(
    {
        "\N{MINUS SIGN}": "-",
        "\N{EN DASH}": "-",
        "\N{MULTIPLICATION SIGN}": r"\times ",
        "\N{MIDDLE DOT}": r"\cdot ",
        "\N{DIVISION SIGN}": "/",
        "\N{FRACTION SLASH}": "/",
        "\N{UNION}": r"\cup ",
        "π": r"\pi ",
        "∞": r"\infty ",
        "±": r"\pm ",
        "≤": r"\le ",
        "≥": r"\ge ",
        "≠": r"\ne ",
        "≈": r"\approx ",
        "°": r"^\circ ",
    }
)
# Applied in order. None changes a value.
_SPELLINGS = [
    (re.compile(pattern), replacement)
    for pattern, replacement in [
        (r"(?<=\d)(?:\{,\}|,\\!\s*|\\[, ]|\s)(?=\d{3}(?![\d/]))(?<![_^]\d\s)", ""),
        (r"\\(?:left|right|[bB]igg?[lr]?|displaystyle)(?![a-zA-Z])|\\!|\\?\$|[€£¥]|(?<!\\)\\[()\[\]]", ""),
        (r"(?<!\\)\\[ ,;:]|\\q?quad|~|\s", " "),
        (r"\\(?:[lL]arge|(?:text)?color\s*\{\w+\})|^\s*\*\*|\*\*\s*$", ""),
        (r"\\varnothing", r"\\emptyset"),
        (r"\\[dtc]frac", r"\\frac"),
        (r"\\(?:textbf|textit|textrm|textnormal|mathrm|mbox)(?![a-z])\s*", r"\\text"),
        (r"\\(?:mathbf|mathit|boldsymbol|bm|underline)\s*\{((?:[^{}]|\{[^{}]*\})*)\}", r" \1 "),
        (r"(?i)^\s*\\text\{\s*(?:the )?(?:final )?answer(?: is)?:?\s*\}:?", ""),
        (r"(?<=\d)(?:\^?\{?\\text\{(?:st|nd|rd|th)\}\}?|\^\{(?:st|nd|rd|th)\})$", ""),
        (r"\\frac\s*\{(\\text\{[a-zA-Z]+\})\}\s*\{(\\text\{[a-zA-Z]+\}(?:\^\d)?)\}$", r"\1/\2"),
        (r"\\mu\s*\\text\{\s*", r"\\text{μ"),
        (r"\\text\s*\{\s*(or|and|[ei]|,|)\s*\}", r" \1 "),
        (r"\\text\s*\{\s*([-+]?[\d.][^{}]*)\}", r" \1 "),
        (r"\^\s*\{\s*\\circ\s*\}|\\degree", r"^\\circ "),
        (r"√\s*(?:\(([^()]*)\)|([\d.]+|[a-z]))", r"\\sqrt{\1\2}"),
        (r"(?<=[^*])\*\*(?=[^*])", "^"),
        (r"(?<!\.)\.\s*$", ""),
        (r"^\s*\{((?:[^{}]|\{[^{}]*\})*)\}\s*$", r"\1"),
    ]
]
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile("[¼-¾⅐-⅞]")
_OPEN, _CLOSE = r"\\begin|\\langle|\\\{|[(\[{]", r"\\end|\\rangle|\\\}|[)\]}]"
_BRACKETED = re.compile(r"(\\langle|\\\{|[(\[])(.*?)(\\rangle|\\\}|[)\]])")
_SEPARATOR = r",?\s*\b(?:or|and)\b|[,;]"
_THOUSANDS = re.compile(r"(?<![\d.,])[1-9]\d{0,2}(?:,\d{3})+(?!\d|,\d)")
_PLUS_MINUS = re.compile(r"\\pm(?![a-zA-Z])")
_MOST_SIGNS = 4

_SCALES = {"dozen": 12, "hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_ALIASES = {
    alias: names.split()[0]
    for names in (
        "m meter metre, cm centimeter centimetre, mm millimeter millimetre, km kilometer kilometre, mi mile, "
        "ft foot feet, inch inche in, yd yard, g gram, kg kilogram, mg milligram, lb lbs pound, oz ounce, "
        "L l liter litre, mL ml milliliter millilitre, s sec second, min minute, h hr hrs hour, day, yr year, "
        "deg degree, rad radian, mph, kph, mol, Hz, Pa, ohm, eV, am AM, pm PM, dollar USD, C celsius, "
        "F fahrenheit, K kelvin, N newton, J joule, W watt, V volt, A, T, % percent, / per, sq square"
    ).split(", ")
    for alias in names.split()
}
# After a number, these change its value or take it back.
_NO_UNIT = re.compile(
    r"or|and|not|no|never|than|least|most|maybe|either|except|wrong|incorrect|false|plus|minus|negative|over|under|"
    r"above|below|divided|multiplied|factorial|power|root|sqrt|doubled?|tripled?|twice|halved|half|halves|quarter|pi|"
    r"zero|one|two|three|four|five|six|seven|eight|nine|tens?|eleven|twelve|\w+teen|"
    r"(?:twen|thir|for|fif|six|seven|eigh|nine)ty|but|"
    r"(?:third|fourth|fifth|sixth|seventh|eighth|ninth|tenth|hundredth|thousandth|millionth)s?|\w+illions?|"
    r"lakhs?|crores?|bn|mn|repeating|recurring|mod|modulo|base|(?:sin|cos|tan|log|ln|exp)\w?",
    re.IGNORECASE,
)
_UNIT_START = re.compile(r"\\text\s*\{|\\Omega|\\?%|\^\\circ|(?<![a-zA-Z\\])[a-zA-Z]")
_UNIT_TOKEN = re.compile(
    r"\^\\circ|\^\s*\{?(-?\d)\}?|([a-zA-Zμ]+(?:-[a-z]{3,})?|[%/])|\\Omega|\\text|\\cdot|\\(?=%)|[\s{}.()]|(.)"
)
_NUMBER_END = re.compile(r"(?:[\d})]|\\pi)\s*$")
_TRIGONOMETRY = re.compile(r"\\(?:sin|cos|tan|cot|sec|csc).*\\circ")
_DEGREES = re.compile(r"([\d.]+)\s*\^\\circ")
_BASE = re.compile(r"(\d[\dA-F.]*)_\{?(\d+)\}?")


@dataclass
class Items:
    """The elements of a list, set, tuple or interval. Any other answer is a list of one."""

    brackets: str
    texts: list[str]


def plain_latex(text: str) -> str:
    """Return the answer without its styles, spacing and currency signs, and with LaTeX for Unicode's symbols."""
    text = _SUPERSCRIPT.sub(lambda found: f"^{{{unicodedata.normalize('NFKC', found[0])}}}", text)
    text = _VULGAR_FRACTION.sub(lambda found: f" {unicodedata.normalize('NFKC', found[0])}", text)
    text = text.translate(_SYMBOLS)
    for pattern, replacement in _SPELLINGS:
        text = pattern.sub(replacement, text)
    if re.search(r",\s", text) or not _is_list(text):
        text = _THOUSANDS.sub(lambda found: found[0].replace(",", ""), text)
    return text.strip()


def _is_list(text: str) -> bool:
    """Return whether commas without spaces may separate elements, as in `(1,200)` and `1,200,3`."""
    return bool(re.search(r"[(\[]|\\\{", text)) or "," in _THOUSANDS.sub("", text)


def split(text: str, separator: str) -> list[str]:
    """Split at each match of a pattern that is outside all brackets."""
    parts, start, depth = [], 0, 0
    for found in re.finditer(rf"(?P<open>{_OPEN})|(?P<close>{_CLOSE})|{separator}", text):
        if found.lastgroup:
            depth += 1 if found.lastgroup == "open" else -1
        elif depth == 0:
            parts.append(text[start : found.start()].strip())
            start = found.end()
    return [*parts, text[start:].strip()]


def items_of(text: str) -> Items:
    found = _BRACKETED.fullmatch(text)
    if found and _is_balanced(found[2]):
        items = Items(found[1] + found[3], split(found[2], _SEPARATOR))
        if items.brackets == r"\{\}":
            return Items(items.brackets, _with_both_signs(items.texts))
        if len(items.texts) > 1 and not _PLUS_MINUS.search(text):
            return items
    return Items("", _with_both_signs(split(text, _SEPARATOR)))


def _is_balanced(text: str) -> bool:
    steps = (1 if found[1] else -1 for found in re.finditer(f"({_OPEN})|{_CLOSE}", text))
    return all(depth >= 0 for depth in itertools.accumulate(steps))


def _with_both_signs(texts: list[str]) -> list[str]:
    expanded = []
    for text in texts:
        first, *others = _PLUS_MINUS.split(text, _MOST_SIGNS)
        for signs in itertools.product("+-", repeat=len(others)):
            expanded.append(first + "".join(sign + other for sign, other in zip(signs, others, strict=True)))
    return expanded


def split_unit(text: str) -> tuple[str, tuple[str, ...]]:
    """Return an expression and its unit. A word such as "million" goes into the expression."""
    if _TRIGONOMETRY.search(text):  # its degrees are a part of the value
        return _DEGREES.sub(r"(\\frac{\1\\pi}{180})", text), ()
    if found := _BASE.fullmatch(text):
        return found[1], ("base", found[2])
    for start in _UNIT_START.finditer(text):
        value, rest = text[: start.start()].strip(), text[start.start() :]
        if _NUMBER_END.search(value) and value.count("{") == value.count("}") and (words := _unit_words(rest)):
            while words and (scale := _SCALES.get(words[0])):
                value = rf"({value})\cdot {scale}"
                del words[0]
            if not set(words) & set(_SCALES):
                return value, tuple(words)
    return text, ()


def _unit_words(text: str) -> list[str]:
    """Return a unit's words and powers in one spelling, or nothing if the text may be anything else."""
    words = []
    for token in _UNIT_TOKEN.finditer(text.replace("a.m", "am").replace("p.m", "pm")):
        power, word, other = token.groups()
        if other or (word and word.lower() not in _SCALES and _NO_UNIT.fullmatch(word)):
            return []
        if name := power or word or {r"^\circ": "deg", r"\Omega": "ohm"}.get(token[0]):
            name = name.lower().removesuffix("s") if len(name) > 3 else name
            words.append(_ALIASES.get(name, name))
    if not words or words[0] in ("squared", "cubed") or (len(words) > 1 and words[0] == "time" and words[1] != "/"):
        return []
    first = re.match("[a-zA-Z]*", text)
    if first and (bare := first[0]):  # outside \text, a few letters are variables, as in 2t and 2ab
        is_word = len(bare) > 3 and bare not in string.ascii_lowercase and re.search("[aeiou]", bare)
        if not (is_word or (len(bare) > 1 and bare in _ALIASES) or text.startswith("m/s")):
            return []
    elif (len(words[0]) == 1 and words[0] not in _ALIASES) or words[:2] == ["K", "dollar"]:
        return []
    for name, power in ("sq", "2"), ("cubic", "3"):
        if name in words[:-1]:
            at = words.index(name)
            words[at : at + 2] = words[at + 1], power
    return [{"squared": "2", "cubed": "3"}.get(word, word) for word in words]
