"""Decoding, row limits and row selection, shared by the JSON and CSV readers."""

import ast
import itertools
import json
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO, TypeVar

from slime.core.errors import UsageError

T = TypeVar("T")
# A place such as "train.jsonl, line 7", and what is there.
Rows = Iterator[tuple[str, dict[str, Any]]]

MAX_ROW_CHARACTERS = 16_000_000
# The start of a list of messages that was saved as text.
MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from)["']\s*:""")


def too_large(place: str) -> UsageError:
    return UsageError(
        f"{place} has more than {MAX_ROW_CHARACTERS:,} characters, the limit for a row. "
        "Look for an unclosed quote or lost line ends, or keep bulky data in files that the row names."
    )


def not_utf8(place: str) -> UsageError:
    return UsageError(f"{place} is not UTF-8 text. Save the file as UTF-8.")


def open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.read(4))  # PowerShell's `>` and Excel's "Unicode Text" write UTF-16
    # Bad bytes are let through, so that the line they are on can be named.
    return path.open(encoding=encoding, errors="surrogateescape")


def lines_of(path: Path) -> Iterator[str]:
    with open_text(path) as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
            if len(line) > MAX_ROW_CHARACTERS:
                raise too_large(f"{path}, line {number}")
            yield line.lstrip("\ufeff")  # files joined with `cat` have a BOM on any line


def check_utf8(text: str, place: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise not_utf8(place) from None


def selected(read: Callable[[], Iterator[T]], selection: slice) -> Iterator[T]:
    """Return the rows of `read()` that the slice selects. A slice that counts from the end reads them twice."""
    start, stop = selection.start, selection.stop
    if min(start or 0, stop or 0) < 0:
        start, stop, _ = selection.indices(sum(1 for _ in read()))
    return itertools.islice(read(), start, stop)


def nested_value(text: str) -> Any:
    """Parse a cell that holds JSON or a Python list or dict. Return other text unchanged."""
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings(action="error"):  # an escape that Python would not have written
            return ast.literal_eval(text) if text.lstrip().startswith(("[", "{")) else text
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return text
