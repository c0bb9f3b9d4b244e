"""The folders and small files of a Megatron checkpoint. Needs no torch."""

import json
import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from slime.core.errors import UsageError

FORMAT_VERSION = 1
RELEASE = "release"
_TRACKER = "latest_checkpointed_iteration.txt"
_MANIFEST = "slime.json"


@dataclass(frozen=True)
class Manifest:
    dtype: str
    optimizer_steps: int | None = None  # None if the optimizer was not saved
    format_version: int = FORMAT_VERSION


def latest_iteration(root: Path) -> int | str | None:
    """A round, RELEASE, or None if `root` holds no checkpoint."""
    tracker = root / _TRACKER
    if not tracker.is_file():
        return None
    text = tracker.read_text(encoding="utf-8-sig", errors="replace").strip()
    if text != RELEASE and not text.isdecimal():
        raise UsageError(f"{tracker} holds '{text[:40]}'. Write the number of a saved round in it, or '{RELEASE}'.")
    return text if text == RELEASE else int(text)


def iteration_folder(root: Path, iteration: int | str) -> Path:
    return root / (RELEASE if iteration == RELEASE else f"iter_{iteration:07d}")


def torch_dist_folder(path: Path) -> Path | None:
    """The folder with the tensors, given it or its root. None if `path` is no torch_dist checkpoint."""
    if (path / ".metadata").is_file():
        return path
    if (iteration := latest_iteration(path)) is None:
        return None
    folder = iteration_folder(path, iteration)
    if not (folder / ".metadata").is_file():
        raise UsageError(f"{path / _TRACKER} names {folder}, which has no .metadata. Name a whole checkpoint in it.")
    return folder


def read_manifest(folder: Path) -> Manifest | None:
    """None for a checkpoint that another program wrote."""
    path = folder / _MANIFEST
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{folder} has format {content['format_version']}, from a later slime. Upgrade slime.")
        return Manifest(**content)
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(f"{path} is damaged ({error!r}). Use another checkpoint.") from None


def unfinished_folder(root: Path, iteration: int | str) -> Path:
    return iteration_folder(root, iteration).with_suffix(".unfinished")


def publish(root: Path, iteration: int | str, manifest: Manifest) -> None:
    """The tracker changes last, so a crash at any point leaves the previous checkpoint in force."""
    unfinished, final = unfinished_folder(root, iteration), iteration_folder(root, iteration)
    write_durably(unfinished / _MANIFEST, json.dumps(asdict(manifest)).encode())
    if final.exists():  # a crash came between this rename and the tracker
        shutil.rmtree(final)
    unfinished.rename(final)
    write_durably(root / f"{_TRACKER}.new", str(iteration).encode())
    os.replace(root / f"{_TRACKER}.new", root / _TRACKER)


def write_durably(path: Path, content: bytes) -> None:
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
