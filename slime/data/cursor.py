"""The data cursor: which prompts come next, saved so that a resumed run continues there."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from slime.config.sections import DataConfig
from slime.core.sample import Sample
from slime.data.prompt_rows import PromptRow
from slime.data.versioned_files import load_versioned, save_versioned

MIXED_FORMAT = 2  # which adds `sources`. A run on one source still writes format 1


@dataclass
class Position:
    """The cursor's position, under the key names of THUDM/slime's file."""

    sample_offset: int = 0  # prompts taken in this epoch
    epoch_id: int = 0
    sample_group_index: int = 0
    sample_index: int = 0


class Cursor(ABC):
    @abstractmethod
    def __len__(self) -> int:
        """Return the number of prompts in an epoch."""

    @property
    @abstractmethod
    def order(self) -> str:
        """What the order of the prompts depends on, in words. A saved position is valid only for the same."""

    @property
    @abstractmethod
    def position(self) -> Position: ...

    @abstractmethod
    def take(self, group_size: int) -> list[Sample]:
        """Advance by one prompt, and return a fresh sample for each of its responses."""

    @abstractmethod
    def move_to(self, position: Position) -> None: ...

    def save(self, folder: str, rollout_id: int, position: Position, extras: dict[str, Any]) -> None:
        """Write `position` to the cursor file, with `extras`, which must be plain data."""
        content = extras | asdict(position) | {"order": self.order}
        save_versioned(_path(folder, rollout_id), content, MIXED_FORMAT if "sources" in content else 1)

    def load(self, folder: str, rollout_id: int) -> tuple[dict[str, Any], list[str]]:
        """Return the saved state, if it was saved for these prompts, and notices for the user."""
        path = _path(folder, rollout_id)
        if not path.exists():
            return {}, [f"The data cursor {path} is missing, so the prompts start again from the first."]
        names = tuple(field.name for field in fields(Position))
        saved = load_versioned(path, "data cursor", names, MIXED_FORMAT)
        notices = self._resume(Position(**{name: saved[name] for name in names}), saved)
        return {} if notices else saved, notices

    @abstractmethod
    def _resume(self, position: Position, saved: dict[str, Any]) -> list[str]:
        """Move to a saved position, and return a notice for each way in which the prompts have changed since."""


class PromptCursor(Cursor):
    def __init__(self, rows: Sequence[PromptRow], data: DataConfig) -> None:
        self._rows, self._data = rows, data
        self.move_to(Position())

    def __len__(self) -> int:
        return len(self._rows)

    @property
    def order(self) -> str:
        order = f"shuffled with seed {self._data.rollout_seed}" if self._data.rollout_shuffle else "in file order"
        return f"{len(self._rows)} prompts {order}"

    @property
    def position(self) -> Position:
        return replace(self._at)

    def take(self, group_size: int) -> list[Sample]:
        if self._at.sample_offset >= len(self._rows):
            self.move_to(replace(self._at, sample_offset=0, epoch_id=self._at.epoch_id + 1))
        at = self._at
        row = self._rows[self._order[at.sample_offset]]
        indices = range(at.sample_index, at.sample_index + group_size)
        group = row.blank_group(at.sample_group_index, indices, self._data.apply_chat_template_kwargs)
        at.sample_offset += 1
        at.sample_group_index += 1
        at.sample_index += group_size
        return group

    def move_to(self, position: Position) -> None:
        self._at = replace(position)
        self._order: Sequence[int] = range(len(self._rows))
        if self._data.rollout_shuffle:
            self._order = order = list(self._order)
            random.Random(self._data.rollout_seed + position.epoch_id).shuffle(order)

    def _resume(self, position: Position, saved: dict[str, Any]) -> list[str]:
        for name, own in saved.get("sources", {}).items():
            if own["order"] == self.order:
                self.move_to(replace(position, sample_offset=own["sample_offset"], epoch_id=own["epoch_id"]))
                return [f"The data cursor was saved for {saved['order']}. The prompts go on where {name} was."]
        self.move_to(position)
        if (then := saved.get("order", self.order)) == self.order:
            return []
        return [
            f"The data cursor was saved for {then}, but this run has {self.order}. Prompts may repeat or be missed."
        ]


def _path(folder: str, rollout_id: int) -> Path:
    return Path(folder).expanduser() / "rollout" / f"global_dataset_state_dict_{rollout_id}.pt"
