"""The folders and small files of a Megatron checkpoint. Needs no torch."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from slime.core.durable_files import discard, make_folder, replace_folder, replacing, write_durably
from slime.core.errors import UsageError

FORMAT_VERSION = 1
RELEASE = "release"
_TRACKER = "latest_checkpointed_iteration.txt"
_MANIFEST = "slime.json"


@dataclass(frozen=True)
class Manifest:
    dtype: str
    optimizer_steps: int | None = None  # None if the optimizer was not saved
    trainers: int | None = None  # how many saved their generators
    vocab_size: int | None = None  # without padding
    draft_steps: int | None = None  # set if the optimizer of a draft was saved
    format_version: int = FORMAT_VERSION


def latest_iteration(root: Path) -> int | str | None:
    """Return the round that the tracker names, RELEASE, or None if `root` holds no checkpoint."""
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
    """Return the folder with the tensors, given it or its root, or None if `path` is no torch_dist checkpoint."""
    if (path / ".metadata").is_file():
        return path
    if (iteration := latest_iteration(path)) is None:
        return None
    folder = iteration_folder(path, iteration)
    if not (folder / ".metadata").is_file():
        raise UsageError(f"{path / _TRACKER} names {folder}, which has no .metadata. Name a whole checkpoint in it.")
    return folder


def chosen_folder(root: Path, iteration: int, flag: str) -> Path:
    folder = iteration_folder(root, iteration)
    if not (folder / ".metadata").is_file():
        saved = ", ".join(map(str, _saved_rounds(root))) or "none"
        raise UsageError(
            f"{flag} {iteration}: {root} holds no such round. Leave it out, or name a saved one ({saved})."
        )
    return folder


def damaged(path: Path, cause: object) -> UsageError:
    """Return the error for a damaged checkpoint file. Going back loses rounds, so that is left to the user."""
    root = path.parent.parent
    earlier = [number for number in _saved_rounds(root) if iteration_folder(root, number).name < path.parent.name]
    other = f"go back with --ckpt-step {earlier[-1]}" if earlier else "use another checkpoint"
    return UsageError(f"Cannot read {path}: {cause}. Copy it again, or {other}.")


def own_rounds(root: Path) -> list[int]:
    """Return the rounds that slime has saved in `root`, in order. A link to a folder elsewhere does not count."""
    folders = ((number, iteration_folder(root, number)) for number in _saved_rounds(root))
    return [number for number, folder in folders if (folder / _MANIFEST).is_file() and not folder.is_symlink()]


def _saved_rounds(root: Path) -> list[int]:
    names = (path.parent.name.removeprefix("iter_") for path in root.glob("iter_*/.metadata"))
    return sorted(int(name) for name in names if name.isdecimal())


def read_manifest(folder: Path) -> Manifest | None:
    """Return the manifest, or None for a checkpoint that another program wrote."""
    path = folder / _MANIFEST
    if not path.is_file():
        return None
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{folder} has format {content['format_version']}, from a later slime. Upgrade slime.")
        return Manifest(**content)
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"it is damaged ({error!r})") from None


def unfinished_folder(root: Path, iteration: int | str) -> Path:
    return iteration_folder(root, iteration).with_suffix(".unfinished")


def discard_unfinished(root: Path) -> None:
    for folder in *root.glob("iter_*.unfinished"), unfinished_folder(root, RELEASE):
        discard(folder)


def begin_checkpoint(root: Path, iteration: int | str) -> None:
    discard_unfinished(root)
    make_folder(unfinished_folder(root, iteration))


def publish(root: Path, iteration: int | str, manifest: Manifest) -> None:
    """Make a written checkpoint the latest. The tracker changes last, so a crash leaves the previous one in force."""
    unfinished = unfinished_folder(root, iteration)
    write_durably(unfinished / _MANIFEST, json.dumps(asdict(manifest)).encode())
    replace_folder(unfinished, iteration_folder(root, iteration))
    set_latest_iteration(root, iteration)


def set_latest_iteration(root: Path, iteration: int | str) -> None:
    with replacing(root / _TRACKER) as file:
        file.write(str(iteration).encode())
