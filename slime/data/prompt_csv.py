"""Reads CSV and TSV, as spreadsheets and pandas save them. Cells stay text, except for a list of messages."""

import contextlib
import csv
import functools
import itertools
import re
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.data.prompt_text import (
    MAX_ROW_CHARACTERS,
    MESSAGES,
    Rows,
    check_utf8,
    lines_of,
    nested_value,
    selected,
    too_large,
)

_HEADER_WITHIN = 20  # rows: a title or Excel's `sep=;` may come first
_TOTAL = re.compile(
    r"\W*(?:(?:grand |sub-?)?totals?|sum|summe|gesamt(?:summe)?|totale|totaal|total général|итого|合计|总计|合計)"
    r"(?:\W+\d[\d,.]*(?: \w+)?)?\W*",
    re.IGNORECASE,
)
_DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?[\d.]+,\d+")


@dataclass(frozen=True)
class _Header:
    line: int
    names: list[str]
    delimiter: str
    padded: bool  # a space follows each delimiter


def csv_rows(path: Path, selection: slice, data: DataConfig) -> Rows:
    input_key, label_key = data.input_key, data.label_key
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    header = _find_header(path, input_key)
    if header is None:
        return
    keys = [key.partition(".")[0] for key in (input_key, label_key, data.metadata_key, data.tool_key) if key]
    spelling = {key.lower(): key for key in keys if key not in header.names}  # a header is typed by hand: `Input`
    names = [spelling.get(name.lower(), name) for name in header.names]
    if twice := next((name for name in names if name and names.count(name) > 1), None):
        raise UsageError(f"{path}, line {header.line} names the column '{twice}' twice. Rename one.")

    def body() -> Iterator[tuple[int, list[str]]]:
        records = _records(path, header.delimiter, header.padded)
        # Files joined with `cat` repeat the header.
        return ((line, cells) for line, cells in records if line > header.line and cells[: len(names)] != header.names)

    @functools.cache
    def last_line() -> int:
        return max(line for line, _ in body())

    for line, cells in selected(body, selection):
        place, text = f"{path}, line {line}", "".join(cells)
        check_utf8(text, place)
        if len(text) > MAX_ROW_CHARACTERS:
            raise too_large(place)
        row: dict[str, Any] = dict(zip(names, cells, strict=False))
        if _is_total(row.get(input_key, ""), cells) and line == last_line():
            raise UsageError(
                f"{place} looks like a row of totals, not a prompt. Remove it, or leave it out with {path.name}@[:-1]."
            )
        if len(cells) < len(names) or any(map(str.strip, cells[len(names) :])):
            raise UsageError(
                f"{place} has {len(cells)} cells, but the header has {len(names)}. Give each column a cell, "
                f"and put double quotes around one that holds {header.delimiter!r} or a line end."
            )
        if header.delimiter == ";" and _DECIMAL_COMMA.fullmatch(label := row.get(label_key or "", "").strip()):
            raise UsageError(
                f"{place}: the label {label} may be one number or two. Write 0.5 for one, or 0, 5 for two."
            )
        if MESSAGES.match(row.get(input_key, "")):
            row[input_key] = nested_value(row[input_key])
            if isinstance(row[input_key], str):
                raise UsageError(f"{place}: the messages in '{input_key}' cannot be read. Write them with json.dumps.")
        yield place, row


def _is_total(prompt: str, cells: list[str]) -> bool:
    """Return whether the prompt is a word such as "Total", or the first cell is and the prompt has no words."""
    if _TOTAL.fullmatch(prompt):
        return True
    return bool(_TOTAL.fullmatch(cells[0])) and not any(map(str.isalpha, prompt))


def _find_header(path: Path, input_key: str) -> _Header | None:
    """Find the first row that names the prompt's column, or else the first row, so that its names can be listed."""
    found: list[_Header] = []
    failures: list[UsageError] = []
    for delimiter in "\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|":
        try:
            with contextlib.closing(_records(path, delimiter, padded=False, strict=False)) as records:
                for line, cells in itertools.islice(records, _HEADER_WITHIN):
                    padded = any(cell.startswith(" ") for cell in cells[1:])
                    names = [cell.strip().strip('"') for cell in cells]
                    while names and not names[-1]:
                        names.pop()
                    found.append(_Header(line, names, delimiter, padded))
                    if {input_key.lower(), input_key.lower().partition(".")[0]} & set(map(str.lower, names)):
                        return found[-1]
        except UsageError as error:  # perhaps only with this delimiter
            failures.append(error)
    if failures and not found:
        raise failures[0]
    header = min(found, key=lambda header: (header.line, -len(header.names)), default=None)
    if header:
        check_utf8("".join(header.names), f"{path}, line {header.line}")
    return header


def _records(
    path: Path, delimiter: str, padded: bool, strict: bool = True
) -> Generator[tuple[int, list[str]], None, None]:
    """Yield each row that is not blank, with the line on which it begins."""
    reader = csv.reader(lines_of(path), delimiter=delimiter, skipinitialspace=padded, strict=strict)
    line = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{path}, line {line}") from None
        raise UsageError(
            f"{path}, line {line} is not valid CSV ({error}). "
            'A cell with a quote in it must be in quotes, with its own doubled: "She said ""no"".".'
        ) from None
