"""The text of --help, made from the sections."""

import textwrap
from collections.abc import Sequence

from slime.config.flags import spellings
from slime.config.sections import SECTIONS

_PLACEHOLDERS = {bool: "", int: " N", float: " X", dict: " JSON", list: " WORD..."}


def wants_help(argv: Sequence[str]) -> bool:
    return "--help" in argv or "-h" in argv


def help_text(usage: str, summary: str) -> str:
    lines = [f"usage: {usage}", "", summary]
    for section in SECTIONS.values():
        lines += ["", f"{section.__doc__}:"]
        for name, info in section.model_fields.items():
            flags = spellings(name, info)
            kind = next(iter(flags.values())).kind
            choices = _choices(info.annotation)
            value = f" {{{','.join(choices)}}}" if choices else _PLACEHOLDERS.get(kind, " TEXT")
            has_default = kind is not bool and info.default not in (None, {})
            text = f"{info.description}{f' Default: {info.default}.' * has_default}"
            lines.append(f"  {', '.join(flags)}{value}")
            lines += textwrap.wrap(text, 100, initial_indent=" " * 8, subsequent_indent=" " * 8, break_on_hyphens=False)
    return "\n".join(lines)


def _choices(annotation: object) -> list[str]:
    arguments = getattr(annotation, "__args__", ())
    return [
        word for argument in arguments for word in ([argument] if isinstance(argument, str) else _choices(argument))
    ]
