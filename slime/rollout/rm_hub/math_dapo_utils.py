"""`--rm-type dapo`: +1 or -1 for the last line of the form `Answer: ...`."""

import re
from typing import Any

from slime.rollout.rm_hub.answers import extract_answer, tidy, without_special_tokens
from slime.rollout.rm_hub.math_utils import is_right_blocking

_TAIL = 300
_ANSWER_MARK = re.compile(r"(?<!wrong )(?<!incorrect )answer[\s*]*[:\uff1a][\s*]*", re.IGNORECASE)
_DISPLAY = re.compile(r"\$\$(.*?)\$\$|\\\[(.*?)\\\]", re.DOTALL)
_LINE_END = re.compile(r"(?:[\s*`]|</answer>|(?<!\.)\.(?!\.))+$")  # the dots of 0.33... stay


def compute_score(solution_str: str, ground_truth: Any, strict_box_verify: bool = False) -> dict[str, Any]:
    """Score the `Answer:` line against the label, or with `strict_box_verify` the last box."""
    answer = final_answer(solution_str, strict_box_verify)
    return score_of(answer, is_right_blocking(answer, ground_truth))


def final_answer(response: str, boxed: bool) -> str | None:
    tail = without_special_tokens(response[-_TAIL:])
    if boxed:
        return extract_answer(tail)
    _, *answers = _ANSWER_MARK.split(tail)
    if not answers:
        return None
    line, display = answers[-1].partition("\n")[0], _DISPLAY.match(answers[-1])
    if display and "\n" in display[0]:
        line = "".join(display.groups("")).strip()
    return extract_answer(line) or _LINE_END.sub("", line).lstrip("`").replace("** ", " ")


def score_of(answer: str | None, correct: bool) -> dict[str, Any]:
    return {"score": 1.0 if correct else -1.0, "acc": correct, "pred": tidy(answer or "") or "[INVALID]"}
