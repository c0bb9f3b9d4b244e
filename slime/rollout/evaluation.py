"""Generates and scores the evaluation sets. It touches neither the data source nor training's seeds."""

import asyncio
from argparse import Namespace
from typing import Any

from slime.config.section import section_of
from slime.config.sections import DataConfig
from slime.core.sample import Sample
from slime.data.prompts import PromptSet
from slime.rollout.base_types import RolloutFnEvalOutput
from slime.rollout.eval_sets import EvalSet, eval_sets
from slime.rollout.event_loop import together
from slime.rollout.generation import generate_and_rm_group
from slime.rollout.groups import Group, first_aborted, flatten, one_per_episode
from slime.rollout.hooks import GENERATE_FLAG
from slime.rollout.sample_errors import survivors
from slime.rollout.sampling import sampling_params
from slime.rollout.state import GenerateState
from slime.rollout.validation import reward_value, untrainable

_LEAST_SAMPLES = 64  # with images that are in flight at once


def eval_prompts(state: GenerateState, chosen: EvalSet) -> PromptSet:
    """Return a set's prompts, read once. Dropping one changes a benchmark, so training's limit does not apply."""
    if chosen.name not in state.eval_prompts:
        data = section_of(DataConfig, chosen.args)
        limit, limit_name = state.context_length - 1, "the context length"
        if (asked := chosen.args.eval_max_prompt_len) and asked < limit:
            limit, limit_name = asked, "--eval-max-prompt-len"
        data = data.model_copy(update={"rollout_max_prompt_len": limit})
        state.eval_prompts[chosen.name] = PromptSet(data, state.tokenizer, state.context_length, limit_name)
    return state.eval_prompts[chosen.name]


async def evaluate_sets(args: Namespace) -> RolloutFnEvalOutput:
    state, sets = GenerateState(args), eval_sets(args)
    state.aborted = False
    results = await together([_evaluate(state, chosen) for chosen in sets])
    return RolloutFnEvalOutput({chosen.name: result for chosen, result in zip(sets, results, strict=True)})


async def _evaluate(state: GenerateState, chosen: EvalSet) -> dict[str, Any]:
    args, size = chosen.args, chosen.args.n_samples_per_eval_prompt
    params = sampling_params(args, state.context_length)
    rows, round_samples = eval_prompts(state, chosen).rows, args.rollout_batch_size * args.n_samples_per_prompt
    # A whole set's images would not fit in memory, so only about a round's are decoded at a time.
    room = asyncio.Semaphore(-(-max(round_samples, _LEAST_SAMPLES) // size) if state.images else len(rows))

    async def scored(number: int) -> Group:
        async with room:
            indices = range(number * size, (number + 1) * size)
            group = chosen.row(rows[number]).blank_group(number, indices, args.apply_chat_template_kwargs)
            group = await generate_and_rm_group(args, group, params, evaluation=True)
        if state.images:
            for sample in flatten(group):
                sample.multimodal_inputs = sample.multimodal_train_inputs = None
        return group

    samples = flatten(await together(list(map(scored, range(len(rows))))))
    if aborted := first_aborted(samples):
        raise untrainable(GENERATE_FLAG, f"it was aborted, in the evaluation of {chosen.name}", aborted)
    state.errors.check_share(samples, f"the evaluation of {chosen.name}")
    samples = one_per_episode(survivors(samples))
    return {
        "rewards": [reward_value(sample, args.reward_key, f"The reward of {chosen.name}") for sample in samples],
        "truncated": [sample.status is Sample.Status.TRUNCATED for sample in samples],
        "samples": samples,
    }
