"""Flags as a mapping, from the YAML of --config or from keywords, and the file with which a run is repeated."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from slime.config import support
from slime.config.flags import ASYNC_FLAG, CONFIG_FLAG, FLAGS, Uses, canonical, is_flag, last_uses, parse_flags
from slime.config.section import flag_name
from slime.config.sections import parse_word, without_secrets
from slime.core.errors import UsageError

HEADER = "# Repeats the run that wrote it, from the same working folder: slime train --config THIS_FILE\n"
_FORMAT_VERSION = 1
_MOST_CHARACTERS = 1_000_000  # of a file, and of a value whose aliases are written out
_SPELLINGS = {(flag.field_name, flag.switch_value): spelling for spelling, flag in FLAGS.items()}
_NOT_REPEATED = ("--run-dir", "--dry-run")


def expanded(argv: Sequence[str]) -> list[str]:
    """Return a command line with the flags of its --config files in their place."""
    given = last_uses(argv)
    if CONFIG_FLAG not in given:
        return list(argv)
    if not (paths := given.pop(CONFIG_FLAG)):
        raise UsageError(f"{CONFIG_FLAG} needs a value.")
    uses: Uses = {}
    for path in paths:
        try:
            uses = with_options(uses, _read(path))
            parse_flags(command_line(uses))
        except UsageError as error:
            raise UsageError(f"In {CONFIG_FLAG} {path}: {error}") from None
    return command_line({flag: words for flag, words in uses.items() if flag not in given} | given)


def with_options(uses: Uses, options: Mapping[str, Any]) -> Uses:
    """Return the flags with these options over them. None, and False for a switch, take a flag back."""
    uses = dict(uses)
    for key, value in _with_sources_split(options).items():
        flag = _flag_of(key)
        if flag == CONFIG_FLAG:
            raise UsageError(f"One file cannot name another. Write {CONFIG_FLAG} BASE.yaml MINE.yaml.")
        if _is_switch(flag) and not isinstance(value, bool | None):
            raise UsageError(f"{key} is a switch. Set it to true or false, not {value!r}.")
        if flag in FLAGS and not _is_switch(flag) and isinstance(value, bool):
            raise UsageError(f"{key} takes a value, and is no switch that could be {value}.")
        if not (flag in FLAGS or value or _is_switch(flag)):
            _check_known(flag)
        name = FLAGS[flag].field_name if flag in FLAGS else key.replace("-", "_")
        on, off = _SPELLINGS.get((name, True)), _SPELLINGS.get((name, False))
        for spelling in flag, on, off:
            uses.pop(spelling or "", None)
        if isinstance(value, bool) and flag != off and off:  # such as fused_kernels, whose flag turns it off
            uses |= {spelling: []} if (spelling := on if value else off) else {}
        elif value is True:
            uses[flag] = []
        elif value is not None and value is not False:
            words = [_word(key, item) for item in (value if isinstance(value, list | tuple) else [value])]
            uses |= {flag: words} if words else {}
    return uses


def command_line(uses: Uses) -> list[str]:
    argv = []
    for flag, words in uses.items():
        if flag not in support.REPEATABLE and (word := next(filter(is_flag, words[1:]), None)):
            raise UsageError(f"Only the first value of {flag} may look like a flag, as '{word}' does. Move it there.")
        argv += [f"{flag}={words[0]}", *words[1:]] if words else [flag]
    return argv


def config_text(uses: Uses) -> str:
    """Return flags as YAML. One that holds a secret becomes a comment, so that a repeat never runs with `***`."""
    text = f"{HEADER}format_version: {_FORMAT_VERSION}\n"
    for flag, words in uses.items():
        if flag not in _NOT_REPEATED:
            key = flag[2:].replace("-", "_")
            entry = {key: _yaml_value(flag, words)}
            if without_secrets(entry) == entry:
                text += yaml.safe_dump(entry, sort_keys=False, allow_unicode=True, width=120)
            else:
                text += f"# {key} holds a secret. Give {flag} again.\n"
    return text


def _flag_of(key: str) -> str:
    return ASYNC_FLAG if key == "is_async" else canonical(flag_name(key.lstrip("-")))  # `async` cannot be a keyword


def _is_switch(flag: str) -> bool:
    if flag in FLAGS:
        return FLAGS[flag].kind is bool
    return flag == ASYNC_FLAG or (flag[2:].replace("-", "_"), False) in _SPELLINGS


def _check_known(flag: str) -> None:
    """Raise for a misspelt flag. One that is off never reaches the parser, and its user may turn it on next."""
    try:
        parse_flags([flag])
    except UsageError as error:
        if str(error).startswith("Unknown flag"):
            raise


def _with_sources_split(options: Mapping[str, Any]) -> dict[str, Any]:
    """Turn sources that are written as mappings, each with its `path`, into the three flags that describe them."""
    options = {key.lstrip("-").replace("-", "_"): value for key, value in options.items()}
    sources = options.get("prompt_data")
    sources = sources if isinstance(sources, list | tuple) else [sources]
    if not any(isinstance(source, Mapping) for source in sources):
        return options
    sources = [dict(source) if isinstance(source, Mapping) else {"path": source} for source in sources]
    weights = [source.pop("weight") for source in sources if "weight" in source]
    if not all(source.get("path") for source in sources) or len(weights) not in (0, len(sources)):
        raise UsageError("Each source of prompt_data needs a path, and either all or none have a weight.")
    if options.get("prompt_options") or (weights and options.get("prompt_weights")):
        raise UsageError("The sources of prompt_data have their own settings. Take prompt_options or _weights out.")
    paths = [source.pop("path") for source in sources]
    given = weights or options.get("prompt_weights")
    return options | {"prompt_data": paths, "prompt_weights": given, "prompt_options": sources}


def _word(key: str, value: Any) -> str:
    if isinstance(value, str | os.PathLike):
        return os.fspath(value)
    if hasattr(value, "__float__"):  # NumPy's numbers too
        return str(value)
    if isinstance(value, Mapping):
        try:
            return "".join(_bounded(json.JSONEncoder(default=os.fspath).iterencode(dict(value))))
        except (TypeError, ValueError) as error:
            raise UsageError(f"{key} must hold plain data, as JSON does: {error}. Quote a date.") from None
    raise UsageError(f"{key} holds a {type(value).__name__}. Give text, a number, a mapping, or a list of those.")


def _bounded(pieces: Iterator[str]) -> Iterator[str]:
    size = 0
    for piece in pieces:
        if (size := size + len(piece)) > _MOST_CHARACTERS:
            raise ValueError(f"it has more than {_MOST_CHARACTERS:,} characters")
        yield piece


def _read(path: str) -> dict[str, Any]:
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(_MOST_CHARACTERS + 1)
        if len(content) > _MOST_CHARACTERS:
            raise UsageError(f"It has more than {_MOST_CHARACTERS:,} bytes. Name a YAML file of flags.")
        options = _options_in(yaml.SafeLoader(content))
    except (OSError, yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"Cannot read it: {error}".replace('"<byte string>"', path)) from None
    if (version := options.pop("format_version", _FORMAT_VERSION)) not in (_FORMAT_VERSION, str(_FORMAT_VERSION)):
        raise UsageError(f"It has format {version}, and this release reads format {_FORMAT_VERSION}. Upgrade slime.")
    return options


def _options_in(loader: yaml.SafeLoader) -> dict[str, Any]:
    root = loader.get_single_node()
    if not isinstance(root, yaml.MappingNode) or not all(isinstance(key, yaml.ScalarNode) for key, _ in root.value):
        raise UsageError("It must hold `name: value` lines at its top level, such as `lr: 1e-6`.")

    def value_of(node: yaml.Node, may_be_switch: bool) -> Any:
        """Keep a value as it is written. YAML would read `off` as false, `010` as 8 and `1.10` as 1.1."""
        is_typed = node.tag.endswith(":null") or (may_be_switch and node.tag.endswith(":bool"))
        if isinstance(node, yaml.ScalarNode) and not is_typed and node.tag in loader.yaml_constructors:
            return node.value
        return loader.construct_object(node, deep=True)

    options, lines = {}, dict[str, int]()
    for key, node in root.value:
        flag, line = _flag_of(key.value), key.start_mark.line + 1
        if flag in lines:
            raise UsageError(f"{key.value} stands twice, in lines {lines[flag]} and {line}. Keep one.")
        lines[flag] = line
        if isinstance(node, yaml.SequenceNode):
            options[key.value] = [value_of(item, False) for item in node.value]
        else:
            is_literal = str(node.value).lower() in ("true", "false") if isinstance(node, yaml.ScalarNode) else False
            options[key.value] = value_of(node, is_literal or flag not in FLAGS or _is_switch(flag))
    return options


def _yaml_value(flag: str, words: list[str]) -> Any:
    kind = FLAGS[flag].kind if flag in FLAGS else None
    is_json = kind is dict or flag == "--prompt-options"
    values = [json.loads(word) if is_json else _number_or_word(word) for word in words]
    return values if len(values) > 1 else values[0] if values else True


def _number_or_word(word: str) -> int | float | str:
    number = parse_word(word)
    return number if str(number) == word and word.lstrip("-").replace(".", "").isdigit() else word
