"""Builds a sample's `sampling_params`, with its seed."""

import hashlib
from argparse import Namespace
from typing import Any


def sampling_params(args: Namespace, context_length: int) -> dict[str, Any]:
    return {
        "temperature": args.rollout_temperature,
        "top_p": args.rollout_top_p,
        "top_k": args.rollout_top_k,
        "max_new_tokens": args.rollout_max_response_len or context_length,
        "stop": args.rollout_stop,
        "stop_token_ids": args.rollout_stop_token_ids,
        "skip_special_tokens": args.rollout_skip_special_tokens,
        "no_stop_trim": True,
        "spaces_between_special_tokens": False,
    }


def seed_params(args: Namespace, index: int | None, evaluation: bool) -> dict[str, int]:
    """Derive a 31-bit sampling seed by a hash, so that runs with neighbouring seeds share no random numbers."""
    # Without its deterministic mode, SGLang ignores a seed or dies of it.
    is_seeded = args.rollout_engine == "embedded" or getattr(args, "sglang_enable_deterministic_inference", False)
    if index is None or not is_seeded:
        return {}
    key = f"{args.seed} {index} eval" if evaluation else f"{args.seed} {index}"
    digest = hashlib.blake2b(key.encode(), digest_size=4).digest()
    return {"sampling_seed": int.from_bytes(digest) >> 1}
