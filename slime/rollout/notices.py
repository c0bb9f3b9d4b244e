"""Start-up notices about the rollout's flags, above all those that have no effect."""

from slime.config import Config
from slime.config.section import flag_name
from slime.config.sections.rollout import FULLY_ASYNC, SFT
from slime.rollout.checks import GENERATING
from slime.rollout.eval_sets import TEACHER_REWARD
from slime.rollout.hooks import REWARD_FLAG, ROLLOUT_FLAG

_OF_COLLECTION = (
    "max_staleness",
    "partial_rollout",
    "dynamic_sampling_filter_path",
    "rollout_sample_filter_path",
    "rollout_all_samples_process_path",
)
_OF_GENERATION = (
    "custom_generate_function_path",
    "agent_function_path",
    "rollout_sample_hook_path",
    "rm_type",
    "custom_rm_path",
)


def prompt_notices(config: Config, count: int, longest: int, context_length: int) -> list[str]:
    rollout, notices = config.rollout, []
    if rollout.num_rollout == 0:
        return []
    if 0 < count < rollout.over_sampling_batch_size:
        notices.append(f"A round takes {rollout.over_sampling_batch_size} prompts of {count}, so some repeat.")
    if not longest:
        notices.append("The data source's prompts cannot be measured. Tell the plan with --rollout-max-prompt-len.")
    if (room := context_length - longest) < (rollout.rollout_max_response_len or 0):
        notices.append(
            f"A context of {context_length} tokens leaves {room} for a response to the longest "
            f"prompt, fewer than --rollout-max-response-len {rollout.rollout_max_response_len}."
        )
    return notices


def flag_notices(config: Config) -> list[str]:
    args, notices = config.flat(), []
    function, bound = args.rollout_function_path, args.max_staleness
    over_samples = args.over_sampling_batch_size > args.rollout_batch_size
    if args.rm_type and args.custom_rm_path and args.custom_rm_path != TEACHER_REWARD:
        notices.append(f"{REWARD_FLAG} gives the rewards. --rm-type {args.rm_type} counts only if it calls async_rm.")
    if function in GENERATING and config.is_continuous:
        if function == FULLY_ASYNC:
            notices.append(f"generate_rollout_fully_async generates continuously, with --max-staleness {bound}.")
    elif function not in GENERATING:
        unread = _OF_COLLECTION + _OF_GENERATION if function == SFT else _OF_COLLECTION
        names = [name for name in unread if getattr(args, name)]
        if over_samples:
            names.append("over_sampling_batch_size")
        if flags := ", ".join(map(flag_name, names)):
            unless = "" if function == SFT else ", unless it reads them or calls the default one"
            notices.append(f"{flags}: no effect with {ROLLOUT_FLAG} {function}{unless}.")
    elif args.partial_rollout and not over_samples and not args.dynamic_sampling_filter_path:
        notices.append("--partial-rollout has nothing to interrupt. Raise --over-sampling-batch-size.")
    elif args.buffer_filter_path and not args.partial_rollout:
        notices.append("--buffer-filter-path finds the buffer empty without --partial-rollout.")
    return notices
