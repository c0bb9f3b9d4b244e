"""Seeds, saves and restores the global RNGs, which plugins may draw from: Python's, NumPy's, torch's and CUDA's."""

import json
import random
from pathlib import Path

import numpy as np
import torch

from slime.checkpoint.folder import damaged


def seed_generators(seed: int, rollout_id: int) -> None:
    mixed = random.Random(f"{seed} {rollout_id}").getrandbits(32)
    random.seed(mixed)
    np.random.seed(mixed)
    torch.manual_seed(mixed)


def generator_states(with_gpu: bool) -> bytes:
    """Return the states of the global RNGs as JSON."""
    states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False), "torch": torch.get_rng_state()}
    if with_gpu:
        states["cuda"] = torch.cuda.get_rng_state()
    return json.dumps(states, default=lambda array: array.tolist()).encode()


def set_generator_states(content: bytes, with_gpu: bool) -> None:
    states = json.loads(content)
    version, words, gaussian = states["python"]
    random.setstate((version, tuple(words), gaussian))
    np.random.set_state(states["numpy"])
    torch.set_rng_state(torch.tensor(states["torch"], dtype=torch.uint8))
    if with_gpu and "cuda" in states:
        torch.cuda.set_rng_state(torch.tensor(states["cuda"], dtype=torch.uint8))


def restore_generators(path: Path, with_gpu: bool) -> None:
    try:
        set_generator_states(path.read_bytes(), with_gpu)
    except (OSError, ValueError, LookupError, TypeError, RuntimeError) as error:
        raise damaged(path, repr(error)) from None
