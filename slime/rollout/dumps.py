"""Saves and loads a round's samples, for inspection or replay."""

from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slime.core.batch import COLUMNS
from slime.core.errors import UsageError
from slime.core.sample import Sample
from slime.data.versioned_files import load_versioned, save_versioned
from slime.rollout.groups import Group
from slime.rollout.images import restore_images, stored_fields
from slime.rollout.sample_errors import is_dropped
from slime.rollout.validation import flaw_of

_PLAIN = frozenset({type(None), bool, int, float, str, torch.Tensor})


def save_dump(path: Path, rollout_id: int, samples: list[Sample]) -> list[str]:
    """Write a round's samples to a file, and return warnings."""
    foreign: set[str] = set()
    save_versioned(path, {"rollout_id": rollout_id, "samples": to_entries(samples, foreign)})
    return losses(str(path), foreign)


def load_dump(path: Path) -> list[Sample]:
    samples = from_entries(load_versioned(path, "rollout dump", ("samples",))["samples"], str(path))
    if not samples:
        raise UsageError(f"{path} holds no samples. Write the dump again.")
    for number, sample in enumerate(samples):
        if isinstance(sample, Sample) and is_dropped(sample):
            continue
        if flaw := flaw_of(sample) if isinstance(sample, Sample) else "it is not a sample":
            raise UsageError(f"Entry {number} of {path} cannot be trained on: {flaw}.")
    return samples


def pack_groups(
    metadata: dict[str, Any], partial: list[Group], prefetched: list[Group]
) -> tuple[dict[str, Any], list[str]]:
    """Convert buffered groups to plain data for the cursor file. Return that, and warnings."""
    foreign: set[str] = set()
    extras = {"partial": to_entries(partial, foreign), "prefetched": to_entries(prefetched, foreign)}
    return extras | {"metadata": _plain(metadata, foreign)}, losses("The checkpoint", foreign)


def unpack_groups(extras: dict[str, Any], place: str) -> tuple[dict[str, Any], list[Group], list[Group]]:
    partial, prefetched = (from_entries(extras.get(key, []), place) for key in ("partial", "prefetched"))
    return extras.get("metadata", {}), partial, prefetched


def to_entries(nested: Any, foreign: set[str]) -> Any:
    if isinstance(nested, Sample):
        return _plain(nested.to_dict() | _compact_routing(nested) | stored_fields(nested), foreign)
    return [to_entries(item, foreign) for item in nested]


def from_entries(nested: Any, place: str, images: dict[str, Any] | None = None) -> Any:
    images = {} if images is None else images
    if isinstance(nested, list):
        return [from_entries(item, place, images) for item in nested]
    try:
        sample = Sample.from_dict(nested)
        restore_images(sample, images)
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{place} holds something that is not a sample ({error}). Write it again.") from None
    if isinstance(sample.rollout_routed_experts, torch.Tensor):
        sample.rollout_routed_experts = sample.rollout_routed_experts.int().numpy()
    return sample


def losses(place: str, foreign: set[str]) -> list[str]:
    return [f"{place} holds only the text of values of these types: {', '.join(sorted(foreign))}."] if foreign else []


def _compact_routing(sample: Sample) -> dict[str, torch.Tensor]:
    """Store routed experts in a narrow dtype. They are most of a sample, and an id mostly fits a byte."""
    if sample.rollout_routed_experts is None:
        return {}
    experts = np.asarray(sample.rollout_routed_experts)
    is_shaped = experts.ndim == 3  # not yet, in an unfinished sample
    narrow = COLUMNS["rollout_routed_experts"].to_array(experts) if is_shaped else experts
    return {"rollout_routed_experts": torch.tensor(narrow)}


def _plain(value: Any, foreign: set[str]) -> Any:
    """Convert a value to plain data. One plugin's object would make the file unreadable under weights_only."""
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
