"""A round's samples in a file, for a look at them or to train on them again."""

from enum import Enum
from pathlib import Path
from typing import Any

import numpy as np
import torch

from slime.core.errors import UsageError
from slime.core.sample import Sample
from slime.data.versioned_files import load_versioned, save_versioned
from slime.rollout.validation import flaw_of

_PLAIN = frozenset({type(None), bool, int, float, str, torch.Tensor})


def save_dump(path: Path, rollout_id: int, samples: list[Sample]) -> list[str]:
    """Returns warnings."""
    foreign: set[str] = set()
    save_versioned(path, {"rollout_id": rollout_id, "samples": [_plain(item.to_dict(), foreign) for item in samples]})
    return [f"{path} holds only the text of values of these types: {', '.join(sorted(foreign))}."] if foreign else []


def load_dump(path: Path) -> list[Sample]:
    entries = load_versioned(path, "rollout dump", ("samples",))["samples"]
    try:
        samples = [Sample.from_dict(entry) for entry in entries]
    except (AttributeError, TypeError, ValueError) as error:
        raise UsageError(f"{path} holds something that is not a sample ({error}). Write the dump again.") from None
    if not samples:
        raise UsageError(f"{path} holds no samples. Write the dump again.")
    for number, sample in enumerate(samples):
        if flaw := flaw_of(sample):
            raise UsageError(f"Entry {number} of {path} cannot be trained on: {flaw}.")
    return samples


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
