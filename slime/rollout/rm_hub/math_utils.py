"""Checks whether an answer equals a label, as text or by algebra."""

import asyncio
import reprlib
from concurrent.futures import Future
from typing import Any

from slime.rollout.rm_hub.answers import equal_as_text, extract_answer, label_answer, tidy
from slime.rollout.rm_hub.math_grader import GraderError, note_failure, shared_grader

__all__ = ["extract_answer", "grade_answer_verl", "is_right", "is_right_blocking", "label_answer"]


def grade_answer_verl(solution_str: str, ground_truth: Any) -> bool:
    """Return whether the last box holds the label's answer."""
    return is_right_blocking(extract_answer(solution_str), ground_truth)


async def is_right(answer: str | None, label: Any) -> bool:
    """Return whether an answer equals the label. Raise GraderError if the grader cannot tell."""
    result = _compare(answer, label)
    return result if isinstance(result, bool) else await asyncio.wrap_future(result)


def is_right_blocking(answer: str | None, label: Any) -> bool:
    """Grade an answer synchronously, for plugins. A grader failure is recorded, and gives False."""
    try:
        result = _compare(answer, label)
        return result if isinstance(result, bool) else result.result()
    except GraderError as error:
        note_failure(f"{error}, on the answer {reprlib.repr(answer)} and the label {reprlib.repr(label)}")
        return False


def _compare(answer: str | None, label: Any) -> bool | Future[bool]:
    try:
        expected = label_answer(label)
    except ValueError as error:
        raise GraderError(f"the label holds no answer: {error}") from None
    answer = tidy(answer or "")
    result = equal_as_text(answer, expected)
    return shared_grader().compare(answer, expected) if result is None else result
