"""What each --rm-type needs, so that a mistake shows before anything is generated."""

import asyncio
import reprlib
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from slime.config.sections import RewardConfig
from slime.core.errors import UsageError
from slime.data.prompt_rows import PromptRow
from slime.rollout.rm_hub.answers import label_answer
from slime.rollout.rm_hub.f1 import references
from slime.rollout.rm_hub.gpqa import right_letter
from slime.rollout.rm_hub.math_grader import shared_grader


@dataclass(frozen=True)
class _Type:
    hint: str  # why all rewards may be equal
    read_label: Callable[[Any, dict[str, Any]], object] | None = None  # raises ValueError


def _math_label(label: Any, metadata: dict[str, Any]) -> str:
    return label_answer(label)


_ASK = "ask for it in the prompt, and leave room for it in the response."
_TYPES = {
    "math": _Type(f"reads only \\boxed{{...}}: {_ASK}", _math_label),
    "deepscaler": _Type(
        "gives 0 unless \\boxed{...} follows </think>: raise --rollout-max-response-len, "
        "or use --rm-type math for a model that does not think.",
        _math_label,
    ),
    "dapo": _Type(f"reads only a line 'Answer: ...' in the last 300 characters: {_ASK}", _math_label),
    "f1": _Type("compares the words of the whole response: ask for a short one.", lambda label, _: references(label)),
    "gpqa": _Type(f"looks for a letter, as in 'Answer: B': {_ASK}", right_letter),
    "random": _Type("gives 0 or 1 by chance, which few samples may hide."),
    "remote_rm": _Type("passes on what --rm-url replies: check that server."),
}
RM_TYPES = tuple(_TYPES)
_FIX = f"Use --rm-type {', '.join(RM_TYPES)} (boxed_ may precede each), or your own function with --custom-rm-path."


def check_reward(reward: RewardConfig, row: PromptRow | None = None) -> None:
    """Check the flags of the built-in reward, and with a row also that row's own rm_type and its label."""
    own = row.metadata.get("rm_type") if row else None
    rm_type = own or reward.rm_type
    if reward.custom_rm_path or not rm_type:
        return
    origin = f"{row.place}: the metadata's rm_type {own!r}" if row and own else f"--rm-type {rm_type}"
    name, _ = parse_rm_type(rm_type, reward.rm_url, origin)
    if name == "dapo" and reward.reward_key not in ("score", "acc"):
        raise UsageError(f"{origin} gives a dict of score, acc and pred. Use --reward-key score.")
    if name not in ("dapo", "remote_rm") and reward.reward_key:
        raise UsageError(f"{origin} gives a number, not a dict. Leave --reward-key out.")
    if row and (read_label := _TYPES[name].read_label):
        try:
            read_label(row.label, row.metadata)
        except ValueError as error:
            raise UsageError(
                f"{row.place}: --rm-type {rm_type} cannot use the label {reprlib.repr(row.label)}: {error}. It needs "
                "--label-key to name the column of the right answers (a nested one as column.field), in every row."
            ) from None


def parse_rm_type(rm_type: Any, rm_url: str | None, origin: str) -> tuple[str, bool]:
    """Return the reward's name without `boxed_`, and whether it had that prefix."""
    name, boxed = _split(rm_type)
    if name not in _TYPES:
        raise UsageError(f"{origin} is {'not built' if name == 'ifbench' else 'unknown'}. {_FIX}")
    if name == "remote_rm" and not (rm_url or "").startswith(("http://", "https://")):
        raise UsageError(f"{origin} needs --rm-url, the server's address, such as http://localhost:8000/reward.")
    return name, boxed


def flat_reward_hint(reward: RewardConfig) -> str:
    """Return the likely cause, for the warning that all rewards have been equal."""
    name, boxed = _split(reward.rm_type)
    if reward.custom_rm_path or name not in _TYPES:
        return "Check the reward, and that the prompts are neither too hard nor too easy."
    return f"--rm-type {reward.rm_type} {_TYPES['math' if boxed and name != 'deepscaler' else name].hint}"


async def warm_graders(args: Namespace) -> None:
    """Start the grader processes that the flags call for, so that the first round neither waits nor grows."""
    kind = _TYPES.get(_split(args.rm_type)[0])
    if kind and kind.read_label is _math_label and not args.custom_rm_path:
        await asyncio.gather(*map(asyncio.wrap_future, shared_grader().warm()))


def _split(rm_type: Any) -> tuple[str, bool]:
    text = str(rm_type).strip()
    return text.removeprefix("boxed_"), text.startswith("boxed_")
