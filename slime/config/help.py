"""Describes the flags, from the sections: as data, and as the text of --help."""

import re
import shutil
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from pydantic.fields import FieldInfo

from slime.config.flags import spellings
from slime.config.sections import SECTIONS, RunConfig
from slime.core.errors import UsageError

_HELP_FLAGS = ("--help", "-h")
_PLACEHOLDERS = {bool: "", int: " N", float: " X", dict: " JSON", list: " WORD..."}
_COLUMN, _NARROWEST, _WIDEST = 42, 80, 120
_EXAMPLE = """\
A first run:
  slime train --hf-checkpoint MODEL --prompt-data FILE --input-key COLUMN \\
      --label-key COLUMN --rm-type math --colocate --num-rollout 100 \\
      --rollout-batch-size 32 --n-samples-per-prompt 8 --save DIR --load DIR

--help WORD shows only the flags that mention it, as in: --help memory"""


@dataclass(frozen=True)
class FlagEntry:
    usage: str
    description: str


@dataclass(frozen=True)
class FlagGroup:
    title: str
    remark: str
    entries: list[FlagEntry]


_OF_NO_SECTION = [
    FlagEntry("--config FILE...", "Flags as YAML. A later file wins, and the command line wins over all."),
    FlagEntry("--async", "Generate the next round while training, as train-async does."),
]


def flag_groups() -> Iterator[FlagGroup]:
    for section in SECTIONS.values():
        title, _, remark = str(section.__doc__).removesuffix(")").partition(" (")
        entries = [_entry(name, info) for name, info in section.model_fields.items()]
        yield FlagGroup(title, remark, _OF_NO_SECTION + entries if section is RunConfig else entries)


def wants_help(argv: Sequence[str]) -> bool:
    return any(flag in argv for flag in _HELP_FLAGS)


def help_text(usage: str, summary: str, argv: Sequence[str]) -> str:
    """Return the text of --help. A word after --help narrows it to the groups and flags that mention it."""
    asked_at = max(index for index, word in enumerate(argv) if word in _HELP_FLAGS)
    topic = "".join(argv[asked_at + 1 : asked_at + 2])
    topic = "" if topic.startswith("-") else topic
    mentions = re.compile(rf"\b{re.escape(topic)}", re.IGNORECASE).search
    width = min(max(shutil.get_terminal_size((_WIDEST, 0)).columns, _NARROWEST), _WIDEST)
    lines = []
    for group in flag_groups():
        entries = [each for each in group.entries if mentions(f"{group.title} {each.usage} {each.description}")]
        if entries:
            heading = f"{group.title} ({group.remark}):" if group.remark else f"{group.title}:"
            lines += ["", *textwrap.wrap(heading, width)]
            lines += [line for entry in entries for line in _two_columns(entry, width)]
    if not lines:
        raise UsageError(f"No flag mentions '{topic}'. --help alone lists them all.")
    return "\n".join([f"usage: {usage}", *([] if topic else ["", summary, "", _EXAMPLE]), *lines])


def _entry(name: str, info: FieldInfo) -> FlagEntry:
    flags = spellings(name, info)
    kind = next(iter(flags.values())).kind
    choices = _choices(info.annotation)
    value = f" {{{','.join(choices)}}}" if choices else _PLACEHOLDERS.get(kind, " TEXT")
    has_default = kind is not bool and info.default not in (None, {}, [])
    return FlagEntry(", ".join(flags) + value, f"{info.description}{f' Default: {info.default}.' * has_default}")


def _choices(annotation: object) -> list[str]:
    arguments = getattr(annotation, "__args__", ())
    return [
        word for argument in arguments for word in ([argument] if isinstance(argument, str) else _choices(argument))
    ]


def _two_columns(entry: FlagEntry, width: int) -> list[str]:
    left, indent = f"  {entry.usage}  ".ljust(_COLUMN), " " * _COLUMN
    first, *rest = textwrap.wrap(entry.description, width - _COLUMN, break_on_hyphens=False, break_long_words=False)
    start = [left + first] if len(left) == _COLUMN else [left.rstrip(), indent + first]
    return start + [indent + line for line in rest]
