"""A round's samples in a file, for a look at them or to train on them again."""

from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slime.core.batch import COLUMNS
from slime.core.errors import UsageError
from slime.core.sample import Sample
from slime.data.versioned_files import load_versioned, save_versioned
from slime.rollout.validation import flaw_of

_PLAIN = frozenset({type(None), bool, int, float, str, torch.Tensor})


def save_dump(path: Path, rollout_id: int, samples: list[Sample]) -> list[str]:
    """Returns warnings."""
    entries, warnings = to_entries(samples, str(path))
    save_versioned(path, {"rollout_id": rollout_id, "samples": entries})
    return warnings


def load_dump(path: Path) -> list[Sample]:
    samples = from_entries(load_versioned(path, "rollout dump", ("samples",))["samples"], str(path))
    if not samples:
        raise UsageError(f"{path} holds no samples. Write the dump again.")
    return samples


def to_entries(samples: list[Sample], place: str) -> tuple[list[dict[str, Any]], list[str]]:
    """Plain data, and warnings."""
    foreign: set[str] = set()
    entries = [_plain(sample.to_dict() | _compact_routing(sample), foreign) for sample in samples]
    lost = f"{place} holds only the text of values of these types: {', '.join(sorted(foreign))}."
    return entries, [lost] if foreign else []


def from_entries(entries: list[dict[str, Any]], place: str) -> list[Sample]:
    try:
        samples = [Sample.from_dict(entry) for entry in entries]
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{place} holds something that is not a sample ({error}). Write it again.") from None
    for number, sample in enumerate(samples):
        if flaw := flaw_of(sample):
            raise UsageError(f"Entry {number} of {place} cannot be trained on: {flaw}.")
        if isinstance(sample.rollout_routed_experts, torch.Tensor):
            sample.rollout_routed_experts = sample.rollout_routed_experts.int().numpy()
    return samples


def _compact_routing(sample: Sample) -> dict[str, torch.Tensor]:
    """It is most of a sample that has it, and an expert's number mostly fits a byte."""
    if sample.rollout_routed_experts is None:
        return {}
    narrow = COLUMNS["rollout_routed_experts"].to_array(sample.rollout_routed_experts)
    return {"rollout_routed_experts": torch.tensor(narrow)}


def _plain(value: Any, foreign: set[str]) -> Any:
    """Plugins attach anything to a sample, and one such object would make the file unreadable under weights_only."""
    if type(value) in _PLAIN:
        return value
    if isinstance(value, dict):
        return {_plain(key, foreign): _plain(item, foreign) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [item if type(item) in _PLAIN else _plain(item, foreign) for item in value]
        return items if isinstance(value, list) else tuple(items)
    if isinstance(value, np.ndarray | np.generic):
        return _plain(value.tolist(), foreign)
    if isinstance(value, Enum):
        return _plain(value.value, foreign)
    foreign.add(type(value).__name__)
    return str(value)
