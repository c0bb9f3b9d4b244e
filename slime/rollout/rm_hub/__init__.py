"""The built-in reward functions. Importing this loads neither torch nor SymPy: algebra runs in other processes."""

from slime.rollout.rm_hub import math_dapo_utils, math_utils
from slime.rollout.rm_hub.deepscaler import get_deepscaler_rule_based_reward
from slime.rollout.rm_hub.dispatch import async_rm, batched_async_rm
from slime.rollout.rm_hub.math_grader import close_graders, take_grader_failures
from slime.rollout.rm_hub.math_utils import grade_answer_verl
from slime.rollout.rm_hub.rm_types import RM_TYPES, check_reward, flat_reward_hint, warm_graders

__all__ = [
    "RM_TYPES",
    "async_rm",
    "batched_async_rm",
    "check_reward",
    "close_graders",
    "flat_reward_hint",
    "get_deepscaler_rule_based_reward",
    "grade_answer_verl",
    "math_dapo_utils",
    "math_utils",
    "take_grader_failures",
    "warm_graders",
]
