"""What a run keeps on disk: --keep-checkpoints, an export that a kill has cut off, and the room for it all."""

import json
import re
import shutil
import zipfile
from collections import Counter
from pathlib import Path

from slime.checkpoint.export_folder import MARKER, export_path, is_foreign, remove_export
from slime.checkpoint.folder import iteration_folder, latest_iteration, own_rounds
from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.config.cadence import Cadence
from slime.core.units import format_bytes

_REMOVING = ".removing"  # the suffix of a checkpoint whose removal has begun
_CURSOR_NAME = re.compile(r"(?:global_dataset_state_dict|queue)_(\d+)\.pt")
_DTYPE_BYTES = {"bf16": 2, "fp32": 4}
_COUNTED_ROUNDS = 100_000  # --num-rollout may stand for "for ever"


def remove_old_checkpoints(config: Config, sources: ModelSources) -> list[str]:
    """Remove all but the last --keep-checkpoints rounds, if the newest is whole and exported. Return warnings.

    What another program wrote stays, and so does what the run still reads. After a kill, the next call finishes.
    """
    flags = config.checkpoint
    if not (flags.keep_checkpoints and flags.save):
        return []
    root = Path(flags.save).expanduser()
    if not isinstance(latest := latest_iteration(root), int) or (flags.save_hf and not _is_exported(config, latest)):
        return []
    # Later rounds than the tracker's are those that --ckpt-step has gone back from.
    oldest_kept = min([number for number in own_rounds(root) if number <= latest][-flags.keep_checkpoints :] or [0])
    in_use = [sources.hf_folder, sources.reference, sources.teacher, sources.draft_folder]
    in_use.append(sources.base.path if sources.base else None)
    in_use_resolved = [path.resolve() for path in in_use if path]

    def is_read(folder: Path) -> bool:
        return any(path.is_relative_to(folder.resolve()) for path in in_use_resolved)

    try:
        for number in own_rounds(root):
            if number < oldest_kept and not is_read(folder := iteration_folder(root, number)):
                folder.rename(folder.with_suffix(_REMOVING))
        for folder in root.glob(f"iter_*{_REMOVING}"):
            number = int(folder.stem.removeprefix("iter_"))
            if flags.save_hf and _is_exported(config, number) and not is_read(export_path(flags.save_hf, number)):
                remove_export(export_path(flags.save_hf, number), sources.hf_folder)
            shutil.rmtree(folder)
        _remove_companions(config, root, oldest_kept)
    except OSError as error:
        return [f"--keep-checkpoints cannot remove an old round: {error}."]
    return []


def missing_export(config: Config, sources: ModelSources) -> Path | None:
    """Return where the export of the round that the run resumes after belongs, if it is not there."""
    flags, number = config.checkpoint, sources.resumed_round
    if number is None or not (flags.save and flags.save_hf):
        return None
    if iteration_folder(Path(flags.save).expanduser(), number).resolve() != sources.policy.resolve():
        return None  # another run's checkpoint
    final = export_path(flags.save_hf, number)
    return None if _is_exported(config, number) or is_foreign(final) else final


def disk_warnings(cadence: Cadence, sources: ModelSources) -> list[str]:
    """Warn of each disk that has too little room for the checkpoints and exports of the rounds that are left."""
    config, flags = cadence.config, cadence.config.checkpoint
    if not (saves := sum(map(cadence.saves_after, cadence.rounds[:_COUNTED_ROUNDS]))):
        return []
    root = Path(str(flags.save)).expanduser()
    if flags.keep_checkpoints:  # the new one is whole before an old one goes
        saves = min(saves, max(flags.keep_checkpoints + 1 - len(own_rounds(root)), 1))
    sizes = [(root, saves * checkpoint_bytes(config, sources))]
    if sources.critic:
        critic = config.for_critic()
        sizes.append((Path(str(critic.checkpoint.save)).expanduser(), saves * checkpoint_bytes(critic, sources.critic)))
    if flags.save_hf:
        is_replaced = export_path(flags.save_hf, 0) == export_path(flags.save_hf, 1)
        export_bytes = (sources.spec.parameter_count + sources.spec.frozen_count) * (2 if config.training.bf16 else 4)
        sizes.append((export_path(flags.save_hf, 0), (min(saves, 2) if is_replaced else saves) * export_bytes))
    needed, folders = Counter[int](), dict[int, Path]()
    for path, size in sizes:
        existing = next(each for each in (path, *path.absolute().parents) if each.exists())
        needed[existing.stat().st_dev] += size
        folders.setdefault(existing.stat().st_dev, existing)
    return [
        f"The run will write about {format_bytes(size)} of checkpoints and exports on the disk of {folders[disk]}, "
        f"which has {format_bytes(free)} free. Make room, raise --save-interval, or keep fewer with --keep-checkpoints."
        for disk, size in needed.items()
        if size > (free := shutil.disk_usage(folders[disk]).free)
    ]


def checkpoint_bytes(config: Config, sources: ModelSources) -> int:
    """Return about how large one model's checkpoint is. A bf16 weight and its remainder make one float32."""
    optimizer, spec, item_bytes = config.optimizer, sources.spec, 2 if config.training.bf16 else 4
    parameters = sum(spec.count_trained(spec.unsharded))
    frozen = 0 if spec.lora else sum(spec.count_frozen(spec.unsharded)) * item_bytes
    if sources.draft and config.draft.train_draft:
        parameters += sources.draft.parameter_count
    if config.checkpoint.no_save_optim:
        return frozen + parameters * item_bytes
    moment_bytes = _DTYPE_BYTES[optimizer.exp_avg_dtype] + _DTYPE_BYTES[optimizer.exp_avg_sq_dtype]
    return frozen + parameters * (4 + moment_bytes)


def _is_exported(config: Config, number: int) -> bool:
    marker = export_path(str(config.checkpoint.save_hf), number) / MARKER
    try:
        return json.loads(marker.read_bytes())["checkpoint"] == iteration_folder(Path(), number).name
    except (OSError, ValueError, LookupError, TypeError):
        return False


def _remove_companions(config: Config, root: Path, oldest_kept: int) -> None:
    """Remove the cursors and critics of old rounds that have no checkpoint, be it removed or never finished."""

    def is_orphan(number: int) -> bool:
        return number < oldest_kept and not iteration_folder(root, number).exists()

    for path in root.glob("rollout/*.pt"):
        if (name := _CURSOR_NAME.fullmatch(path.name)) and is_orphan(int(name[1])) and _is_versioned(path):
            path.unlink()
    if config.algorithm.has_critic:
        critic = Path(str(config.for_critic().checkpoint.save)).expanduser()
        for number in filter(is_orphan, own_rounds(critic)):
            iteration_folder(critic, number).rename(iteration_folder(critic, number).with_suffix(_REMOVING))
        for folder in critic.glob(f"iter_*{_REMOVING}"):
            shutil.rmtree(folder)


def _is_versioned(path: Path) -> bool:
    """Return whether a `torch.save` file has our format's version, which THUDM/slime's and a plugin's lack."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(b"format_version" in archive.read(name) for name in archive.namelist() if name.endswith("data.pkl"))
