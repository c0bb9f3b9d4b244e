"""Whether an answer equals a label, as text or by algebra."""

import asyncio
import reprlib
from concurrent.futures import Future
from typing import Any

from slime.rollout.rm_hub.answers import extract_answer, label_answer, plain_verdict, tidy
from slime.rollout.rm_hub.math_grader import GraderError, note_failure, shared_grader

__all__ = ["extract_answer", "grade_answer_verl", "is_right", "is_right_blocking", "label_answer"]


def grade_answer_verl(solution_str: str, ground_truth: Any) -> bool:
    """Whether the last box holds the label's answer."""
    return is_right_blocking(extract_answer(solution_str), ground_truth)


async def is_right(answer: str | None, label: Any) -> bool:
    """Raises GraderError if there is no telling."""
    verdict = _verdict(answer, label)
    return verdict if isinstance(verdict, bool) else await asyncio.wrap_future(verdict)


def is_right_blocking(answer: str | None, label: Any) -> bool:
    """For plugins: a failure is noted, and gives False."""
    try:
        verdict = _verdict(answer, label)
        return verdict if isinstance(verdict, bool) else verdict.result()
    except GraderError as error:
        note_failure(f"{error}, on the answer {reprlib.repr(answer)} and the label {reprlib.repr(label)}")
        return False


def _verdict(answer: str | None, label: Any) -> bool | Future[bool]:
    try:
        expected = label_answer(label)
    except ValueError as error:
        raise GraderError(f"the label holds no answer: {error}") from None
    answer = tidy(answer or "")
    verdict = plain_verdict(answer, expected)
    return shared_grader().compare(answer, expected) if verdict is None else verdict
