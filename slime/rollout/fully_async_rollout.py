"""Generation that goes on across rounds. Weights change only in idle engines, so it pauses at the end of each."""

from argparse import Namespace
from typing import Any

from slime.config.sections.rollout import fully_async_values
from slime.rollout.base_types import RolloutFnEvalOutput, RolloutFnTrainOutput
from slime.rollout.sglang_rollout import generate_rollout


def generate_rollout_fully_async(
    args: Namespace, rollout_id: int, data_buffer: Any, evaluation: bool = False
) -> RolloutFnTrainOutput | RolloutFnEvalOutput:
    """Over-sample with partial rollout: a round takes the groups that finish first, and the next continues the rest."""
    # A plugin that wraps this function has another path, for which the config has not done this.
    vars(args).update(fully_async_values(args.rollout_batch_size, args.over_sampling_batch_size))
    return generate_rollout(args, rollout_id, data_buffer, evaluation)
