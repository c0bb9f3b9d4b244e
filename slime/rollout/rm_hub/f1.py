"""`--rm-type f1`: the overlap of words, as SQuAD and HotpotQA score it, but with numbers kept whole."""

import re
import string
import unicodedata
from collections import Counter
from decimal import Decimal
from typing import Any

from slime.rollout.rm_hub.answers import after_reasoning, label_answer, label_values

_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])
_STYLE = re.compile(r"\\(?:text|textbf|mathbf|mathrm|boxed)\b|\\[ ,;]|</?answer>")
# Punctuation that is a part of the meaning: in -5, .5, 3.14, 1/2, 3:30, C++ and C#.
_KEPT = re.compile(r"((?<![\w.])-?\.(?=\d)|(?<![\w-])-(?=\$?\d)|(?<=\d)[-.,/:^+](?=\d)|(?<=\w)(?:\+\+?|#)(?!\w))")
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_NUMBER = re.compile(r"-?\d*\.\d+(?:e-?\d{1,2})?|-?\d+e-?\d{1,2}")


def f1_reward(response: str, label: Any) -> float:
    words = _words(after_reasoning(response))
    return max(_f1(words, reference) for reference in references(label))


def references(label: Any) -> list[list[str]]:
    """Return the words of each answer that the label accepts. Raise ValueError if it has none."""
    found = [_words(item if isinstance(item, str) else label_answer(item)) for item in label_values(label)]
    if not any(found):
        raise ValueError("it is empty, or only punctuation")
    return found


def _words(text: str) -> list[str]:
    text = unicodedata.normalize("NFKC", text).casefold().replace("\N{MINUS SIGN}", "-").replace("\N{EN DASH}", "-")
    words = [word for word in map(_word, _STYLE.sub(" ", _THOUSANDS.sub("", text)).split()) if word]
    # A last "a" is no article, as in "vitamin A".
    return [word for word in words[:-1] if word not in ("a", "an", "the")] + words[-1:]


def _word(text: str) -> str:
    word = text.strip("$()*{},;:!?\"'").rstrip(".")
    if not _NUMBER.fullmatch(word):
        pieces = _KEPT.split(text)
        pieces[::2] = ("".join(char for char in piece if not _is_punctuation(char)) for piece in pieces[::2])
        word = "".join(pieces)
    if not _NUMBER.fullmatch(word):
        return word
    number = format(Decimal(word), "f")
    return number.rstrip("0").rstrip(".") if "." in number else number


def _is_punctuation(char: str) -> bool:
    return char in string.punctuation or unicodedata.category(char).startswith("P")


def _f1(words: list[str], reference: list[str]) -> float:
    if words in _ALL_OR_NOTHING or reference in _ALL_OR_NOTHING:
        return float(words == reference)
    shared = (Counter(words) & Counter(reference)).total()
    return 2 * shared / (len(words) + len(reference)) if shared else 0.0
