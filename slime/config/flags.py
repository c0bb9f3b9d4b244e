"""Turns a command line into the values of the sections. No flag goes unclaimed."""

import difflib
import json
import re
import types
import typing
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from pydantic.fields import FieldInfo

from slime.config import support
from slime.config.refusals import REFUSAL_OF
from slime.config.section import flag_name
from slime.config.sections import SECTIONS, parse_word
from slime.core.errors import UsageError

Uses = dict[str, list[str]]  # the words after each flag
CONFIG_FLAG, ASYNC_FLAG = "--config", "--async"
_SGLANG_PREFIX, _ROUTER_PREFIX = "--sglang-", "--router-"
_MULTIPLIERS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "Ki": 2**10, "Mi": 2**20, "Gi": 2**30}


@dataclass(frozen=True)
class Flag:
    """One spelling of one field."""

    field_name: str
    kind: type
    switch_value: bool = True


@dataclass
class ParsedFlags:
    values: dict[str, Any] = field(default_factory=dict)
    sglang_options: dict[str, list[str]] = field(default_factory=dict)
    router_options: dict[str, list[str]] = field(default_factory=dict)
    inert: dict[str, Any] = field(default_factory=dict)
    hints: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    uses: Uses = field(default_factory=dict)
    is_async: bool = False


def spellings(name: str, info: FieldInfo) -> dict[str, Flag]:
    annotation: Any = info.annotation
    if typing.get_origin(annotation) in (typing.Union, types.UnionType):
        annotation = typing.get_args(annotation)[0]
    kind = typing.get_origin(annotation) or annotation
    if isinstance(info.json_schema_extra, dict):
        return {str(info.json_schema_extra["flag"]): Flag(name, bool, switch_value=False)}
    flags = {flag_name(name): Flag(name, kind)}
    if name.startswith("offload_") or name == "rollout_fp8":
        flags[flag_name(f"no_{name}")] = Flag(name, bool, switch_value=False)
    return flags


FLAGS: dict[str, Flag] = {
    spelling: flag
    for section in SECTIONS.values()
    for name, info in section.model_fields.items()
    for spelling, flag in spellings(name, info).items()
}


def parse_flags(argv: Sequence[str]) -> ParsedFlags:
    """Parse a command line, and report all mistakes at once. A repeated flag keeps its last value."""
    inert = {_attribute(flag): value for flag, value in support.FIXED.items()} | support.ATTRIBUTES
    parsed = ParsedFlags(inert=inert, uses=last_uses(argv))
    problems = []
    for flag, words in parsed.uses.items():
        try:
            claim(flag, words, parsed)
        except UsageError as error:
            problems.append(str(error))
    if problems:
        raise UsageError("\n".join(problems))
    return parsed


def suggestion(word: str, known: Sequence[str], cutoff: float = 0.7) -> str:
    close = difflib.get_close_matches(word, known, n=1, cutoff=cutoff)
    return f" Did you mean {close[0]}?" if close else ""


def canonical(flag: str) -> str:
    """Return the spelling under which a flag's rules are listed. One for SGLang or its router has several."""
    if flag.startswith((_SGLANG_PREFIX, _ROUTER_PREFIX)):
        flag = flag.replace("_", "-")
    return support.SGLANG_ALIASES.get(flag, flag)


def is_flag(word: str) -> bool:
    return word.startswith("--") and word[2:3].isalpha()


def last_uses(argv: Sequence[str]) -> Uses:
    uses: Uses = {}
    words: list[str] | None = None
    for word in argv:
        if is_flag(word):
            flag, has_value, value = word.partition("=")
            flag = canonical(flag)
            earlier = uses.pop(flag, [])  # so that the later of --x and --no-x wins
            words = uses[flag] = earlier if flag in support.REPEATABLE else []
            if has_value:
                words.append(value)
        elif words is None:
            raise UsageError(f"'{word}' follows no flag. Flags begin with two dashes; see --help.")
        else:
            words.append(word)
    return uses


def _attribute(flag: str) -> str:
    return flag[2:].replace("-", "_")


def claim(flag: str, words: list[str], parsed: ParsedFlags) -> None:
    if flag in support.SGLANG_TOKEN_COUNTS:
        words = [_token_count(flag, words)]
    if flag in FLAGS:
        parsed.values[FLAGS[flag].field_name] = _value(flag, FLAGS[flag], words)
    elif flag == ASYNC_FLAG:
        parsed.is_async = _value(flag, Flag(flag, bool), words)
    elif flag == CONFIG_FLAG:  # the commands that take it have read the files by now
        raise UsageError(f"This command takes no {flag}. Give its flags on the command line.")
    elif flag in support.FIXED:
        if [parse_word(word) for word in words] != [support.FIXED[flag]]:
            raise UsageError(f"{flag} {' '.join(words)} is not supported. Use {flag} {support.FIXED[flag]}.")
    elif flag in support.ALWAYS_ON:
        parsed.inert[_attribute(flag)] = _value(flag, Flag(flag, bool), words)
    elif flag in support.HINTS:
        parsed.inert[_attribute(flag)] = parse_word(words[-1]) if words else True
        parsed.hints.append(flag)
    elif refusal := REFUSAL_OF.get(flag):
        raise UsageError(f"{flag} is refused: {refusal.feature} is not built. {refusal.instead}")
    elif flag.startswith(_SGLANG_PREFIX):
        name = _attribute(flag).removeprefix("sglang_")
        if name in support.OWNED_SGLANG_OPTIONS:
            raise UsageError(f"{flag} is set by the library: {support.OWNED_SGLANG_OPTIONS[name]}.")
        parsed.sglang_options[name] = words
    elif flag.startswith(_ROUTER_PREFIX):
        parsed.router_options[_attribute(flag).removeprefix("router_")] = words
    else:
        known = [*FLAGS, CONFIG_FLAG, *support.FIXED, *support.ALWAYS_ON, *support.HINTS, *REFUSAL_OF]
        raise UsageError(f"Unknown flag {flag}.{suggestion(flag, known) or ' See --help.'}")


def _token_count(flag: str, words: list[str]) -> str:
    """Write out a count that SGLang would read with a suffix."""
    match = re.fullmatch(r"([-+]?\d[\d_]*(?:\.\d+(?=[kMG]$))?)(\w*)", " ".join(words).strip())
    if not match or match[2] not in _MULTIPLIERS:
        raise UsageError(f"{flag} takes one count of tokens, such as 8192, 128k or 128Ki, not '{' '.join(words)}'.")
    return str(int(Decimal(match[1]) * _MULTIPLIERS[match[2]]))


def _value(spelling: str, flag: Flag, words: list[str]) -> Any:
    if flag.kind is bool:
        if words:
            raise UsageError(f"{spelling} is a switch and takes no value, but '{words[0]}' follows it.")
        return flag.switch_value
    if not words and spelling in support.VALUE_IS_OPTIONAL:
        return True
    if not words:
        raise UsageError(f"{spelling} needs a value.")
    if flag.kind is list:
        return [_json(spelling, word) for word in words] if flag.field_name == "prompt_options" else words
    if len(words) > 1:
        raise UsageError(f"{spelling} takes one value, but got {words}. Quote a value that has spaces.")
    return _json(spelling, words[0]) if flag.kind is dict else words[0]


def _json(spelling: str, word: str) -> Any:
    try:
        return json.loads(word)
    except json.JSONDecodeError as error:
        raise UsageError(f"""{spelling} takes JSON such as '{{"key": "value"}}', not '{word}': {error}.""") from None
