"""Generates and scores one sample, or one group. The default rollout and plugins both call these."""

import copy
import itertools
from argparse import Namespace
from typing import Any

from slime.core.errors import RunError, UsageError
from slime.core.network import http_url
from slime.core.sample import Sample
from slime.rollout.engines import Engine, point_at
from slime.rollout.event_loop import on_shared_loop, together
from slime.rollout.groups import Group, Member, first_aborted, flatten, independent_copy, one_per_episode
from slime.rollout.hooks import GENERATE_FLAG, REWARD_FLAG, SAMPLE_FLAG, Hook
from slime.rollout.rm_hub import async_rm, batched_async_rm
from slime.rollout.rm_hub.dispatch import rm_type_of
from slime.rollout.routing import complete_routing
from slime.rollout.sample_errors import is_dropped, survivors
from slime.rollout.sampling import seed_params
from slime.rollout.state import GenerateState
from slime.rollout.validation import check_reward_of, trajectory_of

_UNFINISHED = (Sample.Status.PENDING, Sample.Status.ABORTED)


def get_model_url(args: Namespace, model_name: str, endpoint: str = "/generate") -> str:
    """Return the URL of an endpoint of a model of --sglang-config. Any other name leads to the policy."""
    policy = args.sglang_router_ip, args.sglang_router_port
    return http_url(*getattr(args, "sglang_model_routers", {}).get(model_name, policy)) + endpoint


async def generate(args: Namespace, sample: Sample, sampling_params: dict[str, Any]) -> Sample:
    """Send one request. A sample with tokens is continued, and its response so far counts against `max_new_tokens`."""
    return await send_request(args, sample, sampling_params, streams=False)


async def engine_inputs(args: Namespace, sample: Sample) -> dict[str, Any]:
    """Return what a request to /generate needs to continue `sample.tokens`: `input_ids`, and any `image_data`."""
    return await GenerateState(args).engine_inputs(sample)


def add_image(args: Namespace, sample: Sample, image: Any) -> list[int]:
    """Add an image to a sample, and return its tokens, which the caller appends as not trainable."""
    if not (images := GenerateState(args).images):
        raise UsageError("A plugin adds an image, and this run reads only text. Add --multimodal-keys '{}'.")
    return images.attach(sample, image)


async def send_request(args: Namespace, sample: Sample, sampling_params: dict[str, Any], streams: bool) -> Sample:
    state = GenerateState(args)
    sample.tokens = sample.tokens or state.prompt_ids(sample)
    cap = sampling_params.get("max_new_tokens")
    room = state.context_length - len(sample.tokens)
    room = room if cap is None else min(room, cap - sample.response_length)
    if state.aborted or room <= 0:
        sample.status = Sample.Status.ABORTED if state.aborted else Sample.Status.TRUNCATED
        return sample
    engine = state.pool.engine_for(sample)
    cause = await state.send(args, engine, sample, sampling_params | {"max_new_tokens": room}, streams)
    if cause is not None:
        if not state.aborted:
            raise RunError(f"{engine.name} aborted sample {sample.index}: {cause}. See its log.")
        sample.status = Sample.Status.ABORTED
    state.complete_if_stopped(sample, sampling_params)
    return sample


async def generate_and_rm(
    args: Namespace, sample: Member, sampling_params: dict[str, Any], evaluation: bool = False
) -> Member:
    """Run the generate function, the sample hooks and the reward, as far as the sample still needs them."""
    own = flatten(sample)[0].source_args(args)
    return await on_shared_loop(_scored(GenerateState(args), own, sample, sampling_params, evaluation))


async def generate_and_rm_group(
    args: Namespace, group: Group, sampling_params: dict[str, Any], evaluation: bool = False
) -> Group:
    own = flatten(group)[0].source_args(args)
    return await on_shared_loop(_scored_group(GenerateState(args), own, group, sampling_params, evaluation))


async def _scored_group(
    state: GenerateState, args: Namespace, group: Group, params: dict[str, Any], evaluation: bool
) -> Group:
    with state.at_work():
        turns = sum(map(_is_unfinished, group))
        async with state.pool.book(flatten(group)[0].group_index, turns):
            group = await together([_scored(state, args, member, params, evaluation) for member in group])
        samples = survivors(flatten(group))
        if args.group_rm and samples and not first_aborted(samples):
            if turns or any(sample.reward is None for sample in samples):
                await state.errors.attempt(lambda: score_group(args, samples), "reward", samples)
            state.report(survivors(samples))
        return group


async def _scored(
    state: GenerateState, args: Namespace, member: Member, params: dict[str, Any], evaluation: bool
) -> Member:
    with state.at_work():
        if args.mask_offpolicy_in_partial_rollout:
            for sample in flatten(member):
                if sample.response_length:
                    sample.loss_mask = [0] * sample.response_length
        if isinstance(member, Sample) and _is_unfinished(member):
            async with state.pool.turn(member) as engine, state.semaphore:
                member = await _generated(state, args, member, params, evaluation, engine)
            if not first_aborted(member) and not is_dropped(flatten(member)[0]):
                member = await _completed(state, args, member, evaluation)
        if samples := survivors(flatten(member)):
            unscored = [sample for sample in samples if sample.reward is None]

            async def score() -> None:
                for sample in unscored:  # a call that fails may have set a reward first
                    sample.reward = None
                await score_trajectory(args, member)

            await state.errors.attempt(score, "reward", samples)
        state.report([] if args.group_rm or first_aborted(member) else survivors(samples))
        return member


