"""Checks the destination of a Hugging Face export, and publishes the export there. Needs no torch."""

import glob
import json
import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from slime.checkpoint.draft_folder import DRAFT_FOLDER
from slime.checkpoint.hub import BESIDE_WEIGHTS, TEMPLATE_FOLDER
from slime.core.durable_files import check_writable, discard, replace_folder, sync_folder
from slime.core.errors import UsageError

MARKER = "slime_export.json"
ADAPTER_FOLDER = "adapter"
_WEIGHTS = ("model*.safetensors", "model.safetensors.index.json")


def export_path(template: str, rollout_id: int) -> Path:
    try:
        return Path(template.format(rollout_id=rollout_id)).expanduser().resolve()
    except (LookupError, ValueError, AttributeError, TypeError):
        raise UsageError(f"--save-hf {template}: only {{rollout_id}} may stand in braces. Remove the others.") from None


def rounds_in_the_way(template: str, paths: Iterable[Path]) -> set[int]:
    """Return a superset of the rounds whose export would land on something that exists, or on one of `paths`."""
    pattern = re.sub(r"\{rollout_id[^}]*\}", "*", glob.escape(os.path.expanduser(template)))
    names = " ".join([*glob.glob(pattern), *map(str, paths)])
    return {int(digits) for digits in re.findall(r"\d+", names)}


def unfinished_export(final: Path) -> Path:
    return final.with_name(f".{final.name}.slime-unfinished")


def discard_unfinished_export(final: Path) -> None:
    discard(unfinished_export(final), final)


def check_destination(final: Path, flag: str, in_use: Iterable[Path]) -> None:
    for path in in_use:
        if path.resolve().is_relative_to(final):
            raise UsageError(f"{flag} {final} would take the place of {path}, which is in use. Name another folder.")
    if os.path.ismount(final) or final == Path.cwd():
        raise UsageError(f"{flag} {final} is a mount point or the working folder. Name a folder inside it.")
    check_writable(final, flag)
    check_writable(final.parent, flag)


def is_foreign(final: Path) -> bool:
    return final.is_dir() and any(final.iterdir()) and not (final / MARKER).is_file()


def refuse_foreign(final: Path) -> None:
    if is_foreign(final):
        raise UsageError(f"{final} holds files, and is no export of slime's. Move it away, or name another folder.")


def publish_export(final: Path, force: bool) -> None:
    """Move the finished export to `final`, keeping any other files that were put beside an earlier model."""
    unfinished = unfinished_export(final)
    if force and is_foreign(final):
        _move_into(unfinished, final)
        return
    refuse_foreign(final)
    if final.exists():
        replaced = {path.name for path in (*unfinished.iterdir(), *_weight_files(final))} | _own_adapter(final)
        shutil.copytree(
            final,
            unfinished,
            symlinks=True,
            ignore=lambda at, _: replaced if Path(at) == final else (),
            copy_function=_link,
            dirs_exist_ok=True,
        )
    replace_folder(unfinished, final)


def copied_files(origin: Path) -> list[Path]:
    """Return the files that an export copies from the original model, relative to that."""
    paths = *origin.iterdir(), *origin.glob(f"{TEMPLATE_FOLDER}/*")
    return [path.relative_to(origin) for path in paths if _is_exported(path)]


def _is_exported(path: Path) -> bool:
    """Return whether a file of the original model is a setting or a part of its tokenizer."""
    is_of_weights = path.name.endswith(".index.json") or path.name == "adapter_config.json"
    is_wanted = f"*{path.suffix}" in BESIDE_WEIGHTS or path.name.startswith("tokenizer.")  # such as tokenizer.model.v3
    return path.is_file() and is_wanted and not is_of_weights


def remove_export(final: Path, origin: Path) -> None:
    """Remove an export that was made from the folder `origin`. Files that were added to it stay, with their folder.

    The config goes first, so that half a model never loads, and the marker last, so that a kill leaves it to be found.
    """
    copied = [final / name for name in (*copied_files(origin), Path("generation_config.json"))]
    for path in final / "config.json", *_weight_files(final), *copied:
        if path.name != MARKER:  # the origin may be an export too
            path.unlink(missing_ok=True)
    for name in DRAFT_FOLDER, *_own_adapter(final):
        if (final / name).is_dir():
            shutil.rmtree(final / name)
    (final / MARKER).unlink()
    for folder in final / TEMPLATE_FOLDER, final:
        if folder.is_dir() and not any(folder.iterdir()):
            folder.rmdir()


def _move_into(unfinished: Path, final: Path) -> None:
    """Move an export into a folder. The config is removed first and added last, so a mix of models never loads."""
    for path in final / "config.json", *_weight_files(final):
        path.unlink(missing_ok=True)
    for path in sorted(unfinished.iterdir(), key=lambda path: path.name == "config.json"):
        if path.is_dir():
            shutil.copytree(path, final / path.name, copy_function=os.replace, dirs_exist_ok=True)
            path.rmdir()
        else:
            path.replace(final / path.name)
    sync_folder(final)
    unfinished.rmdir()


def _own_adapter(final: Path) -> set[str]:
    """Return the name of the adapter's folder if the export in `final` wrote one, and not a user."""
    try:
        return {ADAPTER_FOLDER} if json.loads((final / MARKER).read_bytes()).get("has_adapter") else set()
    except (OSError, ValueError, AttributeError):
        return set()


def _weight_files(folder: Path) -> list[Path]:
    return [path for pattern in _WEIGHTS for path in folder.glob(pattern)]


def _link(source: str, destination: str) -> None:
    try:
        os.link(source, destination)
    except OSError:  # not every file system has hard links
        shutil.copy2(source, destination)
