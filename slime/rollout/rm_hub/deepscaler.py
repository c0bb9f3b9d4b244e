"""`--rm-type deepscaler`: math, on what follows the reasoning."""

from typing import Any

from slime.rollout.rm_hub.math_utils import extract_answer, is_right_blocking


def get_deepscaler_rule_based_reward(response: str, label: Any) -> int:
    return int(is_right_blocking(answer_after_reasoning(response), label))


def answer_after_reasoning(response: str) -> str | None:
    marker = next((marker for marker in ("</think>", "###Response") if marker in response), None)
    return extract_answer(response.rpartition(marker)[2]) if marker else None
