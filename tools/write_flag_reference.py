"""Remakes docs/flags.md and slime/config/options.py from the config. usage: python tools/write_flag_reference.py"""

import re
import sys
import types
import typing
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "flags.md"
OPTIONS = ROOT / "slime" / "config" / "options.py"
_OPTIONS_HEAD = '''\
"""The keywords of `slime.train`, for type checkers. Made by tools/write_flag_reference.py."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Required, TypedDict

Text = str | PathLike[str]
Plugin = str | Callable[..., Any]
'''
_INTRODUCTION = """\
# Flags

The flags of `slime train`, `train-async` and `plan`. `slime train --help WORD` shows those that mention a word.
[Running](running.md#flags) has the rules. The flags that are [refused](#flags-that-are-refused) stand at the end.

`python tools/write_flag_reference.py` makes this page from `slime/config/`."""


def flag_reference() -> str:
    from slime.config import support
    from slime.config.help import flag_groups
    from slime.config.refusals import REFUSALS

    lines = [_INTRODUCTION]
    for group in flag_groups():
        lines += ["", f"## {group.title}", ""]
        lines += [_as_markdown(f"{group.remark[0].upper()}{group.remark[1:]}."), ""] if group.remark else []
        lines += ["| Flag | Meaning |", "|---|---|"]
        lines += [f"| `{entry.usage}` | {_as_markdown(entry.description)} |" for entry in group.entries]
    accepted = {
        "Accepted at this value only": [f"{flag} {value}" for flag, value in support.FIXED.items()],
        "Always on": support.ALWAYS_ON,
        "Hints, which get a notice that they have no effect": support.HINTS,
    }
    lines += ["", "## Flags of THUDM/slime and Megatron that change nothing", "", "| Kind | Flags |", "|---|---|"]
    lines += [f"| {kind} | {', '.join(f'`{flag}`' for flag in flags)} |" for kind, flags in accepted.items()]
    lines += ["", "## Flags that are refused", "", "| Flags | Not built | Instead |", "|---|---|---|"]
    for flags, feature, instead, _ in REFUSALS:
        cells = ", ".join(flags.split()), feature[0].upper() + feature[1:], instead
        lines.append(f"| {' | '.join(map(_as_markdown, cells))} |")
    return "\n".join(lines) + "\n"


def typed_options() -> str:
    from slime.config.flags import FLAGS
    from slime.config.mix import SOURCE_OPTIONS
    from slime.config.sections import SECTION_OF, SECTIONS

    hints = {}
    for spelling, flag in FLAGS.items():
        name, section = flag.field_name, SECTION_OF[flag.field_name]
        is_plugin = name.endswith("_path") and name != "custom_config_path"
        is_plugin &= section.endswith("_plugins") or name.endswith(("_function_path", "_rm_path", "_write_path"))
        hint = _hint(SECTIONS[section].model_fields[name].annotation, "Plugin" if is_plugin else "Text")
        hints[name] = hints[spelling[2:].replace("-", "_")] = hint
    source = {"path": "Required[Text]", "name": "str", "weight": "float"} | {key: hints[key] for key in SOURCE_OPTIONS}
    hints |= {"prompt_data": "Text | Source | Sequence[Text | Source] | None", "is_async": "bool"}
    hints |= {"config": "Text | Sequence[Text] | None", "flags": "str | Sequence[str] | None"}
    text = _OPTIONS_HEAD
    for title, fields in ("Source", source), ("Options", hints):
        text += f"\n\nclass {title}(TypedDict, total=False):\n"
        for name, hint in sorted(fields.items()):
            line = f"    {name}: {hint}"
            wrapped = line.replace("[", "[\n        ", 1).replace("]", "\n    ]", 1)  # as ruff would
            text += (line if len(line) <= 120 else wrapped) + "\n"
    return text


def _hint(annotation: typing.Any, text: str) -> str:
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return " | ".join(_hint(argument, text) for argument in arguments)
    if origin is typing.Annotated:
        return _hint(arguments[0], text)
    if origin is typing.Literal:
        return f"Literal{list(arguments)}".replace("'", '"')
    if origin is list:
        return f"Sequence[{_hint(arguments[0], text)}]"
    if origin is dict:
        return "Mapping[str, Any]"
    return {str: text, type(None): "None"}.get(annotation) or annotation.__name__


def _as_markdown(text: str) -> str:
    return re.sub(r"--\w[\w-]*|\*\*kwargs|\$\w+|@\[a:b\]", r"`\g<0>`", text).replace("|", r"\|")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))  # the page is about this checkout, whatever is installed
    PAGE.write_text(flag_reference())
    OPTIONS.write_text(typed_options())
    print(f"Wrote {PAGE} and {OPTIONS}")
