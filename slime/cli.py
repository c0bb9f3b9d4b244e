"""The `slime` command, and the exit codes of every entry point."""

import errno
import importlib
import os
import signal
import sys
from typing import NoReturn, TextIO

from slime import __version__
from slime.core.errors import RunError, UsageError
from slime.core.preemption import interrupt_on_signals
from slime.observability.plain_text import printable

_COMMANDS = {
    "train": "Train a model.",
    "train-async": "Train a model, generating the next round meanwhile.",
    "plan": "Say whether a job fits in memory, or search for a layout that does.",
    "report": "Make one HTML page of a run.",
    "doctor": "Try what a run needs, on this machine or on a cluster.",
    "selftest": "Check parity, weight sync and memory on 2 to 8 GPUs.",
    "convert-hf-to-torch-dist": "Convert a Hugging Face model to Megatron's format.",
    "convert-torch-dist-to-hf": "Convert a checkpoint to a Hugging Face model.",
    "train-eagle3-draft": "Warm up a draft on rollouts or a text.",
    "make-random-checkpoint": "Write a model with random weights.",
}


def main() -> NoReturn:
    command, *argv = sys.argv[1:] or [""]
    if command in _COMMANDS:
        run_tool(command.replace("-", "_"), argv)
    if command == "--version":
        print(f"slime {__version__}")
        sys.exit(0)
    asked = command in ("--help", "-h")
    lines = ["usage: slime COMMAND [--help]", *(f"  {name:<26}{text}" for name, text in _COMMANDS.items())]
    if command and not asked:
        lines.insert(0, f"error: there is no command '{command}'.")
    print(*lines, sep="\n", file=sys.stdout if asked else sys.stderr)
    sys.exit(0 if asked else 2)


def run_tool(name: str, argv: list[str] | None = None, errors: TextIO | None = None) -> NoReturn:
    """Run the command's `main`, print any error, and exit with the matching code."""
    interrupt_on_signals()
    errors = errors or sys.stderr
    try:
        code = importlib.import_module(f"slime.commands.{name}").main(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except BrokenPipeError:  # as in `slime train --help | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more as it exits
        code = 128 + signal.SIGPIPE
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        lines = [f"error: {error}. Make room on that disk.", *getattr(error, "__notes__", [])]
        print(printable("\n".join(lines)), file=errors)
        code = 1
    except (UsageError, RunError) as error:
        print(printable(f"error: {error}"), file=errors)
        code = 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt as interruption:
        print(printable(f"Interrupted. {interruption}".strip()), file=errors)
        code = 130
    sys.exit(code)
