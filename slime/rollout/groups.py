"""Groups, which are the responses to one prompt, and the state of a round's groups."""

import copy
from dataclasses import dataclass, field
from typing import Any

from slime.core.sample import Sample

# What one generation returned, which is one trajectory.
Member = Sample | list[Sample]
Group = list[Any]  # of members

_IDS_PER_ROUND = 10**6
_OF_A_RESPONSE = """tokens response response_length reward status weight_versions weight_version_spans loss_mask
    rollout_log_probs rollout_routed_experts spec_info prefix_cache_info""".split()


@dataclass
class Round:
    """A round's progress. It outlives a failed attempt, so that the next one generates only what is missing."""

    rollout_id: int = 0
    whole: dict[int | None, Group] = field(default_factory=dict)  # scored and judged, by `group_index`
    # From a source that cannot go back: the groups that it gave, as it gave them.
    taken: list[Group] | None = None
    again: list[Group] = field(default_factory=list)  # those of them that this attempt has yet to begin
    _ids_given: int = 0

    def fill_ids(self, group: Group) -> None:
        """Give ids to samples that a plugin made without them."""
        samples = flatten(group)
        for sample in samples:  # a checkpoint may hold groups to which this round gave ids before the run ended
            if isinstance(sample.index, int) and sample.index // _IDS_PER_ROUND == self.rollout_id + 1:
                self._ids_given = max(self._ids_given, sample.index % _IDS_PER_ROUND)
        known = next((sample.group_index for sample in samples if sample.group_index is not None), None)
        group_index = self._new_id() if known is None else known
        for sample in samples:
            sample.group_index = group_index if sample.group_index is None else sample.group_index
            sample.index = self._new_id() if sample.index is None else sample.index

    def _new_id(self) -> int:
        self._ids_given += 1
        return (self.rollout_id + 1) * _IDS_PER_ROUND + self._ids_given


def flatten(nested: Any) -> list[Sample]:
    if isinstance(nested, list | tuple):
        return [sample for item in nested for sample in flatten(item)]
    return [nested]


def one_per_episode(samples: list[Sample]) -> list[Sample]:
    """Return the samples without the earlier forks of agents' episodes."""
    return [sample for sample in samples if not sample.is_earlier_fork]


def first_aborted(nested: Any) -> Sample | None:
    return next((sample for sample in flatten(nested) if sample.status is Sample.Status.ABORTED), None)


def clear_response(sample: Sample) -> None:
    blank = Sample()
    vars(sample).update({name: getattr(blank, name) for name in _OF_A_RESPONSE})


def snapshot(nested: Any) -> Any:
    """Copy each sample with its lists and dicts. A deep copy would visit every token, and a plugin's objects."""
    if isinstance(nested, list | tuple):
        return [snapshot(item) for item in nested]
    sample = copy.copy(nested)
    for name, value in vars(nested).items():
        if isinstance(value, list | dict) or name in ("spec_info", "prefix_cache_info"):
            setattr(sample, name, copy.copy(value))
    return sample


def independent_copy(nested: Any) -> Any:
    """Return a `snapshot` to generate into: a plugin may also edit what is nested in its prompt and metadata."""
    copied = snapshot(nested)
    for sample in flatten(copied):
        sample.prompt, sample.metadata = _copied(sample.prompt), _copied(sample.metadata)
    return copied


def _copied(value: Any) -> Any:
    """Copy nested lists and dicts, but not a plugin's objects in them."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return [_copied(item) for item in value] if type(value) is list else value
