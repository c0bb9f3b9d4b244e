"""Reads the rows of a prompt file, one at a time."""

import codecs
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TextIO

from slime.core.errors import UsageError

# A place such as "train.jsonl, line 7", and what is there.
Rows = Iterator[tuple[str, dict[str, Any]]]

_SELECTION = re.compile(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*\]")


def read_rows(prompt_data: str) -> Rows:
    path, selection = split_selection(prompt_data)
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise UsageError(f"--prompt-data {path.absolute()} {problem}. Name a file of prompts.")
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise UsageError(f"--prompt-data {path} is of an unknown kind. Save it as {' or '.join(_READERS)}.")
    try:
        yield from reader(path, selection)
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read --prompt-data {path}: {error}.") from None


def split_selection(prompt_data: str) -> tuple[Path, slice]:
    name, marker, suffix = prompt_data.rpartition("@[")
    if not marker or Path(prompt_data).exists():
        return Path(prompt_data).expanduser(), slice(None)
    match = _SELECTION.fullmatch(suffix)
    if match is None:
        raise UsageError(f"Cannot read the selection @[{suffix} of --prompt-data. Write it as @[0:100] or @[-100:].")
    start, stop = (None if bound is None else int(bound) for bound in match.groups())
    return Path(name).expanduser(), slice(start, stop)


def _jsonl_rows(path: Path, selection: slice) -> Rows:
    with _open_text(path) as file:
        start, stop = selection.start, selection.stop
        if min(start or 0, stop or 0) < 0:
            start, stop, _ = selection.indices(sum(1 for _ in _filled_lines(file)))
            file.seek(0)
        for number, line in itertools.islice(_filled_lines(file), start, stop):
            place = f"{path}, line {number}"
            yield place, _parse_line(line, place)


def _open_text(path: Path) -> TextIO:
    with path.open("rb") as file:
        is_utf16 = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # as PowerShell's `>` writes
    # Bad bytes are let through, so that the line they are on can be named.
    return path.open(encoding="utf-16" if is_utf16 else "utf-8", errors="surrogateescape")


def _filled_lines(file: TextIO) -> Iterator[tuple[int, str]]:
    for number, line in enumerate(file, 1):
        if text := line.lstrip("\ufeff").strip():  # files joined with `cat` have a BOM on any line
            yield number, text


def _parse_line(line: str, place: str) -> dict[str, Any]:
    try:
        line.encode()
        row = json.loads(line)
    except UnicodeEncodeError:
        raise UsageError(f"{place} is not UTF-8 text. Save the file as UTF-8.") from None
    except ValueError as error:
        cause = f"{error.msg}, at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise UsageError(f"{place} is not valid JSON ({cause}). Each line must hold one whole object.") from None
    if not isinstance(row, dict):
        raise UsageError(f'{place} holds {line[:40]}, not an object. Write each line as {{"column": value, ...}}.')
    return row


def _parquet_rows(path: Path, selection: slice) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            start, stop, _ = selection.indices(file.metadata.num_rows)
            first = 0
            for batch in file.iter_batches(batch_size=1024, use_threads=False):
                skipped = max(start - first, 0)
                rows = batch[skipped : max(stop - first, skipped)].to_pylist(maps_as_pydicts="strict")
                for number, row in enumerate(rows, first + skipped + 1):
                    yield f"{path}, row {number}", {name: _without_null_fields(cell) for name, cell in row.items()}
                first += len(batch)
                if first >= stop:
                    break
    except pyarrow.ArrowException as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error} Write or download it again.") from None
    pyarrow.default_memory_pool().release_unused()


def _without_null_fields(cell: Any, in_list: bool = False) -> Any:
    """Parquet gives every message and tool the fields of all others, as nulls, which a template would print."""
    if isinstance(cell, list):
        return [_without_null_fields(item, in_list=True) for item in cell]
    if not isinstance(cell, dict):
        return cell
    kept = (item for item in cell.items() if item[1] is not None or not in_list or item[0] == "content")
    return {name: _without_null_fields(value, in_list) for name, value in kept}


_READERS: dict[str, Callable[[Path, slice], Rows]] = {".jsonl": _jsonl_rows, ".parquet": _parquet_rows}
