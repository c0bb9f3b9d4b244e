"""`--rm-type f1`: the overlap of words, as SQuAD and HotpotQA score it."""

import string
from collections import Counter
from typing import Any

from slime.rollout.rm_hub.answers import label_answer, without_special_tokens

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ALL_OR_NOTHING = (["yes"], ["no"], ["noanswer"])


def f1_reward(response: str, label: Any) -> float:
    words = _words(without_special_tokens(response))
    return max(_f1(words, reference) for reference in references(label))


def references(label: Any) -> list[list[str]]:
    """Return the words of each answer that the label accepts. Raise ValueError if it has none."""
    labels = label if isinstance(label, list) else [label]
    texts = [item if isinstance(item, str) else label_answer(item).removesuffix(".0") for item in labels]
    if not any(text.strip() for text in texts):
        raise ValueError("it is empty")
    return list(map(_words, texts))


def _words(text: str) -> list[str]:
    words = text.lower().translate(_NO_PUNCTUATION).split()
    return [word for word in words if word not in ("a", "an", "the")] or words  # the answer may be "A"


def _f1(words: list[str], reference: list[str]) -> float:
    if words in _ALL_OR_NOTHING or reference in _ALL_OR_NOTHING:
        return float(words == reference)
    shared = (Counter(words) & Counter(reference)).total()
    return 2 * shared / (len(words) + len(reference)) if shared else 0.0
