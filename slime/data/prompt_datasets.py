"""Opens a Hugging Face dataset through `datasets`: by its name, from `save_to_disk`, or from a folder of shards."""

import re
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from slime.core.errors import UsageError

_PARTS = re.compile(r"(.+?)(?::([\w.-]+))?(?:@([\w.-]+))?")
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_SAVED_MARKS = ("state.json", "dataset_dict.json")


class DatasetName(NamedTuple):
    """The parts of `LOCATION:SUBSET@SPLIT`."""

    location: str
    subset: str | None
    split: str | None


def dataset_name(path: Path) -> DatasetName | None:
    """Return the dataset that a path names, or None if it is neither a folder nor like a name on the hub."""
    if path.is_dir():
        return DatasetName(str(path), None, None)
    if not (parts := _PARTS.fullmatch(str(path))):
        return None
    location = Path(parts[1])
    is_on_hub = _HUB_NAME.fullmatch(parts[1]) and not location.parent.is_dir()
    return DatasetName(*parts.groups()) if location.is_dir() or is_on_hub else None


def open_dataset(name: DatasetName, suffixes: Collection[str]) -> list[Path] | Any:
    """Return a split's files if they are local and have these suffixes, or else its Arrow table.

    Our own readers name a broken row by its line, and let rows differ in their types.
    """
    import datasets

    # These two would call other hosts than the hub, for which an offline cluster waits.
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = datasets.config.USE_PARQUET_EXPORT = False
    if not sys.stderr.isatty():
        datasets.disable_progress_bars()
    folder = Path(name.location)
    try:
        if any((folder / mark).is_file() for mark in _SAVED_MARKS):
            return _saved_table(datasets.load_from_disk(name.location), name)
        location = str(folder.absolute()) if folder.is_dir() else name.location  # `json` would name a format
        builder = datasets.load_dataset_builder(location, name.subset)
        splits = builder.config.data_files or builder.info.splits  # the second if the hub is out of reach
        if folder.is_dir():
            _check_no_shard_is_missed(Path(location), splits, suffixes)
        split = _split_of(splits, name)
        if folder.is_dir() and all(Path(file).suffix.lower() in suffixes for file in splits[split]):
            return list(map(Path, splits[split]))
        builder.download_and_prepare()
        return builder.as_dataset(split).data
    except UsageError:
        raise
    except Exception as error:  # its errors have no common base
        cause = f"{error} {error.__cause__ or ''}".strip()
        if folder.is_dir():
            raise UsageError(
                f"{folder.absolute()} is a folder that cannot be read as a dataset: {cause}\n"
                "Name a file of prompts, a folder of shards of one format, or one from save_to_disk."
            ) from None
        raise UsageError(
            f"{name.location} does not exist here, and the hub does not give it as a dataset: {cause}\n"
            "Check the name, written as owner/dataset:SUBSET@SPLIT, and the connection, or log in with `hf auth login`."
        ) from None


def _check_no_shard_is_missed(folder: Path, splits: Mapping[Any, list[str]], suffixes: Collection[str]) -> None:
    """Refuse a file that is in no split. `datasets` would pass over it, for its name or for its format."""
    if (card := folder / "README.md").is_file() and b"\nconfigs:" in card.read_bytes():  # which names the files
        return
    taken = {Path(file).resolve() for files in splits.values() for file in files}
    shard_suffixes = {*suffixes} - {".json"} | {file.suffix.lower() for file in taken}
    for file in sorted(folder.rglob("*")):
        is_hidden = any(part.startswith((".", "__")) for part in file.relative_to(folder).parts)
        if file.suffix.lower() in shard_suffixes and file.is_file() and not is_hidden and file.resolve() not in taken:
            raise UsageError(
                f"{file} is in no split of its folder, which has {', '.join(map(str, splits))}. Give all shards one "
                "format and a name such as train-0, or move this one away."
            )


def _saved_table(saved: Any, name: DatasetName) -> Any:
    has_splits = isinstance(saved, dict)
    if name.subset or (name.split and not has_splits):
        raise UsageError(f"{name.location} was saved without {'subsets' if name.subset else 'splits'}. Name it alone.")
    return (saved[_split_of(saved, name)] if has_splits else saved).data


def _split_of(splits: Collection[Any], name: DatasetName) -> str:
    known = list(map(str, splits))
    split = name.split or "train"
    if split not in known:
        raise UsageError(
            f"{name.location} has no split {split}, only {', '.join(known)}. Write {name.location}@{known[0]}."
        )
    return split
