"""Remakes docs/flags.md from the config. usage: python tools/write_flag_reference.py"""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "flags.md"
_INTRODUCTION = """\
# Flags

The flags of `slime train`, `train-async` and `plan`. `slime train --help WORD` shows those that mention a word.
[Running](running.md#flags) has the rules, and [Migrating](migrating.md#what-is-refused) the flags that are refused.

`python tools/write_flag_reference.py` makes this page from `slime/config/`."""


def flag_reference() -> str:
    from slime.config import support
    from slime.config.help import flag_groups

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
    return "\n".join(lines) + "\n"


def _as_markdown(text: str) -> str:
    return re.sub(r"--\w[\w-]*|\*\*kwargs|\$\w+|@\[a:b\]", r"`\g<0>`", text).replace("|", r"\|")


if __name__ == "__main__":
    sys.path.insert(0, str(ROOT))  # the page is about this checkout, whatever is installed
    PAGE.write_text(flag_reference())
    print(f"Wrote {PAGE}")
