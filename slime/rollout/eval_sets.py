"""Which sets are evaluated, and with which settings."""

import copy
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ConfigDict, Field, ValidationError

from slime.config.flags import suggestion
from slime.config.overlays import read_yaml
from slime.config.section import Section
from slime.core.errors import UsageError
from slime.data.prompt_rows import PromptRow

TEACHER_REWARD = "slime.rollout.on_policy_distillation.reward_func"
_SAMPLING = ("temperature", "top_p", "top_k", "max_response_len", "stop", "stop_token_ids")
_FLAGS = ("temperature", "top_p", "top_k", "max_response_len", "input_key", "label_key", "tool_key", "reward_key")
_OPTION_OF = {name: f"rollout_{name}" for name in _SAMPLING} | {"path": "prompt_data"}
# What only training does.
_OFF = {
    **dict.fromkeys(["partial_rollout", "mask_offpolicy_in_partial_rollout", "use_rollout_routing_replay"], False),
    **dict.fromkeys(["custom_reward_post_process_path", "rollout_max_prompt_len"], None),
    **dict.fromkeys(["prompt_weights", "prompt_options"], None),
}


class _Entry(Section):
    """A set in --eval-config. Only the keys that it names override a setting, so it may set one to None."""

    name: str = Field(min_length=1, coerce_numbers_to_str=True)
    path: str
    rm_type: str | None = None
    reward_key: str | None = None
    custom_rm_path: str | None = None
    custom_generate_function_path: str | None = None
    agent_function_path: str | None = None
    input_key: str = ""
    label_key: str | None = None
    tool_key: str | None = None
    metadata_key: str | None = None
    n_samples_per_eval_prompt: int = Field(default=1, ge=1)
    temperature: float = Field(default=1, ge=0)
    top_p: float = Field(default=1, gt=0, le=1)
    top_k: int = Field(default=-1, ge=-1)
    max_response_len: int | None = Field(default=None, ge=1)
    stop: list[str] | str | None = None
    stop_token_ids: list[int] | None = None
    metadata_overrides: dict[str, Any] | None = None


class EvalDatasetConfig(_Entry):
    """An item of `args.eval_datasets`, for a plugin that evaluates: a set, with the values that apply to it."""

    model_config = ConfigDict(frozen=False)

    @property
    def cache_key(self) -> tuple[Any, ...]:
        return self.name, self.path, self.input_key, self.label_key, self.tool_key, self.metadata_key

    def inject_metadata(self, sample_metadata: Any) -> dict[str, Any]:
        """Return a row's metadata, with the set's `rm_type` and `metadata_overrides` over it."""
        own = sample_metadata if isinstance(sample_metadata, dict) else {}
        return own | ({"rm_type": self.rm_type} if self.rm_type else {}) | (self.metadata_overrides or {})


@dataclass(frozen=True)
class EvalSet:
    name: str
    args: Namespace  # a copy, with this set's values in the place of training's
    metadata: dict[str, Any]  # over that of each row

    def row(self, row: PromptRow) -> PromptRow:
        return replace(row, metadata=row.metadata | self.metadata)


def eval_sets(args: Namespace) -> list[EvalSet]:
    entries = list(_from_file(args.eval_config) if args.eval_config else _from_pairs(args.eval_prompt_data or []))
    names = [entry.name for entry in entries]
    if repeated := {name for name in names if names.count(name) > 1}:
        raise UsageError(f"Two evaluation sets are named {min(repeated)}. Rename one.")
    return [_resolved(args, entry.model_dump(exclude_unset=True)) for entry in entries]


def eval_datasets(args: Namespace) -> list[EvalDatasetConfig]:
    """Return the value of `args.eval_datasets`."""
    found = []
    for chosen in eval_sets(args) if args.eval_interval and not args.debug_train_only else []:
        values = {key: getattr(chosen.args, _OPTION_OF.get(key, key), None) for key in _Entry.model_fields}
        values |= {"name": chosen.name, "metadata_overrides": dict(chosen.metadata)}
        found.append(EvalDatasetConfig.model_construct(**values | {"rm_type": chosen.metadata.get("rm_type")}))
    return found


def _resolved(args: Namespace, own: dict[str, Any]) -> EvalSet:
    name, metadata = own.pop("name"), own.pop("metadata_overrides", None) or {}
    values = {key: value for key in _FLAGS if (value := getattr(args, f"eval_{key}")) is not None}
    if args.custom_rm_path == TEACHER_REWARD or "custom_rm_path" in own:  # a teacher's reply is no score
        values |= {"custom_rm_path": None, "group_rm": False}
    if own.get("agent_function_path"):
        values |= {"custom_generate_function_path": None, "apply_chat_template": False}
    elif own.get("custom_generate_function_path"):
        values |= {"agent_function_path": None}
    copied = copy.copy(args)
    vars(copied).update(_OFF | {_OPTION_OF.get(key, key): value for key, value in (values | own).items()})
    copied.n_samples_per_prompt = copied.n_samples_per_eval_prompt
    copied.tool_key, copied.metadata_key = copied.tool_key or "", copied.metadata_key or ""
    return EvalSet(name, copied, ({"rm_type": own["rm_type"]} if own.get("rm_type") else {}) | metadata)


def _from_pairs(words: list[str]) -> Iterator[_Entry]:
    words = ["aime", *words] if len(words) == 1 else words
    if len(words) % 2:
        raise UsageError(f"--eval-prompt-data takes pairs of a name and a file, but got {len(words)} words.")
    for name, path in zip(words[::2], words[1::2], strict=True):
        yield _entry({"name": name, "path": path}, "--eval-prompt-data")


def _from_file(path: str) -> Iterator[_Entry]:
    content = read_yaml(path, "--eval-config")
    try:
        section = dict(content.get("eval", content))
        defaults, sets = dict(section.pop("defaults", None) or {}), section.pop("datasets")
        sets = [{"name": name} | entry for name, entry in sets.items()] if isinstance(sets, dict) else sets
        entries = [defaults | entry for entry in sets]
    except (KeyError, TypeError, ValueError):
        entries = []
    if not entries or section:
        raise UsageError(
            f"In --eval-config {path}, `eval:` must hold only `defaults:` and `datasets:`, "
            "a list of entries that each have a `name` and a `path`."
        )
    for number, entry in enumerate(entries, 1):
        yield _entry(entry, f"Set {entry.get('name', number)} of --eval-config {path}")


def _entry(values: dict[str, Any], place: str) -> _Entry:
    try:
        entry = _Entry.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        key = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            raise UsageError(f"{place} has the unknown key {key}.{suggestion(key, [*_Entry.model_fields])}") from None
        raise UsageError(f"{place}: {key}: {problem['msg'].lower()}.") from None
    if "/" in entry.name:
        raise UsageError(f"{place}: the name {entry.name} has a /, which divides metric names. Use - in its place.")
    if entry.agent_function_path and entry.custom_generate_function_path:
        raise UsageError(f"{place} has an agent_function_path and a custom_generate_function_path. Keep one.")
    if entry.top_k == 0:
        raise UsageError(f"{place}: a top_k of 0 would leave no token. Use -1 to keep all.")
    return entry
