"""`--rm-type gpqa`: multiple choice."""

import re
import string
from collections.abc import Iterator
from typing import Any

from slime.data.prompt_text import nested_value
from slime.rollout.rm_hub.answers import after_reasoning, extract_answer, label_values

Choices = dict[str, str]  # each choice's text by its letter; an unknown text is empty

_REACH = 400  # characters that are read after "Answer:", so that the time stays linear
_STYLE = re.compile(r"\\(?:text|textbf|mathbf|mathrm)\b|\\[()\[\] ,;]|[*$`\"]|(?<!\w)_++|(?<!_)_++(?!\w)|</answer>")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*+\{")
_STATEMENT = re.compile(
    r"(?i:(?<!wrong )(?<!incorrect )(?<!if the )(?<!tempting )"
    r"(?:\banswer\b>?|\b(?:correct|right|best|final|my) (?:option|choice|one|statement)\b|答案)"
    r"(?: to (?:the|this) question| here)?(?:\s*+(?:is|would be|should be|must be|will be)\b)?"
    r"|\bI(?:'ll| will| would)? (?:choose|pick|select|go with)\b)"
    r"(?:[\s:\uff1a\u2014\u2013=是为]|-(?=\s)|(?i:therefore|thus|clearly|likely|most likely|indeed)\b,?)*+"
)
_ONE_LETTER = r"[\s({\[]*+(?i:(?:option|choice|letter)\b)?[\s({\[]*+"
# A letter that is no part of a word or a formula. "A" or "I" before a word is English.
_LETTER = re.compile(
    rf"{_ONE_LETTER}(?:(?![AI] (?!because|since|as\b|is\b|which|or\b|and\b)[a-z])([A-Z])(?![a-zA-Z\d_'^]|-\w|\. coli)"
    r"(?!\s*+[=+])|([a-z])(?=\)|[\s.}\]]*+(?:\n|$)))"
)
_ANOTHER_LETTER = re.compile(
    rf"(?:[ )}}\].]*+(?:[,/&|;]|(?i:or|and|maybe|possibly|perhaps)\b|\(or\b))++{_ONE_LETTER}"
    r"(?![AI] (?!or\b|and\b)[a-z]|I')[A-Z](?![\w'])(?!\)? (?:is|are|was|has|does|would|fails)\b)"
    r"|[ )]++\(?[A-Z]\)?[ .}]*+(?:\n|$|(?<= )\(?[A-Z]\b)"
)
# A formula may begin with a capital too, as C V^2 does.
_BOXED_LETTER = re.compile(rf"{_ONE_LETTER}[A-Za-z](?:[\s}}]*+(?:[).:,\]].*)?| [-(].*)")
_CALLED_RIGHT = re.compile(
    r"\b([A-Z])\)?\s++is\s++(?:the\s++)?(?:correct|right|best|answer)(?![\w-])(?!\s*+\?)",
)
_AFTER_A_LETTER = re.compile(r"\b[A-Z]\)?(?:,| or| nor| and| if)\s\(?$|\b(?i:if|whether|neither)\s(?:option\s)?\(?$")
_CLOSING_LETTER = re.compile(
    r"(?:[:\n]|(?i:\b(?:so|thus|therefore|hence|it is|it's|must be|option|choice)\b,?))[ (]*+([A-Z])[ ).]*+$"
)
_LISTED_LETTER = re.compile(r"^[ \t-]*+\(?([A-Z])(?:[).:](?= |$)|$)", re.MULTILINE)
_DENIAL = re.compile(r"(?i)\b(?:not|never|neither|cannot|wrong|incorrect|false|eliminate|rules? out|ruled out)\b|n't")
_NUMBER = re.compile(r"[-+]?\d+(?:\.\d*)?")


def gpqa_reward(response: str, label: Any, metadata: dict[str, Any]) -> float:
    return float(_chosen_letter(response, _choices(metadata)) == right_letter(label, metadata))


def right_letter(label: Any, metadata: dict[str, Any]) -> str:
    """Return the letter of the correct choice. Raise ValueError for a label that names none, or may name two."""
    choices = _choices(metadata)
    values = label_values(metadata.get("correct_letter") or label)
    label = values[0] if len(values) == 1 and not isinstance(values[0], bool) else None
    text = "" if label is None else (extract_answer(str(label)) or str(label)).strip()
    by_text = _letter_of(text, choices)
    index = float(text) if _NUMBER.fullmatch(text) else None
    by_index = list(choices)[int(index)] if index is not None and index in range(len(choices)) else None
    if by_text and by_index and by_text != by_index:
        # A CSV file has no numbers, so only a number among choices that are not all numbers is surely an index.
        if isinstance(label, str) or all(map(_NUMBER.fullmatch, choices.values())):
            raise ValueError(f"it may be the index of {by_index} or the text of {by_text}, so give the letter")
        return by_index
    if letter := by_text or by_index or _labelled_choice(text, choices):
        return letter
    raise ValueError(f"it is not one of {', '.join(choices)}, an index from 0, or one text in metadata['choices']")


def _choices(metadata: dict[str, Any]) -> Choices:
    texts, letters = metadata.get("choices") or [], metadata.get("valid_letters")
    texts = nested_value(texts) if isinstance(texts, str) else texts
    if isinstance(texts, dict) and isinstance(texts.get("text"), list):  # as in ARC
        texts = texts["text"]
    if isinstance(texts, dict):
        texts = {str(key).upper(): text for key, text in texts.items() if text is not None}
        if set(texts) <= set(string.ascii_uppercase):
            texts = dict(sorted(texts.items()))
            letters = letters or list(texts)
        texts = list(texts.values())
    if not isinstance(texts, list | tuple):
        raise ValueError("metadata['choices'] is neither a list nor an object")
    texts = ["" if text is None else _plain(str(text)) for text in texts]
    letters = letters or string.ascii_uppercase[: len(texts) or 10]
    return {str(letter).upper(): texts[index] if index < len(texts) else "" for index, letter in enumerate(letters)}


def _chosen_letter(response: str, choices: Choices) -> str | None:
    """Return the choice of a response, from the surest way of naming one to the least sure. Naming two is no choice."""
    text = _STYLE.sub("", after_reasoning(response)).strip()
    if letter := _letter_of(text, choices):
        return letter
    if stated := sorted(_statements(text, choices)):
        return stated[-1][1]
    if letter := _letter_of(extract_answer(text) or "", choices):
        return letter
    called = {
        found[1] if not _AFTER_A_LETTER.search(text, max(found.start() - 20, 0), found.start()) else ""
        for found in _CALLED_RIGHT.finditer(text)
    }
    if called:
        return called.pop() if len(called) == 1 else None
    last_sentence = re.split(r"[.!]\s", text[-_REACH:])[-1]
    listed = set(_LISTED_LETTER.findall(text))
    if (closing := _CLOSING_LETTER.search(text[-_REACH:])) and not _DENIAL.search(last_sentence):
        return closing[1] if listed <= {closing[1]} or last_sentence.count("\n") < 2 else None
    if len(listed) == 1 and (line := _LISTED_LETTER.search(text)):
        rest = text[line.start() :].partition("\n")[0].lstrip(" \t-")
        is_denied = _DENIAL.search(rest) and not _labelled_choice(rest, choices)
        return None if is_denied else _leading_letter(rest, choices)
    return None if listed else _quoted_choice(text, choices)


def _statements(text: str, choices: Choices) -> Iterator[tuple[int, str]]:
    """Yield the place and the letter of each "Answer: B" and each box with a letter. A hedge gives an empty letter."""
    for box in _BOX.finditer(text):
        inside = _BOX.split(text[box.end() : box.end() + _REACH], maxsplit=1)[0]
        content = extract_answer(box[0] + inside) or ""
        letter = _leading_letter(content, choices)
        if letter == "" or (letter and _BOXED_LETTER.fullmatch(content)):
            yield box.end(), letter or ""
    for statement in _STATEMENT.finditer(text):
        rest = text[statement.end() : statement.end() + _REACH]
        boxed = extract_answer(rest.partition("\n")[0]) if _BOX.match(rest) else None
        letter = _letter_of(boxed, choices) if boxed else _leading_letter(rest, choices)
        if letter is not None:
            yield statement.end(), letter


def _leading_letter(text: str, choices: Choices) -> str | None:
    """Return the choice with which a text begins, an empty string if it offers several, and else None."""
    line = text.partition("\n")[0]
    if letter := _letter_of(line, choices) or _labelled_choice(line, choices):
        return letter
    if found := _LETTER.match(text):
        return "" if _ANOTHER_LETTER.match(text, found.end()) else (found[1] or found[2]).upper()
    return None


def _labelled_choice(text: str, choices: Choices) -> str | None:
    """Return the letter of a text such as "B) dark green"."""
    found = re.fullmatch(r"\s*\(?([A-Z])[).:]?\s+(.+)", text)
    return found[1] if found and choices.get(found[1], "").lower() == _plain(found[2]).lower() != "" else None


def _quoted_choice(text: str, choices: Choices) -> str | None:
    words = f" {_plain(text).lower()} "
    quoted = []
    for letter, choice in sorted(choices.items(), key=lambda item: -len(item[1])):  # "green" is not in "dark green"
        if choice and f" {choice.lower()} " in words:
            quoted.append(letter)
            words = words.replace(f" {choice.lower()} ", " \0 ")
    # A number that occurs in the working is not thereby chosen.
    is_last = words.rstrip().endswith("\0") or not any(_NUMBER.match(choices[letter]) for letter in quoted)
    return quoted[0] if len(quoted) == 1 and is_last and not _DENIAL.search(words) else None


def _letter_of(text: str, choices: Choices) -> str | None:
    """Return the letter of a text that is nothing but a letter or one choice."""
    plain = _plain(text)
    if plain.upper() in choices:
        return plain.upper()
    for spell in str, _value:  # Co is not CO, where both are offered
        if letters := [letter for letter, choice in choices.items() if choice and spell(choice) == spell(plain)]:
            return letters[0] if len(letters) == 1 else None
    return None


def _value(text: str) -> str:
    return text.rstrip("0").rstrip(".") if "." in text and _NUMBER.fullmatch(text) else text.lower()


def _plain(text: str) -> str:
    words = (word.rstrip(".,;:") for word in re.sub(r"[{}]", " ", _STYLE.sub("", text)).split())
    plain = " ".join(filter(None, words))
    return plain[1:-1].strip() if re.fullmatch(r"\([^,()]*\)|\[\s*\w\s*\]", plain) else plain
