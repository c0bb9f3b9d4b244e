"""Reads JSON lines and JSON documents. The content tells which it is, because the suffix often does not."""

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

_SPACE = re.compile(r"[\s\ufeff]*")
_INDEX = re.compile(r"-?\d+")
_TWO_OBJECT_LINES = re.compile(r"[\s\ufeff]*+\{[^\n]*\}[ \t]*+\n[\s\ufeff]*+\S")
_DECODER = json.JSONDecoder()


def json_rows(path: Path, selection: slice) -> Rows:
    if _is_json_lines(path):
        for number, line in selected(lambda: _filled_lines(path), selection):
            place = f"{path}, line {number}"
            yield place, _as_row(_parse_line(line, place), place)
    else:
        for place, value in selected(lambda: _Document(path).values(), selection):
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


class _Document:
    """Arrays of rows, rows in a series, or one object that is a table. Decoded row by row, to know their lines."""

    def __init__(self, path: Path) -> None:
        with open_text(path) as file:
            self._path, self._text = path, file.read()
        self._at, self._line = 0, 1
        try:
            self._text.encode()
        except UnicodeEncodeError as error:
            self._move_to(error.start)
            raise not_utf8(self._place()) from None

    def values(self) -> Iterator[tuple[str, Any]]:
        is_first = True
        while character := self._peek():
            if character == "[":
                yield from self._array()
            else:
                place = self._place()
                value, size = self._decode(place)
                if is_first and not self._peek() and (rows := _table_rows(value, place)) is not None:
                    yield from ((f"{self._path}, row {number}", row) for number, row in enumerate(rows, 1))
                elif size > MAX_ROW_CHARACTERS:
                    raise too_large(place)
                else:
                    yield place, value
            is_first = False

    def _array(self) -> Iterator[tuple[str, Any]]:
        self._at += 1
        number = 0
        while self._peek() != "]":
            number += 1
            place = f"{self._place()}, row {number}"
            value, size = self._decode(place)
            if size > MAX_ROW_CHARACTERS:
                raise too_large(place)
            yield place, value
            if (character := self._peek()) not in (",", "]"):
                cause = "a comma is missing after it" if character else "the file ends before the array's ]"
                raise UsageError(f"{place} is not valid JSON ({cause}). Mend the file, or write it again.")
            self._at += character == ","
        self._at += 1

    def _decode(self, place: str) -> tuple[Any, int]:
        start = self._at
        try:
            value, end = _DECODER.raw_decode(self._text, start)
        except json.JSONDecodeError as error:
            cause = f"{error.msg}, at line {error.lineno}, column {error.colno}"
            cause += f", before {self._text[error.pos : error.pos + 12]!r}"
        except (ValueError, RecursionError) as error:
            cause = str(error)
        else:
            self._move_to(end)
            return value, end - start
        raise UsageError(f"{place} is not valid JSON ({cause}). Mend the file, or write it again.")

    def _peek(self) -> str:
        """Moves on to the next character that is not a space. Empty at the end."""
        if space := _SPACE.match(self._text, self._at):
            self._move_to(space.end())
        return self._text[self._at : self._at + 1]

    def _move_to(self, at: int) -> None:
        self._line += self._text.count("\n", self._at, at)
        self._at = at

    def _place(self) -> str:
        return f"{self._path}, line {self._line}"


def _table_rows(table: Any, place: str) -> Iterator[Any] | None:
    """The rows of an object such as pandas writes. None if it is itself a row."""
    if not isinstance(table, dict) or not table:
        return None
    if isinstance(table.get("data"), list) and set(table) <= {"data", "schema", "columns", "index"}:
        names = table.get("columns")
        if names and not all(isinstance(row, list) and len(row) == len(names) for row in table["data"]):
            raise UsageError(f"{place}: not every row in 'data' has one value for each of 'columns'. Mend the file.")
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
