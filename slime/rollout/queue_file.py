"""The queue of a continuous rollout in a checkpoint: the groups that the cursor has passed and no round has trained."""

import functools
from dataclasses import dataclass
from pathlib import Path

from slime.data.versioned_files import load_versioned, save_versioned
from slime.rollout.dumps import from_entries, losses, to_entries
from slime.rollout.groups import Group, flatten


@dataclass(frozen=True)
class QueueEntry:
    prompts: Group  # as the data source gave them
    version: int = 0  # of the weights that it was admitted under
    finished: Group | None = None

    @functools.cached_property
    def tokens(self) -> int:
        return sum(len(sample.tokens) for sample in flatten(self.finished or []))


def save_queue(folder: str, rollout_id: int, entries: list[QueueEntry]) -> list[str]:
    """Write the entries beside the cursor, and return warnings. An empty queue needs no file."""
    path, foreign = _path(folder, rollout_id), set[str]()
    if not entries and not path.exists():  # else an earlier run has saved this round too
        return []
    groups = [
        {
            "prompts": to_entries(entry.prompts, foreign),
            "weight_version": entry.version,
            "finished": to_entries(entry.finished or [], foreign),
        }
        for entry in entries
    ]
    save_versioned(path, {"groups": groups})
    return losses("The checkpoint", foreign)


def load_queue(folder: str, rollout_id: int) -> list[QueueEntry]:
    if not (path := _path(folder, rollout_id)).exists():
        return []
    return [
        QueueEntry(
            from_entries(item["prompts"], str(path)),
            item["weight_version"],
            from_entries(item["finished"], str(path)) or None,
        )
        for item in load_versioned(path, "rollout queue", ("groups",))["groups"]
    ]


def _path(folder: str, rollout_id: int) -> Path:
    return Path(folder).expanduser() / "rollout" / f"queue_{rollout_id}.pt"
