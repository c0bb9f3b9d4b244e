"""The route through files: the trainers write a Hugging Face folder, and each engine rank reads its slices of it.

Each tensor goes to one trainer by an `exchange`, and each trainer writes one file. So no two nodes write to the same
file, which a network file system would not merge.
"""

import contextlib
import os
import shutil
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open

from slime.checkpoint.hf_weights import weight_files
from slime.checkpoint.safetensors_writer import StreamedTensor, Tensors, safetensors_header, write_shard_index
from slime.core.durable_files import durable_file, sync_folder
from slime.core.errors import RunError, UsageError
from slime.weight_sync.checksum import Sent
from slime.weight_sync.colocated import on_all_ranks
from slime.weight_sync.direct_loader import StagedShard
from slime.weight_sync.exchange import Exchange, rounds_for
from slime.weight_sync.schedule import schedules_of
from slime.weight_sync.source import WeightSource


class FileWriter:
    """Writes a source's tensors as safetensors files. `write` is a collective call."""

    def __init__(self, source: WeightSource) -> None:
        self._source, size = source, dist.get_world_size()
        by_rank = _tensors_by_writer(source)
        self._files = {f"model-{rank + 1:05d}-of-{size:05d}.safetensors": own for rank, own in by_rank.items()}
        self._file = dict(zip(by_rank, self._files, strict=True)).get(source.rank)
        wants = {rank: {name: [(0, 0, each.shape[0])] for name, each in own.items()} for rank, own in by_rank.items()}
        rounds = rounds_for(source, "direct", wants)
        self._exchange = Exchange(source, "direct", rounds, wants, size)
        buckets, wanted = source.buckets["direct"], wants.get(source.rank, {})
        self._arrivals = [
            [
                shard
                for transfer in transfers
                for number in buckets[transfer.bucket].shards
                if (shard := source.shards[number]).hf_slice.name in wanted
            ]
            for transfers in schedules_of(rounds).get(source.rank, [[]] * len(rounds))
        ]

    @torch.no_grad()
    def write(self, folder: Path, describe: Callable[[Path], None] | None = None) -> Sent:
        """Write the tensors into a new `folder`, and return the sums of this rank's shards.

        On rank 0, `describe` adds the config and the tokenizer. If a rank cannot write, all ranks raise.
        """
        source, mapped = self._source, []

        def begin() -> None:
            with _as_run_error(folder):
                if not source.rank:
                    shutil.rmtree(folder, ignore_errors=True)  # left by a sync that failed

        def allocate() -> None:
            with _as_run_error(folder):
                folder.mkdir(parents=True, exist_ok=True)
                if self._file:
                    mapped.append(_MappedFile(folder / self._file, self._files[self._file]))

        def finish() -> None:
            with _as_run_error(folder):
                if mapped:
                    mapped.pop().flush()
                if not source.rank:
                    write_shard_index(folder, self._files)
                    if describe:
                        describe(folder)
                sync_folder(folder)

        source.refresh()
        on_all_ranks(begin)
        on_all_ranks(allocate)
        for _, shards in zip(self._exchange.run(dist.all_to_all_single), self._arrivals, strict=True):
            views = source.staging.views((getattr(torch, shard.dtype), shard.hf_slice.shape) for shard in shards)
            for shard, view in zip(shards, views, strict=True):
                mapped[0].tensors[shard.hf_slice.name][shard.hf_slice.slices].copy_(view)
        on_all_ranks(finish)
        return source.sums()


@contextlib.contextmanager
def file_reader(folder: Path) -> Iterator[Callable[[Sequence[StagedShard]], None]]:
    """Open a folder that `FileWriter` wrote, and yield a function that fills staged shards from it."""
    with contextlib.ExitStack() as stack:
        try:
            files = [stack.enter_context(safe_open(path, "pt")) for path in weight_files(folder)]
        except (OSError, SafetensorError, UsageError) as error:
            raise RunError(
                f"Cannot read the weights in {folder} ({type(error).__name__}). --update-weight-disk-dir must be "
                "shared by all nodes, or --custom-update-weight-post-write-path must copy the files to them."
            ) from None
        file_of = {name: file for file in files for name in file.keys()}  # noqa: SIM118, it is no dict

        def fill(shards: Sequence[StagedShard]) -> None:
            for shard in shards:
                index = tuple(slice(at, at + size) for at, size in zip(shard.offset, shard.data.shape, strict=True))
                shard.data.copy_(file_of[shard.name].get_slice(shard.name)[index])

        yield fill


class _MappedFile:
    """A safetensors file whose tensors can be filled in any order."""

    def __init__(self, path: Path, tensors: Tensors) -> None:
        header = safetensors_header(tensors)
        with durable_file(path) as file:
            file.write(header)
            # A full disk is an error here. At a write to the mapping, it would be a signal that kills the process.
            os.posix_fallocate(file.fileno(), 0, len(header) + sum(tensor.nbytes for tensor in tensors.values()))
        self._mapping = np.memmap(path, np.uint8, "r+", offset=len(header))
        flats = torch.from_numpy(self._mapping).split([tensor.nbytes for tensor in tensors.values()])
        self.tensors = {
            name: flat.view(getattr(torch, tensor.dtype)).view(tensor.shape)
            for (name, tensor), flat in zip(tensors.items(), flats, strict=True)
        }

    def flush(self) -> None:
        self._mapping.flush()


def _tensors_by_writer(source: WeightSource) -> dict[int, Tensors]:
    """Give each tensor to the rank that has the least to write so far, among those that hold a shard of it."""
    tensors: Tensors = {}
    holders: defaultdict[str, set[int]] = defaultdict(set)
    for shard in source.shards:
        tensors[shard.hf_slice.name] = StreamedTensor(shard.dtype, shard.hf_slice.whole_shape, list)
        holders[shard.hf_slice.name].update(ranks[shard.owner] for ranks in source.replicas[shard.group])
    by_rank: defaultdict[int, Tensors] = defaultdict(dict)
    loads: Counter[int] = Counter()
    # Wide dtypes come first in a file, so that each tensor is aligned.
    for name in sorted(tensors, key=lambda name: -getattr(torch, tensors[name].dtype).itemsize):
        writer = min(sorted(holders[name]), key=loads.__getitem__)
        by_rank[writer][name] = tensors[name]
        loads[writer] += tensors[name].nbytes
    return dict(sorted(by_rank.items()))


@contextlib.contextmanager
def _as_run_error(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(
            f"Cannot write the weights to {folder}: {error}. Make room there, or change --update-weight-disk-dir."
        ) from None
