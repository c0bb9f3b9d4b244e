"""The `sampling_params` of a sample."""

import copy
import hashlib
from typing import Any

from slime.config import Config


def sampling_params(config: Config, index: int, room: int) -> dict[str, Any]:
    """`room` is the number of tokens that the context leaves after the prompt."""
    rollout = config.rollout
    params = {
        "temperature": rollout.rollout_temperature,
        "top_p": rollout.rollout_top_p,
        "top_k": rollout.rollout_top_k,
        "max_new_tokens": min(room, rollout.rollout_max_response_len or room),
        "stop": copy.copy(rollout.rollout_stop),
        "stop_token_ids": copy.copy(rollout.rollout_stop_token_ids),
        "skip_special_tokens": rollout.rollout_skip_special_tokens,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
    }
    # Without its deterministic mode, SGLang ignores a seed or dies of it.
    if config.engine.rollout_engine == "embedded" or "enable_deterministic_inference" in config.sglang_options:
        params["sampling_seed"] = sample_seed(config.training.seed, index)
    return params


def sample_seed(seed: int, index: int) -> int:
    """31 bits. A hash, so that runs with neighbouring seeds share no random numbers."""
    return int.from_bytes(hashlib.blake2b(f"{seed} {index}".encode(), digest_size=4).digest()) >> 1
