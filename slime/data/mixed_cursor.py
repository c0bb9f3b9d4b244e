"""The data cursor of a run with several sources."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from slime.core.sample import SOURCE_NAME, Sample
from slime.data.cursor import Cursor, Position, PromptCursor


@dataclass
class MixedPosition(Position):
    """Its `sample_offset` and `epoch_id` count the prompts of all sources together. Only `sources` decides the next."""

    # By name: the source's `sample_offset` and `epoch_id`, its `order`, and the `credit` of prompts that it is owed.
    sources: dict[str, dict[str, Any]] = field(default_factory=dict)


class MixedCursor(Cursor):
    """Takes prompts from several cursors in turn, by smooth weighted round-robin.

    Nothing is drawn at random, so every round has each source's share. A source keeps the order and the epochs that
    it would have alone.
    """

    def __init__(self, cursors: Mapping[str, PromptCursor], weights: Sequence[float] | None) -> None:
        self._cursors = cursors
        weights = weights or [len(cursor) for cursor in cursors.values()]
        self.shares = {name: weight / sum(weights) for name, weight in zip(cursors, weights, strict=True)}
        self._credits = dict.fromkeys(cursors, 0.0)
        self._at = Position()

    def __len__(self) -> int:
        return sum(map(len, self._cursors.values()))

    @property
    def order(self) -> str:
        return f"a mix of {', '.join(self._cursors)}"

    @property
    def position(self) -> MixedPosition:
        sources = {}
        for name, cursor in self._cursors.items():
            place = {"sample_offset": cursor.position.sample_offset, "epoch_id": cursor.position.epoch_id}
            sources[name] = place | {"order": cursor.order, "credit": self._credits[name]}
        return MixedPosition(**asdict(self._at), sources=sources)

    def take(self, group_size: int) -> list[Sample]:
        at = self._at
        for name, share in self.shares.items():
            self._credits[name] += share
        name = max(self._credits, key=self._credits.__getitem__)
        self._credits[name] -= 1
        group = self._cursors[name].take(group_size)
        for index, sample in enumerate(group, at.sample_index):
            sample.group_index, sample.index = at.sample_group_index, index
            sample.metadata[SOURCE_NAME] = name
        at.sample_group_index += 1
        at.sample_index += group_size
        at.epoch_id, at.sample_offset = divmod(at.sample_group_index, len(self))
        return group

    def move_to(self, position: Position) -> None:
        values = asdict(position)
        sources = values.pop("sources", {})
        self._at = Position(**values)
        for name, cursor in self._cursors.items():
            own = sources.get(name, {})
            cursor.move_to(Position(own.get("sample_offset", 0), own.get("epoch_id", 0)))
            self._credits[name] = own.get("credit", 0.0)

    def _resume(self, position: Position, saved: dict[str, Any]) -> list[str]:
        """Go on with each source that the saved run had, by its name. The file of a run without a mix has no name."""
        sources = saved.get("sources")
        if sources is None:
            alike = [name for name, cursor in self._cursors.items() if cursor.order == saved.get("order")]
            sources = {name: asdict(position) | {"order": saved["order"]} for name in alike[:1]}
        self.move_to(MixedPosition(**asdict(position), sources=sources))
        notices = [
            f"The data cursor has the source {name}, and this run does not."
            for name in sources.keys() - self._cursors.keys()
        ]
        for name, cursor in self._cursors.items():
            if name not in sources:
                notices.append(f"The data cursor has no source {name}, so that starts from its first prompt.")
            elif sources[name]["order"] != cursor.order:
                notices.append(
                    f"The data cursor has {sources[name]['order']} in the source {name}, but this run has "
                    f"{cursor.order}. Prompts may repeat or be missed."
                )
        return notices
