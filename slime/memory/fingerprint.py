"""Checksums of tensors' bits, computed where the tensors are. They catch accidents, not forgery."""

import itertools
from collections.abc import Sequence

import torch

_CHUNK_WORDS = 1 << 22


def word_sums(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return the sum of each tensor's words, which ignores their order. It reads each once, without a copy."""
    by_device = itertools.groupby(tensors, lambda tensor: tensor.device)
    return [total for _, run in by_device for total in torch.stack([word_sum(each) for each in run]).tolist()]


def word_sum(tensor: torch.Tensor) -> torch.Tensor:
    return _words(tensor).sum()


def ordered_fingerprints(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Return a checksum of each tensor that weights each word by its position, so that a swap shows too."""
    return [_ordered_fingerprint(_words(tensor.reshape(-1))) for tensor in tensors]


def _ordered_fingerprint(words: torch.Tensor) -> int:
    total = torch.zeros((), dtype=torch.int64, device=words.device)
    for start in range(0, len(words), _CHUNK_WORDS):
        chunk = words[start : start + _CHUNK_WORDS]
        odd_weights = torch.arange(2 * start + 1, 2 * (start + len(chunk)), 2, device=words.device)
        total += odd_weights.mul_(chunk).sum()
    return int(total)


def _words(tensor: torch.Tensor) -> torch.Tensor:
    """View a tensor as int64 if its rows allow, else as bytes. Sums of int64 wrap around, and need no widened copy."""
    row_bytes = tensor.shape[-1] * tensor.element_size()
    return tensor.view(torch.uint8 if row_bytes % 8 else torch.int64)
