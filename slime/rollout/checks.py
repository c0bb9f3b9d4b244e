"""Finds mistakes in prompts, rewards and plugins before any actor starts. Imports neither torch nor transformers."""

import contextlib
import importlib.util
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from pathlib import Path

from slime.checkpoint.sources import first_round_of
from slime.config import Config
from slime.config.mix import about_source, source_args
from slime.config.section import flag_name, section_of
from slime.config.sections import DataConfig, RewardConfig, RolloutPluginConfig
from slime.config.sections.rollout import FULLY_ASYNC, SFT
from slime.core.durable_files import check_writable
from slime.core.errors import UsageError
from slime.data.prompt_rows import PromptRow, read_prompt_rows
from slime.rollout.eval_sets import TEACHER_REWARD, EvalSet, eval_sets
from slime.rollout.hooks import (
    AGENT_FLAG,
    CALLS,
    EVAL_FLAG,
    GENERATE_FLAG,
    REWARD_FLAG,
    ROLLOUT_FLAG,
    SOURCE_FLAG,
    Hook,
)
from slime.rollout.rm_hub import RM_TYPES, check_reward
from slime.rollout.sft_rollout import check_conversation

_DEFAULTS = RolloutPluginConfig()
GENERATING = (_DEFAULTS.rollout_function_path, FULLY_ASYNC)
_UNBUFFERED = "slime.rollout.data_source.RolloutDataSource"
_TEACHER_POST_PROCESS = "slime.rollout.on_policy_distillation.post_process_rewards"
_SOURCE_METHODS = ("get_samples", "add_samples", "save", "load", "__len__")
_AFTER_SCORING = ("--custom-reward-post", "--custom-convert", "--custom-rollout-log")

# The runner checks every row again, so a huge file need not be read twice.
_READING_SECONDS = 2


def check_rollout(config: Config) -> None:
    args = config.flat()
    if args.save_debug_rollout_data:
        check_writable(dump_path(args.save_debug_rollout_data, 0).parent, "--save-debug-rollout-data")
    if args.dump_details:
        check_writable(Path(args.dump_details).expanduser(), "--dump-details")
    if args.reward_clip and args.custom_convert_samples_to_train_data_path:
        raise UsageError("--custom-convert-samples-to-train-data-path gives the rewards. Leave --reward-clip out.")
    if args.load_debug_rollout_data:
        _check_hooks(args, [flag for flag in CALLS if flag.startswith(_AFTER_SCORING)])
        _check_dumps(config, args.load_debug_rollout_data)
        return
    _check_hooks(args, list(CALLS))
    _check_agents(config, args)
    if args.num_rollout != 0:
        for name, own in (source_args(args) or {"": args}).items():
            with about_source(name):
                _check_hooks(own, [GENERATE_FLAG, AGENT_FLAG, REWARD_FLAG])
                _check_training(own)
    if config.evaluates:
        _check_evaluation(args)


def check_rows(rows: Iterable[PromptRow], args: Namespace) -> None:
    if args.rollout_function_path == SFT:
        for row in rows:
            with _about(row.place):
                check_conversation(row.prompt)
    elif args.num_rollout != 0:
        _check_generated_rows(rows, args, args.rollout_function_path in GENERATING)


def check_eval_rows(rows: Iterable[PromptRow], chosen: EvalSet) -> None:
    with _about(f"Evaluation set {chosen.name}"):
        _check_generated_rows(map(chosen.row, rows), chosen.args, is_by_us=True)


def dump_path(template: str, rollout_id: int | str) -> Path:
    return Path(template.replace("{rollout_id}", str(rollout_id))).expanduser()


@contextlib.contextmanager
def _about(subject: str) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{subject}: {error}") from None


def _first_rows(args: Namespace) -> Iterator[PromptRow]:
    deadline = None
    for row in read_prompt_rows(section_of(DataConfig, args)):
        deadline = deadline or time.monotonic() + _READING_SECONDS  # a download may have come first
        yield row
        if time.monotonic() > deadline:
            break


def _check_generated_rows(rows: Iterable[PromptRow], args: Namespace, is_by_us: bool) -> None:
    reward = section_of(RewardConfig, args)
    for row in rows:
        is_text = isinstance(row.prompt, str) or args.apply_chat_template
        if is_by_us and not is_text and not (args.custom_generate_function_path or args.agent_function_path):
            raise UsageError(f"{row.place}: the prompt is a list of messages. Add --apply-chat-template.")
        if not args.custom_rm_path:
            check_reward(reward, row)


def _check_hooks(args: Namespace, flags: list[str]) -> None:
    for flag in flags:
        paths = getattr(args, flag[2:].replace("-", "_"))
        for path in paths if isinstance(paths, list) else filter(None, [paths]):
            if path in (_DEFAULTS.data_source_path, _UNBUFFERED):  # they import torch
                continue
            hook = Hook(flag, path)
            if flag == SOURCE_FLAG and isinstance(hook.function, type):
                abstract = getattr(hook.function, "__abstractmethods__", ())
                if missing := [
                    name for name in _SOURCE_METHODS if name in abstract or not hasattr(hook.function, name)
                ]:
                    raise UsageError(f"{hook.name} lacks {', '.join(missing)}. A data source needs all five methods.")


