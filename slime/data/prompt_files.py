"""Reads the rows of a prompt file or a dataset, one at a time."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.data.prompt_csv import csv_rows
from slime.data.prompt_datasets import dataset_name, open_dataset
from slime.data.prompt_json import json_rows
from slime.data.prompt_text import Rows, selected

_SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet")
_BATCH_ROWS = 1024
_SELECTION = re.compile(r"\s*(-?\d+)?\s*:\s*(-?\d+)?\s*\]")


def read_rows(data: DataConfig) -> Rows:
    path, selection = split_selection(str(data.prompt_data))
    if path.is_file():
        yield from _file_rows(path, selection, data)
        return
    name = dataset_name(path)
    if not name or (path.suffix.lower() in _SUFFIXES and not path.is_dir()):
        raise UsageError(f"The prompt file {path.absolute()} does not exist. Name a file, a folder or a dataset.")
    found = open_dataset(name, _SUFFIXES)
    if isinstance(found, list):
        yield from selected(lambda: (row for file in found for row in _file_rows(file, slice(None), data)), selection)
    else:
        yield from _arrow_rows(str(path), found.to_batches(max_chunksize=_BATCH_ROWS), found.num_rows, selection)


def _file_rows(path: Path, selection: slice, data: DataConfig) -> Rows:
    try:
        match path.suffix.lower():
            case ".jsonl" | ".json" | ".ndjson":
                yield from json_rows(path, selection)
            case ".csv" | ".tsv":
                yield from csv_rows(path, selection, data)
            case ".parquet":
                yield from _parquet_rows(path, selection)
            case _:
                raise UsageError(
                    f"The prompt file {path} is of an unknown kind. Save it as .csv, .tsv, .json, .jsonl or .parquet."
                )
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read the prompt file {path}: {error}. Check it, or write it again.") from None


def split_selection(prompt_data: str) -> tuple[Path, slice]:
    name, marker, suffix = prompt_data.rpartition("@[")
    if not marker or Path(prompt_data).exists():
        return Path(prompt_data).expanduser(), slice(None)
    match = _SELECTION.fullmatch(suffix)
    if match is None:
        raise UsageError(f"Cannot read the selection @[{suffix} of {name}. Write it as @[0:100] or @[-100:].")
    start, stop = (None if bound is None else int(bound) for bound in match.groups())
    return Path(name).expanduser(), slice(start, stop)


def folder_of(prompt_data: str) -> Path:
    """Return the folder from which a row's relative paths start: a dataset's own, or that of the file."""
    path = split_selection(prompt_data)[0]
    name = None if path.is_file() else dataset_name(path)
    return (Path(name.location) if name else path.parent).absolute()


def _parquet_rows(path: Path, selection: slice) -> Rows:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            batches = file.iter_batches(batch_size=_BATCH_ROWS, use_threads=False)
            yield from _arrow_rows(str(path), batches, file.metadata.num_rows, selection)
    except pyarrow.ArrowException as error:
        raise UsageError(f"Cannot read {path} as Parquet: {error} Write or download it again.") from None
    pyarrow.default_memory_pool().release_unused()


def _arrow_rows(origin: str, batches: Iterable[Any], count: int, selection: slice) -> Rows:
    start, stop, _ = selection.indices(count)
    first = 0
    for batch in batches:
        skipped = max(start - first, 0)
        rows = _with_short_floats(batch[skipped : max(stop - first, skipped)]).to_pylist(maps_as_pydicts="strict")
        for number, row in enumerate(rows, first + skipped + 1):
            yield f"{origin}, row {number}", {name: _without_null_fields(cell) for name, cell in row.items()}
        first += len(batch)
        if first >= stop:
            break


def _with_short_floats(batch: Any) -> Any:
    """Widen 32-bit floats by way of their text, so that a label 0.1 does not become 0.10000000149011612."""
    import pyarrow

    def retyped(kind: Any, new: Any) -> Any:
        if pyarrow.types.is_struct(kind):
            return pyarrow.struct([field.with_type(retyped(field.type, new)) for field in kind])
        if pyarrow.types.is_list(kind):
            return pyarrow.list_(kind.value_field.with_type(retyped(kind.value_type, new)))
        return new if pyarrow.types.is_float32(kind) else kind

    row = pyarrow.struct(batch.schema)
    for new in pyarrow.string(), pyarrow.float64():
        batch = batch.cast(pyarrow.schema(retyped(row, new)))
    return batch


def _without_null_fields(cell: Any, in_list: bool = False) -> Any:
    """Drop the null fields that Parquet adds to messages and tools, since a chat template would print them."""
    if isinstance(cell, list):
        return [_without_null_fields(item, in_list=True) for item in cell]
    if not isinstance(cell, dict):
        return cell
    kept = [(name, value) for name, value in cell.items() if value is not None or not in_list]
    content = {"content": None} if "role" in cell and "content" in cell else {}
    return content | {name: _without_null_fields(value, in_list) for name, value in kept}
