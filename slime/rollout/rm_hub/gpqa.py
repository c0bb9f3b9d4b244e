"""`--rm-type gpqa`: multiple choice."""

import re
import string
from typing import Any

from slime.rollout.rm_hub.answers import extract_answer, without_special_tokens

_DECORATION = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\b|[*$(){}\[\]]")
_LETTER = r"([A-Z])(?![\w'])"
# From the surest way of naming a choice to the least sure. "A" or "I" before a word is English.
_STATEMENTS = (
    re.compile(rf"(?i:\banswer)\s*+(?:is\b)?\s*+:?\s*+(?i:option|choice)?\s*+(?![AI] (?!because)[a-z]){_LETTER}"),
    re.compile(r"(?i:\banswer)\s*+(?:is\b|:)\s*+([a-z])\s*+(?:\.|$)"),
    re.compile(r"\b([A-Z])\s++is\s++(?:the\s++)?(?:correct|right|answer)"),
    re.compile(rf"(?i:\boption|\bchoice)\s*+(?:is\b)?\s*+:?\s*+{_LETTER}"),
    re.compile(rf"\b(?![AI] [a-z]){_LETTER}"),
)


def gpqa_reward(response: str, label: Any, metadata: dict[str, Any]) -> float:
    return float(_chosen_letter(response, _choices(metadata)) == right_letter(label, metadata))


def right_letter(label: Any, metadata: dict[str, Any]) -> str:
    """Return the letter of the correct choice. Raise ValueError for a label that names none."""
    choices = _choices(metadata)
    label = metadata.get("correct_letter") or label
    if isinstance(label, str):
        if letter := _letter_of(extract_answer(label) or label, choices):
            return letter
        if label.strip().isdecimal():  # a CSV file has no numbers
            label = int(label)
    if isinstance(label, int | float) and not isinstance(label, bool) and label in range(len(choices)):
        return list(choices)[int(label)]
    raise ValueError(f"it is not one of {', '.join(choices)}, an index from 0, or a text in metadata['choices']")


def _choices(metadata: dict[str, Any]) -> dict[str, str]:
    """Return each choice's text by its letter. An unknown text is empty."""
    texts = metadata.get("choices") or []
    texts = [_plain(str(text)) for text in (texts.values() if isinstance(texts, dict) else texts) if text is not None]
    letters = metadata.get("valid_letters") or string.ascii_uppercase[: len(texts) or 10]
    return {str(letter).upper(): texts[index] if index < len(texts) else "" for index, letter in enumerate(letters)}


def _chosen_letter(response: str, choices: dict[str, str]) -> str | None:
    text = without_special_tokens(response).rpartition("</think>")[2]
    if letter := _letter_of(extract_answer(text) or text, choices):
        return letter
    text = _DECORATION.sub(" ", extract_answer(text) or text)
    for statement in _STATEMENTS:
        if letters := [letter for letter in map(str.upper, statement.findall(text)) if letter in choices]:
            return letters[-1]
    words = f" {_plain(text)} "
    quoted = [letter for letter, choice in choices.items() if choice and f" {choice} " in words]
    return quoted[0] if len(quoted) == 1 else None  # listing all of them earns nothing


def _letter_of(text: str, choices: dict[str, str]) -> str | None:
    """Return the letter of a text that is nothing but a letter or a choice."""
    plain = _plain(text)
    if plain.upper() in choices:
        return plain.upper()
    return next((letter for letter, choice in choices.items() if choice and choice == plain), None)


def _plain(text: str) -> str:
    return " ".join(word.rstrip(".,;:") for word in _DECORATION.sub(" ", text).lower().split()).strip()
