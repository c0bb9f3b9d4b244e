"""Several sources in --prompt-data: their names, their weights, and the options that each has of its own."""

import contextlib
import copy
import re
from argparse import Namespace
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from pydantic import ValidationError

from slime.config.flags import suggestion
from slime.config.sections import SECTION_OF, SECTIONS, Config
from slime.core.errors import UsageError

SOURCE_OPTIONS = """input_key label_key metadata_key tool_key apply_chat_template apply_chat_template_kwargs
    rollout_max_prompt_len rm_type reward_key rm_url custom_rm_path group_rm custom_generate_function_path
    agent_function_path""".split()
_NO_REWARD = {"rm_type": None, "custom_rm_path": None, "group_rm": False, "reward_key": None}
_NAME = re.compile(r"[\w.+-]+")


def source_values(config: Config) -> dict[str, Any]:
    """Check the sources, and return the options to set: a lone source's own, or a name for each of several."""
    data = config.data
    paths = _as_list(data.prompt_data)
    for flag, values in ("--prompt-weights", data.prompt_weights), ("--prompt-options", data.prompt_options):
        if values is not None and len(values) != len(paths):
            raise UsageError(
                f"{flag} has {len(values)} value(s) for the {len(paths)} source(s) of --prompt-data. Give one for each."
            )
    sources = _named(paths, data.prompt_options)
    sources = [_checked(source, config) for source in sources]
    if len(sources) > 1:
        return {"prompt_options": sources}
    own = {name: value for source in sources for name, value in source.items() if name != "name"}
    return own | {"prompt_options": None}


def source_args(args: Namespace) -> dict[str, Namespace]:
    """Return, by name, `args` as a run on each source alone would have them. A lone source gets `args` itself."""
    paths = _as_list(args.prompt_data)
    if not isinstance(args.prompt_data, list):
        return {"": args} if paths else {}
    found = {}
    for path, options in zip(paths, _named(paths, getattr(args, "prompt_options", None)), strict=True):
        found[options.pop("name")] = own = copy.copy(args)
        vars(own).update(options, prompt_data=path, prompt_weights=None, prompt_options=None)
    return found


def prompt_limit(config: Config) -> int | None:
    """Return the most tokens that a prompt of any source may have, or None if one has no limit."""
    name, data = "rollout_max_prompt_len", config.data
    limits: list[Any] = [own.get(name, data.rollout_max_prompt_len) for own in data.prompt_options or [{}]]
    return None if None in limits else max(limits)


def is_set_for_any(config: Config, option: str) -> bool:
    """Return whether the run or one of its sources has a value for an option."""
    is_set = getattr(getattr(config, SECTION_OF[option]), option)
    return bool(is_set) or any(own.get(option) for own in config.data.prompt_options or ())


@contextlib.contextmanager
def about_source(name: str) -> Iterator[None]:
    """Put a source's name, if it has one, before a mistake that the block finds."""
    try:
        yield
    except UsageError as error:
        if not name:
            raise
        raise UsageError(f"Source {name}: {error}") from None


def _as_list(prompt_data: str | list[str] | None) -> list[str]:
    return prompt_data if isinstance(prompt_data, list) else [prompt_data] if prompt_data else []


def _named(paths: list[str], options: list[dict[str, Any]] | None) -> list[dict[str, Any]]:
    """Give each source without a name that of its file. Equal ones get their folder's name too, or else a number."""
    options = options or [{} for _ in paths]
    places = [PurePath(path.partition("@[")[0]) for path in paths]
    stems = [re.sub(r"\.(jsonl?|ndjson|[ct]sv|parquet)$", "", place.name, flags=re.IGNORECASE) for place in places]
    longer = [f"{place.parent.name}-{stem}" for place, stem in zip(places, stems, strict=True)]
    sources = []
    for number, (stem, long, own) in enumerate(zip(stems, longer, options, strict=True), 1):
        name = stem if stems.count(stem) == 1 else long if longer.count(long) == 1 else f"{stem}-{number}"
        sources.append({"name": "-".join(_NAME.findall(name)).strip("-") or str(number)} | own)
    names = [source["name"] for source in sources]
    for name in names:
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise UsageError(f"A source's name, {name!r}, is a part of metric names. Use letters, digits and . _ + -")
        if names.count(name) > 1:
            raise UsageError(f"Two sources of --prompt-data are named {name}. Rename one in --prompt-options.")
    return sources


def _checked(source: dict[str, Any], config: Config) -> dict[str, Any]:
    place, own = f"Source {source['name']} of --prompt-data", {}
    for key, value in source.items():
        if key == "name":
            continue
        if key not in SOURCE_OPTIONS:
            hint = "" if key in SECTION_OF else suggestion(key, SOURCE_OPTIONS)
            hint = hint or f" It may set name, {', '.join(SOURCE_OPTIONS)}."
            raise UsageError(f"{place} cannot set {key}.{hint}")
        try:
            own[key] = getattr(SECTIONS[SECTION_OF[key]](**{key: value}), key)
        except ValidationError as error:
            raise UsageError(
                f"{place}: {key} {value!r} is not supported: {error.errors()[0]['msg'].lower()}."
            ) from None
    if (own.get("rm_type") or own.get("custom_rm_path")) and (config.reward.rm_type or config.reward.custom_rm_path):
        own = _NO_REWARD | own  # its reward takes the place of the run's, whole
    if own.get("group_rm") and not own.get("custom_rm_path", config.reward.custom_rm_path):
        raise UsageError(f"{place}: group_rm needs custom_rm_path. Add that, or leave it out.")
    return {"name": source["name"]} | _with_one_generator(own, config, place)


def _with_one_generator(own: dict[str, Any], config: Config, place: str) -> dict[str, Any]:
    """Let a source's agent replace the run's generate function, and the reverse. No agent gets a templated prompt."""
    if own.get("agent_function_path") and own.get("custom_generate_function_path"):
        raise UsageError(f"{place} has an agent_function_path and a custom_generate_function_path. Keep one.")
    if own.get("custom_generate_function_path") and config.agent.agent_function_path:
        own = own | {"agent_function_path": None}
    if own.get("agent_function_path"):
        own = own | {"custom_generate_function_path": None}
    if own.get("agent_function_path", config.agent.agent_function_path):
        return own | {"apply_chat_template": False}
    if config.agent.agent_function_path:  # for which the run turns its template off
        return {"apply_chat_template": config.data.apply_chat_template} | own
    return own
