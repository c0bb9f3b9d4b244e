"""Finds mistakes in prompts, rewards and plugins before any actor starts. Imports neither torch nor transformers."""

import os
import time
from pathlib import Path

from slime.config import Config
from slime.core.errors import UsageError
from slime.data.prompt_rows import PromptRow, read_prompt_rows
from slime.rollout.hooks import GENERATE_FLAG, REWARD_FLAG, Hook
from slime.rollout.rm_hub import RM_TYPES, check_reward

# The runner checks every row again, so a huge file need not be read twice.
_READING_SECONDS = 2


def check_rollout(config: Config) -> None:
    rollout = config.rollout
    if rollout.save_debug_rollout_data:
        _check_writable(dump_path(rollout.save_debug_rollout_data, 0))
    if rollout.load_debug_rollout_data:
        _check_dumps(config, rollout.load_debug_rollout_data)
        return
    _check_reward(config)
    if rollout.custom_generate_function_path:
        Hook(GENERATE_FLAG, rollout.custom_generate_function_path)
    deadline = time.monotonic() + _READING_SECONDS
    for row in read_prompt_rows(config.data):
        check_row(row, config)
        if time.monotonic() > deadline:
            break


def check_row(row: PromptRow, config: Config) -> None:
    is_text = isinstance(row.prompt, str) or config.data.apply_chat_template
    if not is_text and not config.rollout.custom_generate_function_path:
        raise UsageError(f"{row.place}: the prompt is a list of messages. Add --apply-chat-template.")
    check_reward(config.reward, row)


def dump_path(template: str, rollout_id: int) -> Path:
    return Path(template.replace("{rollout_id}", str(rollout_id))).expanduser()


def _check_reward(config: Config) -> None:
    reward = config.reward
    if reward.custom_rm_path:
        Hook(REWARD_FLAG, reward.custom_rm_path)
    elif reward.rm_type:
        check_reward(reward)
    elif not config.rollout.custom_generate_function_path:  # which may set the reward itself
        raise UsageError(f"No reward is given. {_known_rewards()}")


def _known_rewards() -> str:
    return f"Use --rm-type {' or '.join(RM_TYPES)}, or a function of your own with {REWARD_FLAG}."


def _check_dumps(config: Config, template: str) -> None:
    rounds = range(_first_round(config), config.rollout.num_rollout or 0)
    missing = next((index for index in rounds if not dump_path(template, index).is_file()), None)
    if missing is not None:
        mend = "Check the path." if missing == rounds.start else f"Use --num-rollout {missing}."
        raise UsageError(
            f"--load-debug-rollout-data has no dump for round {missing}: {dump_path(template, missing)} "
            f"does not exist. {mend}"
        )


def _first_round(config: Config) -> int:
    if not config.checkpoint.load:
        return 0
    try:
        return int((Path(config.checkpoint.load) / "latest_checkpointed_iteration.txt").read_text()) + 1
    except (OSError, ValueError):  # nothing saved yet, or the word "release"
        return 0


def _check_writable(path: Path) -> None:
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UsageError(f"--save-debug-rollout-data cannot write in {folder}. Name another folder.")
