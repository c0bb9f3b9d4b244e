"""Lays the samples of a micro-batch out in one row. A prompt that several of them share is in it once."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Sequences:
    """What packing needs to know of a shard's samples."""

    tokens: Sequence[torch.Tensor]
    loss_masks: Sequence[torch.Tensor]
    groups: Sequence[Hashable]

    def prompt(self, sample: int) -> torch.Tensor:
        return self.tokens[sample][: len(self.tokens[sample]) - len(self.loss_masks[sample])]


@dataclass(frozen=True)
class PackedRow:
    """The row is cut into segments. A segment's queries see the keys of `key_rows` that end with its own."""

    samples: list[int]  # in the order of their responses
    tokens: torch.Tensor
    positions: torch.Tensor
    query_lengths: list[int]
    key_lengths: list[int]
    key_rows: torch.Tensor | None  # None if each segment sees only itself
    trained: torch.Tensor  # which of the samples' response tokens the loss needs
    trained_rows: torch.Tensor  # the row that predicts each of those
    targets: torch.Tensor

    def pick(self, per_response_token: Sequence[torch.Tensor]) -> torch.Tensor:
        """The values of a per-token column at the trained tokens."""
        return torch.cat([per_response_token[sample] for sample in self.samples])[self.trained]


def pack(sequences: Sequences, samples: Sequence[int]) -> PackedRow:
    pieces, positions, key_rows, response_rows, order = [], [], [], [], []
    query_lengths: list[int] = []
    key_lengths: list[int] = []
    row = 0

    def add_segment(tokens: torch.Tensor, context: range) -> range:
        nonlocal row
        rows = range(row, row + len(tokens))
        pieces.append(tokens)
        positions.append(range(len(context), len(context) + len(rows)))
        key_rows.extend([context, rows])
        query_lengths.append(len(rows))
        key_lengths.append(len(context) + len(rows))
        row = rows.stop
        return rows

    for family in _families(sequences, samples):
        # The prompt's last token stays with each response, whose first token it predicts.
        shared = sequences.prompt(family[0])[:-1]
        context = add_segment(shared, range(0)) if len(family) > 1 and len(shared) else range(0)
        for sample in family:
            rows = add_segment(sequences.tokens[sample][len(context) : -1], context)
            response_rows.append(rows[len(shared) - len(context) :])
        order += family

    tokens = torch.cat(pieces)
    trained = torch.cat([sequences.loss_masks[sample] for sample in order]).nonzero().squeeze(1)
    responses = [sequences.tokens[sample][len(sequences.prompt(sample)) :] for sample in order]
    return PackedRow(
        samples=order,
        tokens=tokens,
        positions=_joined(positions, tokens.device),
        query_lengths=query_lengths,
        key_lengths=key_lengths,
        key_rows=None if key_lengths == query_lengths else _joined(key_rows, tokens.device),
        trained=trained,
        trained_rows=_joined(response_rows, tokens.device)[trained],
        targets=torch.cat(responses)[trained],
    )


def _families(sequences: Sequences, samples: Sequence[int]) -> list[list[int]]:
    """Samples with the same prompt. A plugin may give the samples of one group different ones."""
    by_group: dict[Hashable, list[list[int]]] = {}
    for sample in samples:
        families, prompt = by_group.setdefault(sequences.groups[sample], []), sequences.prompt(sample)
        family = next((family for family in families if torch.equal(sequences.prompt(family[0]), prompt)), None)
        if family is None:
            families.append([sample])
        else:
            family.append(sample)
    return [family for families in by_group.values() for family in families]


def _joined(ranges: Sequence[range], device: torch.device) -> torch.Tensor:
    return torch.cat([torch.arange(run.start, run.stop) for run in ranges]).to(device)
