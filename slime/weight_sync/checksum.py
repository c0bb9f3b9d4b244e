"""Verifies a sync from sums over the weights' 64-bit words. The sums of a shard's slices add up to the shard's."""

import hashlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from slime.core.errors import RunError

Sent = Sequence[tuple[int, str, int]]  # by one trainer rank: a shard's number, its tensor's name, its sum
Arrived = Sequence[Sequence[int]]  # in one engine rank: a shard's number, where the rank's slice starts, its sum
_WRAP = 1 << 64


def verify(version: int, trainers: Iterable[Sent], engines: Mapping[str, Sequence[Arrived]]) -> str:
    """Raise unless every engine has what was sent. Return a checksum that is independent of buckets and layouts."""
    sent: dict[int, tuple[str, int]] = {}
    for rank, shards in enumerate(trainers):
        for number, name, total in shards:
            if sent.setdefault(number, (name, total))[1] != total:
                raise RunError(
                    f"At sync {version}, {name} of trainer-{rank} differs from its copy in another trainer, so the "
                    "trainers have diverged. Resume from the last checkpoint."
                )
    for engine, ranks in engines.items():
        if wrong := _wrong_shards(sent, ranks):
            raise RunError(
                f"Sync {version} did not arrive: in {engine}, {sent[min(wrong)][0]} and {len(wrong) - 1} "
                "other shards differ from the trainers'."
            )
    tensors: Counter[str] = Counter()
    for name, total in sent.values():
        tensors[name] += total
    text = str(sorted((name, total % _WRAP) for name, total in tensors.items()))
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()


def _wrong_shards(sent: Mapping[int, tuple[str, int]], ranks: Sequence[Arrived]) -> set[int]:
    slices: dict[tuple[int, int], int] = {}
    wrong = set()
    for rank in ranks:
        for number, start, total in rank:
            if slices.setdefault((number, start), total) != total:  # ranks that replicate a slice must agree
                wrong.add(number)
    missing = {number: total for number, (_, total) in sent.items()}
    for (number, _), total in slices.items():
        missing[number] -= total
    return wrong | {number for number, rest in missing.items() if rest % _WRAP}
