"""The shards of a model, and the buckets in which they pass through a staging buffer. Needs no torch."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from slime.layers.weights import HfSlice
from slime.weight_sync.control import Loader

T = TypeVar("T")
ALIGNMENT = 256  # of each tensor in a staging buffer


@dataclass(frozen=True)
class Shard:
    """A slice of a Hugging Face tensor that fits a bucket. Every replica of the model has the same list of shards."""

    hf_slice: HfSlice
    dtype: str
    nbytes: int  # in the staging buffer
    group: int  # index into `WeightSource.groups`
    owner: int  # rank within that group


@dataclass(frozen=True)
class Bucket:
    """Shards of one rank that pass through the staging buffer together."""

    group: int
    owner: int
    nbytes: int
    shards: list[int]  # indices into `WeightSource.shards`
    # Buckets of one batch make whole tensors only together. The general loader takes one batch at a time.
    batch: int | None = None


def plan_buckets(shards: Sequence[Shard], buffer_bytes: int) -> dict[Loader, list[Bucket]]:
    """Return the buckets for each loader. None is larger than the largest of the direct loader's."""
    fewest = _buckets(shards, range(len(shards)), buffer_bytes)
    return {"direct": fewest, "general": _buckets_by_tensor(shards, max(bucket.nbytes for bucket in fewest))}


def _buckets(shards: Sequence[Shard], numbers: Iterable[int], limit: int) -> list[Bucket]:
    """Pack these shards into buckets, rank by rank."""
    buckets = []
    for (group, owner), own in itertools.groupby(sorted(numbers), lambda n: (shards[n].group, shards[n].owner)):
        for batch in _batches({number: shards[number].nbytes for number in own}, limit):
            buckets.append(Bucket(group, owner, sum(shards[number].nbytes for number in batch), batch))
    return buckets


def _buckets_by_tensor(shards: Sequence[Shard], limit: int) -> list[Bucket]:
    """Order the shards so that the incomplete tensors never exceed `limit`, or are just one."""
    numbers: dict[str, list[int]] = {}
    sizes: Counter[str] = Counter()
    for number, shard in enumerate(shards):
        numbers.setdefault(shard.hf_slice.name, []).append(number)
        sizes[shard.hf_slice.name] += shard.nbytes
    buckets = []
    for batch, names in enumerate(_batches(sizes, limit)):
        own = _buckets(shards, [number for name in names for number in numbers[name]], limit)
        is_split = any(len(numbers[name]) > 1 for name in names)
        buckets += [replace(bucket, batch=batch if is_split else None) for bucket in own]
    return buckets


def _batches(sizes: Mapping[T, int], limit: int) -> list[list[T]]:
    """Group consecutive keys. A group exceeds `limit` only if it has a single key."""
    batches: list[list[T]] = []
    room = 0
    for key, size in sizes.items():
        if size > room:
            batches.append([])
            room = limit
        batches[-1].append(key)
        room -= size
    return batches
