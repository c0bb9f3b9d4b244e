"""Decides from word sums whether a sync has arrived. The sums of a box's cuts add up to that of the box."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from slime.core.errors import RunError

Sent = Sequence[tuple[int, str, int]]  # by one trainer: the number of a piece, its tensor's name, its sum
Arrived = Sequence[Sequence[int]]  # in one rank of an engine: the number of a piece, the rank's cut, its sum
_WRAP = 1 << 64


def prove(version: int, trainers: Iterable[Sent], engines: Mapping[str, Sequence[Arrived]]) -> str:
    """Returns a checksum of the weights, which depends on neither the buckets nor the layouts."""
    sent: dict[int, tuple[str, int]] = {}
    for rank, pieces in enumerate(trainers):
        for number, name, total in pieces:
            if sent.setdefault(number, (name, total))[1] != total:
                raise RunError(
                    f"At sync {version}, {name} of trainer-{rank} differs from its copy in another trainer, so the "
                    "trainers have diverged. Resume from the last checkpoint."
                )
    for engine, ranks in engines.items():
        if wrong := _wrong_pieces(sent, ranks):
            raise RunError(
                f"Sync {version} did not arrive: in {engine}, {sent[min(wrong)][0]} and {len(wrong) - 1} "
                "other pieces differ from the trainers'."
            )
    tensors: Counter[str] = Counter()
    for name, total in sent.values():
        tensors[name] += total
    text = str(sorted((name, total % _WRAP) for name, total in tensors.items()))
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _wrong_pieces(sent: Mapping[int, tuple[str, int]], ranks: Sequence[Arrived]) -> set[int]:
    cuts: dict[tuple[int, int], int] = {}
    wrong = {number for rank in ranks for number, cut, total in rank if cuts.setdefault((number, cut), total) != total}
    missing = {number: total for number, (_, total) in sent.items()}
    for (number, _), total in cuts.items():
        missing[number] -= total
    return wrong | {number for number, rest in missing.items() if rest % _WRAP}
