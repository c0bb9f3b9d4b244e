"""Lays the samples of a micro-batch out in one row. A prompt that several of them share is in it once."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from slime.config.layout import Shard
from slime.core.units import round_up

_UNCUT = Shard()


@dataclass(frozen=True)
class Sequences:
    """What packing needs to know of a shard's samples."""

    tokens: Sequence[torch.Tensor]
    loss_masks: Sequence[torch.Tensor]
    groups: Sequence[Hashable]
    experts: Sequence[torch.Tensor] | None = None  # to replay, for each token but the last

    def prompt_length(self, sample: int) -> int:
        return len(self.tokens[sample]) - len(self.loss_masks[sample])

    def share_prompt(self, first: int, second: int) -> bool:
        length = self.prompt_length(first)
        columns = [self.tokens] if self.experts is None else [self.tokens, self.experts]
        return length == self.prompt_length(second) and all(
            torch.equal(column[first][: length - 1], column[second][: length - 1]) for column in columns
        )


@dataclass(frozen=True)
class PackedRow:
    """One trainer's tokens, cut into segments. A segment's queries see the keys of `key_rows` that end with its own.

    Under context parallelism, `key_rows` point into the rows of all those trainers, one after another.
    """

    samples: list[int]  # in the order of their responses
    sample_lengths: list[int]
    response_tokens: int  # of all those samples, on all trainers
    tokens: torch.Tensor
    positions: torch.Tensor
    experts: torch.Tensor | None
    query_lengths: list[int]
    key_lengths: list[int]
    key_rows: torch.Tensor | None  # None if each segment sees only itself
    trained: torch.Tensor  # which of the samples' response tokens the loss needs of this trainer
    trained_rows: torch.Tensor  # the row that predicts each of those
    targets: torch.Tensor


class _Segment(NamedTuple):
    sample: int
    positions: range  # in that sample
    rows: range  # in the row as it would be on one trainer
    context: range  # the rows of a shared prompt


def pack(sequences: Sequences, samples: Sequence[int], context: Shard = _UNCUT, multiple: int = 1) -> PackedRow:
    """All trainers of a `context` get rows of one length, which `multiple` divides."""
    segments, responses = _segments(sequences, samples)
    device, order = sequences.tokens[samples[0]].device, list(responses)
    shares = [_share(segments, Shard(rank, context.count)) for rank in range(context.count)]
    rows = [_joined(piece for _, piece in share) for share in shares]
    length = round_up(max(map(len, rows)), multiple)
    place = torch.empty(segments[-1].rows.stop, dtype=torch.int64)
    for rank, own in enumerate(rows):
        place[own] = rank * length + torch.arange(len(own))

    share, own, first = shares[context.index], rows[context.index], context.index * length
    query_lengths = [len(piece) for _, piece in share]
    keys = [place[_joined([segment.context, range(segment.rows.start, piece.stop)])] for segment, piece in share]
    if padding := length - len(own):  # copies of the first token, which see only each other
        query_lengths.append(padding)
        keys.append(torch.arange(first + len(own), first + length))
    own = torch.cat([own, own.new_zeros(padding)]).to(device)
    key_lengths = list(map(len, keys))

    def column(values: Sequence[torch.Tensor]) -> torch.Tensor:
        return torch.cat([values[item.sample][item.positions.start : item.positions.stop] for item in segments])[own]

    predicting = (place[_joined(responses.values())] - first).to(device)
    masks = torch.cat([sequences.loss_masks[sample] for sample in order])
    trained = ((masks != 0) & (predicting >= 0) & (predicting < length)).nonzero().squeeze(1)
    return PackedRow(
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
    )


def _segments(sequences: Sequences, samples: Sequence[int]) -> tuple[list[_Segment], dict[int, range]]:
    """Also the rows that predict each sample's response."""
    segments: list[_Segment] = []
    responses = {}

    def add(sample: int, stop: int, context: range) -> range:
        row = segments[-1].rows.stop if segments else 0
        segments.append(_Segment(sample, range(len(context), stop), range(row, row + stop - len(context)), context))
        return segments[-1].rows

    for family in _families(sequences, samples):
        # The prompt's last token stays with each response, whose first token it predicts.
        shared = sequences.prompt_length(family[0]) - 1
        context = add(family[0], shared, range(0)) if len(family) > 1 and shared else range(0)
        for sample in family:
            responses[sample] = add(sample, len(sequences.tokens[sample]) - 1, context)[shared - len(context) :]
    return segments, responses


def _families(sequences: Sequences, samples: Sequence[int]) -> list[list[int]]:
    """Samples with the same prompt. A plugin may give the samples of one group different ones."""
    by_group: dict[Hashable, list[list[int]]] = {}
    for sample in samples:
        families = by_group.setdefault(sequences.groups[sample], [])
        family = next((family for family in families if sequences.share_prompt(family[0], sample)), None)
        if family is None:
            families.append([sample])
        else:
            family.append(sample)
    return [family for families in by_group.values() for family in families]


def _share(segments: Sequence[_Segment], context: Shard) -> list[tuple[_Segment, range]]:
    """An early piece of each segment and the matching late one, so that all trainers attend to as many keys."""
    count = 2 * context.count
    cuts = [Shard(context.index, count), Shard(count - 1 - context.index, count)] if context.count > 1 else [context]
    pieces = ((segment, cut.of(len(segment.rows))) for segment in segments for cut in cuts)
    return [(segment, segment.rows[piece.start : piece.stop]) for segment, piece in pieces if piece]


def _joined(ranges: Iterable[range]) -> torch.Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in (range(0), *ranges)])
