"""THUDM/slime's name for continuous rollout."""

from argparse import Namespace
from typing import Any

from slime.rollout.base_types import RolloutFnEvalOutput, RolloutFnTrainOutput
from slime.rollout.sglang_rollout import generate_rollout


def generate_rollout_fully_async(
    args: Namespace, rollout_id: int, data_buffer: Any, evaluation: bool = False
) -> RolloutFnTrainOutput | RolloutFnEvalOutput:
    """Generate continuously. Naming this function in --rollout-function-path gives --max-staleness a default.

    A plugin that wraps it has another path. Without the flag the loop then cannot pause requests, so unfinished groups
    reach the next round by partial rollout.
    """
    if getattr(args, "max_staleness", None) is None:
        args.partial_rollout = True
        if args.over_sampling_batch_size in (None, args.rollout_batch_size):
            args.over_sampling_batch_size = 2 * args.rollout_batch_size
    return generate_rollout(args, rollout_id, data_buffer, evaluation)
