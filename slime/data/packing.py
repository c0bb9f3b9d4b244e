"""Packs the samples of a micro-batch into one sequence. A prompt that several of them share is in it once."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from slime.config.layout import Shard
from slime.core.units import round_up
from slime.data.image_batches import PackedImages, SampleImages, pack_images

_UNSHARDED = Shard()


@dataclass(frozen=True)
class Sequences:
    """What packing needs to know of a shard's samples."""

    tokens: Sequence[torch.Tensor]
    loss_masks: Sequence[torch.Tensor]
    groups: Sequence[Hashable]
    experts: Sequence[torch.Tensor] | None = None  # to replay, for each token but the last
    images: Sequence[SampleImages] | None = None

    def prompt_length(self, sample: int) -> int:
        return len(self.tokens[sample]) - len(self.loss_masks[sample])

    def share_prompt(self, first: int, second: int) -> bool:
        length = self.prompt_length(first)
        if self.images and self.images[first].before(length) != self.images[second].before(length):
            return False
        columns = [self.tokens] if self.experts is None else [self.tokens, self.experts]
        return length == self.prompt_length(second) and all(
            torch.equal(column[first][: length - 1], column[second][: length - 1]) for column in columns
        )


class Segment(NamedTuple):
    """A sample, a shared prompt or a response to one, as it is before context parallelism cuts it."""

    sample: int
    positions: range  # in that sample
    rows: range  # in the packed sequence as it would be on one rank
    context: range  # the rows of a shared prompt


@dataclass(frozen=True)
class PackedSequence:
    """One rank's tokens of a micro-batch, in segments. A segment attends to the `key_rows` that end with its own.

    A row is a token's index. Under context parallelism, `key_rows` index the ranks' sequences, concatenated.
    """

    samples: list[int]  # in the order of their responses
    sample_lengths: list[int]
    response_tokens: int  # of all those samples, on all ranks
    tokens: torch.Tensor
    positions: torch.Tensor
    experts: torch.Tensor | None
    query_lengths: list[int]
    key_lengths: list[int]
    key_rows: torch.Tensor | None  # None if each segment sees only itself
    trained: torch.Tensor  # which of the samples' response tokens the loss needs of this rank
    trained_rows: torch.Tensor  # the row that predicts each of those
    targets: torch.Tensor
    segments: list[Segment]
    places: torch.Tensor  # on the host: where each of the segments' rows is in the ranks' sequences, concatenated
    images: PackedImages | None = None

    @property
    def rope_positions(self) -> torch.Tensor:
        return self.images.rope_positions if self.images else self.positions


def pack(
    sequences: Sequences, samples: Sequence[int], context: Shard = _UNSHARDED, multiple: int = 1
) -> PackedSequence:
    """Pack `samples` for one context-parallel rank. All ranks get the same length, which `multiple` divides."""
    segments, responses = _segments(sequences, samples)
    device, order = sequences.tokens[samples[0]].device, list(responses)
    rank_slices = [_rank_slices(segments, Shard(rank, context.count)) for rank in range(context.count)]
    rows = [_joined(span for _, span in slices) for slices in rank_slices]
    length = round_up(max(map(len, rows)), multiple)
    place = torch.empty(segments[-1].rows.stop, dtype=torch.int64)
    for rank, own in enumerate(rows):
        place[own] = rank * length + torch.arange(len(own))

    slices, own, first = rank_slices[context.index], rows[context.index], context.index * length
    query_lengths = [len(span) for _, span in slices]
    keys = [place[_joined([segment.context, range(segment.rows.start, span.stop)])] for segment, span in slices]
    if padding := length - len(own):  # copies of the first token, which see only each other
        query_lengths.append(padding)
        keys.append(torch.arange(first + len(own), first + length))
    own, images = torch.cat([own, own.new_zeros(padding)]), None
    if sequences.images:
        images = pack_images([(sequences.images[item.sample], item.positions) for item in segments], own, device)
    own, key_lengths = own.to(device), list(map(len, keys))

    def column(values: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([values[item.sample][item.positions.start : item.positions.stop] for item in segments])[own]

    predicting = (place[_joined(responses.values())] - first).to(device)
    masks = torch.cat([sequences.loss_masks[sample] for sample in order])
    trained = ((masks != 0) & (predicting >= 0) & (predicting < length)).nonzero().squeeze(1)
    return PackedSequence(
        samples=order,
        sample_lengths=[len(sequences.tokens[sample]) for sample in order],
        response_tokens=len(masks),
        tokens=column(sequences.tokens),
        positions=_joined(segment.positions for segment in segments).to(device)[own],
        experts=None if sequences.experts is None else column(sequences.experts),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        key_rows=None if key_lengths == query_lengths and context.count == 1 else torch.cat(keys).to(device),
        trained=trained,
        trained_rows=predicting[trained],
        targets=torch.cat([sequences.tokens[sample][sequences.prompt_length(sample) :] for sample in order])[trained],
        segments=segments,
        places=place,
        images=images,
    )


def rows_of_samples(packed: PackedSequence) -> dict[int, torch.Tensor]:
    """Return the row of each position of each sample, in the context-parallel ranks' sequences, concatenated."""
    # A shared prompt comes before the response of its sample, which then takes its place here.
    return {item.sample: packed.places[_joined([item.context, item.rows])] for item in packed.segments}


def _segments(sequences: Sequences, samples: Sequence[int]) -> tuple[list[Segment], dict[int, range]]:
    """Return the segments of the packed sequence, and the rows that predict each sample's response."""
    segments: list[Segment] = []
    responses = {}

    def add(sample: int, stop: int, context: range) -> range:
        row = segments[-1].rows.stop if segments else 0
        segments.append(Segment(sample, range(len(context), stop), range(row, row + stop - len(context)), context))
        return segments[-1].rows

    for group in _prompt_groups(sequences, samples):
        # The prompt's last token stays with each response, whose first token it predicts.
        shared = sequences.prompt_length(group[0]) - 1
        context = add(group[0], shared, range(0)) if len(group) > 1 and shared else range(0)
        for sample in group:
            responses[sample] = add(sample, len(sequences.tokens[sample]) - 1, context)[shared - len(context) :]
    return segments, responses


def _prompt_groups(sequences: Sequences, samples: Sequence[int]) -> list[list[int]]:
    """Group the samples by prompt. A plugin may give the samples of one rollout group different prompts."""
    by_group: dict[Hashable, list[list[int]]] = {}
    for sample in samples:
        groups = by_group.setdefault(sequences.groups[sample], [])
        group = next((group for group in groups if sequences.share_prompt(group[0], sample)), None)
        if group is None:
            groups.append([sample])
        else:
            group.append(sample)
    return [group for groups in by_group.values() for group in groups]


def _rank_slices(segments: Sequence[Segment], context: Shard) -> list[tuple[Segment, range]]:
    """Return a rank's slices of each segment: an early and a late one, so that all ranks attend to as many keys."""
    count = 2 * context.count
    shards = [Shard(context.index, count), Shard(count - 1 - context.index, count)] if context.count > 1 else [context]
    spans = ((segment, shard.of(len(segment.rows))) for segment in segments for shard in shards)
    return [(segment, segment.rows[span.start : span.stop]) for segment, span in spans if span]


def _joined(ranges: Iterable[range]) -> torch.Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in (range(0), *ranges)])