def _check_agents(config: Config, args: Namespace) -> None:
    given = config.agent.model_dump(exclude_defaults=True)
    sets = eval_sets(args) if given and config.evaluates else []
    users = [args, *source_args(args).values(), *(chosen.args for chosen in sets)]
    if given and not any(own.agent_function_path for own in users):
        raise UsageError(f"{flag_name(min(given))} needs {AGENT_FLAG}. Add that, or leave it out.")
    if args.agent_endpoint_host in ("", "0.0.0.0", "::"):
        raise UsageError("--agent-endpoint-host goes into base_url. Name the address at which agents reach this node.")
    for name in "agent_tool_call_parser", "agent_reasoning_parser":
        if name in given and not importlib.util.find_spec("sglang"):
            raise UsageError(f"{flag_name(name)} names a parser of SGLang, which is not installed. Leave it out.")


def _check_training(args: Namespace) -> None:
    function, source = args.rollout_function_path, args.data_source_path
    is_ours = source in (_DEFAULTS.data_source_path, _UNBUFFERED)
    if function in GENERATING:
        if args.debug_train_only:
            raise UsageError(
                f"--debug-train-only starts no engines, and the rollout needs some. Add {ROLLOUT_FLAG} {SFT} "
                "for SFT, or --load-debug-rollout-data for a replay."
            )
        if args.rm_type or is_ours:  # another source may give each sample its own reward
            _check_reward(args)
        _check_teacher(args)
    if function == SFT and (args.apply_chat_template or args.n_samples_per_prompt > 1):
        raise UsageError(
            "SFT renders each conversation itself, once. Drop --apply-chat-template and --n-samples-per-prompt."
        )
    if source == _UNBUFFERED and (args.partial_rollout or args.buffer_filter_path):
        raise UsageError(f"{SOURCE_FLAG} {source} has no buffer for a partial rollout. Leave that flag out.")
    if args.n_samples_per_prompt == 1 and (args.dynamic_sampling_filter_path or "").endswith("_reward_nonzero_std"):
        raise UsageError("check_reward_nonzero_std drops every group of one response. Raise --n-samples-per-prompt.")
    if is_ours:
        check_rows(_first_rows(args), args)


def _check_teacher(args: Namespace) -> None:
    if args.custom_rm_path == TEACHER_REWARD:
        if not (args.rm_url or "").startswith(("http://", "https://")):
            raise UsageError("The teacher needs --rm-url, such as http://localhost:30000/generate.")
        if not args.custom_reward_post_process_path:
            raise UsageError(
                f"Nothing reads the teacher's reply. Add --custom-reward-post-process-path {_TEACHER_POST_PROCESS}."
            )
    elif args.opd_type == "sglang" and not (args.custom_rm_path or args.custom_generate_function_path):
        raise UsageError(f"With --opd-type sglang, the reward asks the teacher. Add {REWARD_FLAG} {TEACHER_REWARD}.")
    if args.custom_reward_post_process_path == _TEACHER_POST_PROCESS and args.opd_type != "sglang":
        raise UsageError(
            "The teacher's rewards are all 0, so nothing would be learned. Add --use-opd --opd-type sglang."
        )


def _check_evaluation(args: Namespace) -> None:
    sets = eval_sets(args)
    if args.eval_function_path == SFT:
        raise UsageError(f"SFT generates nothing to evaluate. Add {EVAL_FLAG} {_DEFAULTS.rollout_function_path}.")
    if args.eval_function_path in GENERATING:
        for chosen in sets:
            with _about(f"Evaluation set {chosen.name}"):
                _check_hooks(chosen.args, [GENERATE_FLAG, AGENT_FLAG, REWARD_FLAG])
                _check_reward(chosen.args)
                _check_generated_rows(map(chosen.row, _first_rows(chosen.args)), chosen.args, is_by_us=True)


def _check_reward(args: Namespace) -> None:
    if args.rm_type:
        check_reward(section_of(RewardConfig, args))
        return
    # These may set the reward themselves.
    plugins = args.custom_generate_function_path, args.agent_function_path, args.rollout_sample_hook_path
    if not (args.custom_rm_path or any(plugins) or all(row.metadata.get("rm_type") for row in _first_rows(args))):
        raise UsageError(
            f"No reward is given. Use --rm-type {' or '.join(RM_TYPES)}, or a function of your own with {REWARD_FLAG}."
        )


def _check_dumps(config: Config, template: str) -> None:
    rounds = range(first_round_of(config), config.rollout.num_rollout or 0)
    missing = next((index for index in rounds if not dump_path(template, index).is_file()), None)
    if missing is not None:
        fix = "Check the path." if missing == rounds.start else f"Use --num-rollout {missing}."
        raise UsageError(
            f"--load-debug-rollout-data has no dump for round {missing}: {dump_path(template, missing)} "
            f"does not exist. {fix}"
        )
