"""Reads JSON lines and JSON documents. The content tells which it is, because the suffix often does not."""

import itertools
import json
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slime.core.errors import UsageError
from slime.data.prompt_text import (
    MAX_ROW_CHARACTERS,
    Rows,
    check_utf8,
    lines_of,
    not_utf8,
    open_text,
    selected,
    too_large,
)

_NOT_SPACE = re.compile(r"[^\s\ufeff]")
_INDEX = re.compile(r"-?\d+")
_TWO_OBJECT_LINES = re.compile(r"[\s\ufeff]*+\{[^\n]*\}[ \t]*+\n[\s\ufeff]*+\S")
_DECODER = json.JSONDecoder()


def json_rows(path: Path, selection: slice) -> Rows:
    if _is_json_lines(path):
        for number, line in selected(lambda: _filled_lines(path), selection):
            place = f"{path}, line {number}"
            yield place, _as_row(_parse_line(line, place), place)
    else:
        for place, value in selected(lambda: _document_values(path), selection):
            yield place, _as_row(value, place)


def _is_json_lines(path: Path) -> bool:
    with open_text(path) as file:
        return bool(_TWO_OBJECT_LINES.match(file.read(1 << 20)))  # longer lines are read as a document just as well


def _filled_lines(path: Path) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(lines_of(path), 1):
        if text := line.strip():
            yield number, text


def _parse_line(line: str, place: str) -> Any:
    check_utf8(line, place)
    try:
        return json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UsageError(f"{place} is not valid JSON ({cause}). Each line must hold one whole object.") from None


def _as_row(value: Any, place: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise UsageError(
            f'{place} holds {reprlib.repr(value)}, not an object. Write each row as {{"column": value, ...}}.'
        )
    return value


def _document_values(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield each row and its place, from arrays of rows, rows in a series, or one object that is a table."""
    with open_text(path) as file:
        text = file.read()
    try:
        text.encode()
    except UnicodeEncodeError as error:
        line = text.count("\n", 0, error.start) + 1
        raise not_utf8(f"{path}, line {line}") from None
    place, line, counted = str(path), 1, 0
    try:
        for start, number in _row_starts(text):
            line += text.count("\n", counted, start)
            place = f"{path}, line {line}, row {number}" if number else f"{path}, line {line}"
            value, end = _DECODER.raw_decode(text, start)
            is_whole_file = not counted and start == _skip_space(text, 0) and _skip_space(text, end) == len(text)
            counted = start
            if is_whole_file and (rows := _table_rows(value, place)) is not None:
                yield from ((f"{path}, row {index}", row) for index, row in enumerate(rows, 1))
                return
            if end - start > MAX_ROW_CHARACTERS:
                raise too_large(place)
            yield place, value
    except (ValueError, RecursionError) as error:
        cause = str(error)
        if isinstance(error, json.JSONDecodeError):
            rest = text[error.pos : error.pos + 12]
            cause = f"{error.msg}, at line {error.lineno}, column {error.colno}, "
            cause += f"before {rest!r}" if rest else "where the file ends"
        raise UsageError(f"{place} is not valid JSON ({cause}). Fix the file, or write it again.") from None


def _row_starts(text: str) -> Iterator[tuple[int, int | None]]:
    """Yield each row's offset, and its number if it is in an array. `json.loads` would not tell a row's line."""
    starts: list[int] = []

    def skip_row(text: str, start: int) -> tuple[None, int]:
        if text.startswith("]", start):  # a comma after the last row
            return None, start
        starts.append(start := _skip_space(text, start))
        return None, _DECODER.raw_decode(text, start)[1]

    at = 0
    while (at := _skip_space(text, at)) < len(text):
        if text[at] == "[":
            try:
                _, at = json.decoder.JSONArray((text, at + 1), skip_row)  # type: ignore[attr-defined]
            except (ValueError, RecursionError):
                yield from zip(starts, itertools.count(1))  # a selection may end before the fault
                raise
            yield from zip(starts, itertools.count(1))
            starts.clear()
        else:
            yield at, None
            _, at = _DECODER.raw_decode(text, at)


def _skip_space(text: str, at: int) -> int:
    found = _NOT_SPACE.search(text, at)
    return found.start() if found else len(text)


def _table_rows(table: Any, place: str) -> Iterator[Any] | None:
    """Return the rows of an object such as pandas writes, or None if the object is itself a row."""
    if not isinstance(table, dict) or not table:
        return None
    if isinstance(table.get("data"), list) and set(table) <= {"data", "schema", "columns", "index"}:
        names = table.get("columns")
        if names and not all(isinstance(row, list) and len(row) == len(names) for row in table["data"]):
            raise UsageError(f"{place}: not every row in 'data' has one value for each of 'columns'. Fix the file.")
        return (dict(zip(names, row, strict=True)) if names else row for row in table["data"])
    cells = list(table.values())
    if all(isinstance(cell, dict) for cell in cells):
        if all(map(_INDEX.fullmatch, table)):
            return iter(cells)
        labels = dict.fromkeys(label for cell in cells for label in cell)
        if all(map(_INDEX.fullmatch, labels)):
            return ({name: cell[label] for name, cell in table.items() if label in cell} for label in labels)
    if all(isinstance(cell, list) and not (cell and _is_turn(cell[0])) for cell in cells):
        if len(cells) == 1 and all(isinstance(row, dict) for row in cells[0]):
            return iter(cells[0])
        if len(set(map(len, cells))) > 1:
            lengths = ", ".join(f"'{name}' has {len(cell)}" for name, cell in table.items())
            raise UsageError(f"{place}: the columns differ in length ({lengths}). Give each one value for each row.")
        return (dict(zip(table, row, strict=True)) for row in zip(*cells, strict=True))
    return None


def _is_turn(value: Any) -> bool:
    return isinstance(value, dict) and "role" in value