def _is_unfinished(member: Member) -> bool:
    return isinstance(member, Sample) and member.status in _UNFINISHED


async def _generated(
    state: GenerateState, args: Namespace, sample: Sample, params: dict[str, Any], evaluation: bool, engine: Engine
) -> Member:
    if state.aborted:
        sample.status = Sample.Status.ABORTED
        return sample
    sample.status = sample.status if sample.response_length else Sample.Status.PENDING
    params = seed_params(args, sample.index, evaluation) | copy.deepcopy(params)
    if not (path := sample.generate_function_path or args.custom_generate_function_path):
        if getattr(args, "agent_function_path", None):
            return await state.agents.run(args, sample, params, evaluation, engine)
        return await generate(args, sample, params)
    if len(state.pool.engines) > 1:  # which have no router, so each call is told of its own
        args = point_at(copy.copy(args), engine.url)
    if params.get("max_new_tokens") and _can_measure(state, sample):
        room = state.context_length - len(state.prompt_ids(sample, only_to_measure=True))
        params["max_new_tokens"] = max(min(params["max_new_tokens"], room), 0)
    hook, before = Hook(GENERATE_FLAG, path), independent_copy(sample)
    unused = [sample]

    async def call() -> Member:
        own = unused.pop() if unused else independent_copy(before)  # a failed call may leave half an episode in it
        result = await hook(args, own, copy.deepcopy(params), evaluation=evaluation)
        samples = trajectory_of(result, before, hook.name, is_trained=not evaluation)
        if not (args.group_rm or args.rollout_sample_hook_path or first_aborted(samples)):  # else it may yet change
            for scored in (each for each in samples if each.reward is not None):
                check_reward_of(scored, args, hook.name)
        return result

    result = await state.errors.attempt(call, "generate", [before], state.pool.check_engines)
    if result is None:
        return before
    if isinstance(result, Sample) and result.response_length == params.get("max_new_tokens"):
        state.complete_if_stopped(result, params)  # the plugin took its status from the engine's finish reason
    if isinstance(result, list) and args.partial_rollout and first_aborted(result):
        before.status = Sample.Status.ABORTED  # the function takes one sample, so this episode must start anew
        return before
    return result


def _can_measure(state: GenerateState, sample: Sample) -> bool:
    """Return whether the prompt's length can be measured. A plugin's data source may put anything in `prompt`."""
    if isinstance(sample.prompt, list) and sample.prompt and state.tokenizer.chat_template:
        return all(isinstance(message, dict) and "role" in message for message in sample.prompt)
    return isinstance(sample.prompt, str)


async def _completed(state: GenerateState, args: Namespace, member: Member, evaluation: bool) -> Member:
    samples = flatten(member)
    if any(sample.status is Sample.Status.FAILED for sample in samples):
        await state.pool.check_engines()  # the plugin may have swallowed an engine's death
    if args.use_rollout_routing_replay:
        for sample in samples:
            complete_routing(sample, args)
    for hook in (Hook(SAMPLE_FLAG, path) for path in args.rollout_sample_hook_path):
        for position, sample in enumerate(samples):
            result = await hook(args, sample, rollout_id=state.round.rollout_id, evaluation=evaluation)
            if not isinstance(result, Sample | None):
                raise RunError(f"{hook.name} must return a Sample or None, not a {type(result).__name__}.")
            [samples[position]] = trajectory_of(result or sample, sample, hook.name, is_trained=not evaluation)
    for sample in samples:
        if sample.status is Sample.Status.PENDING:  # a plugin set none, and a partial rollout would continue it
            sample.status = Sample.Status.COMPLETED
    if state.images and not evaluation:
        state.images.prefetch(samples)
    return samples if isinstance(member, list) else samples[0]


async def score_trajectory(args: Namespace, result: Sample | list[Sample]) -> None:
    """Score the samples of one generation, unless any was aborted or --group-rm is set."""
    samples = flatten(result)
    if args.group_rm or first_aborted(samples):
        return
    for sample in samples:
        if sample.reward is not None:
            check_reward_of(sample, args, GENERATE_FLAG)
    if unscored := [sample for sample in one_per_episode(samples) if sample.reward is None]:
        await _set_rewards(args, unscored, as_list=isinstance(result, list) and not samples[0].is_earlier_fork)
    _share_rewards(samples)


async def score_group(args: Namespace, samples: list[Sample]) -> None:
    """Score a whole flattened group in one call, for --group-rm."""
    await _set_rewards(args, one_per_episode(samples), as_list=True)
    _share_rewards(samples)


def _share_rewards(samples: list[Sample]) -> None:
    """Give the forks of each agent's episode the reward of its last sample, which follows them."""
    for sample, following in reversed(list(itertools.pairwise(samples))):
        if sample.is_earlier_fork:
            sample.reward = following.reward


async def _set_rewards(args: Namespace, samples: list[Sample], as_list: bool) -> None:
    rewards = await batched_async_rm(args, samples) if as_list else [await async_rm(args, samples[0])]
    for sample, reward in zip(samples, rewards, strict=True):
        scored = copy.copy(sample)  # the sample itself gets no reward that is refused, which a retry would find there
        scored.reward = reward
        path = (as_list and args.custom_rm_path) or sample.custom_rm_path or args.custom_rm_path
        origin = f"{REWARD_FLAG} {path}" if path else f"--rm-type {rm_type_of(args, sample)}"
        check_reward_of(scored, args, origin)
    for sample, reward in zip(samples, rewards, strict=True):
        sample.reward = reward
