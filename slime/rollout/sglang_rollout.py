"""The default rollout function, and the parts of it that plugins build on."""

from argparse import Namespace
from typing import Any

from slime.rollout.base_types import RolloutFnEvalOutput, RolloutFnTrainOutput
from slime.rollout.collection import Collection
from slime.rollout.evaluation import evaluate_sets
from slime.rollout.event_loop import run
from slime.rollout.generation import generate, generate_and_rm, generate_and_rm_group, get_model_url
from slime.rollout.state import GenerateState

__all__ = ["GenerateState", "generate", "generate_and_rm", "generate_and_rm_group", "generate_rollout", "get_model_url"]


def generate_rollout(
    args: Namespace, rollout_id: int, data_source: Any, evaluation: bool = False
) -> RolloutFnTrainOutput | RolloutFnEvalOutput:
    if evaluation:
        return run(evaluate_sets(args))
    if producer := GenerateState(args).producer:
        return run(producer.take_round(rollout_id))
    return run(Collection(args, rollout_id, data_source).run())
