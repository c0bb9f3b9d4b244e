"""Attention over a packed sequence by a dense kernel, which on a Hopper GPU is much faster than the varlen one.

That kernel compiles a plan for each new shape. So a sequence is split into tiles, and each is computed in a window of
one of a few lengths. The neighbouring queries fill up a window, and their results are dropped.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from slime.core.units import round_up
from slime.layers.kernels import attention as attention_kernels

_SMALLEST_STEP, _STEPS_PER_OCTAVE = 256, 8
_PROMPT_STEP, _PROMPT_WINDOWS = 1024, (16384, 4096, 1024)
# Fitted on an H100: the varlen kernel's time over the dense one's, and the cost of a call in heads x queries x keys.
_SPEED_UP, _CALL_COST = 1.4, 40e6
_LOG_OF_TOO_MUCH = 1e9  # as a query's logsumexp, it leaves that query no weight on any key


@dataclass(frozen=True)
class Tile:
    """Queries that see all of `shared`. If it is causal, they then see each other."""

    queries: range
    shared: range
    is_causal: bool
    length: int

    @property
    def kept(self) -> slice:
        """The place of the queries in the window. If it is causal, that is also the place of their keys."""
        lead = len(self.shared) * self.is_causal
        return slice(lead, lead + len(self.queries))

    @property
    def pairs(self) -> float:
        return self.length * (self.length / 2 if self.is_causal else len(self.shared))

    def of_queries(self, tensor: Tensor) -> Tensor:
        return _window(tensor, self.queries.start - self.kept.start, self.length)

    def of_keys(self, tensor: Tensor) -> Tensor:
        if not self.is_causal:
            return _rows(tensor, self.shared)
        own = _window(tensor, self.queries.start, self.length - len(self.shared))
        return torch.cat([_rows(tensor, self.shared), own]) if self.shared else own


def cut_into_tiles(query_lengths: Sequence[int], key_lengths: Sequence[int]) -> list[Tile]:
    """Split the segments into tiles, causal ones first.

    A segment with more keys than queries continues the last one that had as many of each.
    """
    causal, readers, start, prompt = [], {}, 0, range(0)
    for queries, keys in zip(query_lengths, key_lengths, strict=True):
        own, start = range(start, start + queries), start + queries
        prompt = own if keys == queries else prompt
        context = prompt[: keys - queries]
        # All responses read the first part together. The rest, of any length, goes before each one's own keys.
        cut = len(context) - len(context) % _step(len(context), _PROMPT_STEP)
        length = len(context) - cut + queries
        causal.append(Tile(own, context[cut:], True, round_up(length, _step(length, _SMALLEST_STEP))))
        if cut:
            readers[context[:cut]] = range(context.stop, own.stop)
    return causal + [tile for shared, rows in readers.items() for tile in _prompt_tiles(rows, shared)]


def are_faster(tiles: Sequence[Tile], query_lengths: Sequence[int], key_lengths: Sequence[int], heads: int) -> bool:
    """Estimate whether the tiles beat the varlen kernel, which suits short segments better."""
    pairs = sum(queries * (keys - queries / 2) for queries, keys in zip(query_lengths, key_lengths, strict=True))
    return sum(heads * tile.pairs + _CALL_COST for tile in tiles) < _SPEED_UP * heads * pairs


class TiledAttention(torch.autograd.Function):
    """Attention computed tile by tile. Tensors are [tokens, heads, head dim]."""

    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: Sequence[Tile]) -> Tensor:
        result, logsumexp = torch.empty_like(query), query.new_empty(query.shape[:2], dtype=torch.float32)
        for tile in tiles:
            inputs = tile.of_queries(query), tile.of_keys(key), tile.of_keys(value)
            part, part_logsumexp = (
                tensor[tile.kept] for tensor in attention_kernels.dense_attention(*inputs, tile.is_causal)
            )
            own, totals = _rows(result, tile.queries), _rows(logsumexp, tile.queries)
            if tile.is_causal:
                own.copy_(part)
                totals.copy_(part_logsumexp)
            else:
                odds = (part_logsumexp - totals)[:, :, None]
                own.mul_(odds.neg().sigmoid_()).addcmul_(part, odds.sigmoid())
                torch.logaddexp(totals, part_logsumexp, out=totals)
        ctx.save_for_backward(query, key, value, result, logsumexp)
        ctx.tiles = tiles
        return result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, result, logsumexp = ctx.saved_tensors
        gradient, by_query = grads[0].contiguous(), torch.empty_like(query)
        is_shared = any(tile.shared for tile in ctx.tiles)  # a key's gradient is then a sum of many parts
        by_keys = key.new_zeros(2, *key.shape, dtype=torch.float32) if is_shared else key.new_empty(2, *key.shape)
        for tile in ctx.tiles:
            margins = 0, 0, tile.kept.start, tile.length - tile.kept.stop
            part, *key_parts = attention_kernels.dense_attention_gradients(
                tile.of_queries(gradient),
                tile.of_queries(query),
                tile.of_keys(key),
                tile.of_keys(value),
                tile.of_queries(result),
                pad(_rows(logsumexp, tile.queries), margins, value=_LOG_OF_TOO_MUCH),
                tile.is_causal,
            )
            own = _rows(by_query, tile.queries)
            (own.copy_ if tile.is_causal else own.add_)(part[tile.kept])
            for total, key_part in zip(by_keys, key_parts, strict=True):
                if tile.shared:
                    _rows(total, tile.shared).add_(key_part[: len(tile.shared)])
                if tile.is_causal:
                    own = _rows(total, tile.queries)
                    (own.add_ if is_shared else own.copy_)(key_part[tile.kept])
        return by_query, *by_keys.to(key.dtype), None


def _prompt_tiles(rows: range, shared: range) -> list[Tile]:
    tiles = []
    while rows:
        length = next(size for size in _PROMPT_WINDOWS if size <= round_up(len(rows), _PROMPT_WINDOWS[-1]))
        tiles.append(Tile(rows[:length], shared, False, length))
        rows = rows[length:]
    return tiles


def _step(length: int, smallest: int) -> int:
    return max(smallest, (1 << length.bit_length()) // (2 * _STEPS_PER_OCTAVE))


def _rows(tensor: Tensor, rows: range) -> Tensor:
    return tensor[rows.start : rows.stop]


def _window(tensor: Tensor, start: int, length: int) -> Tensor:
    inside = tensor[start : start + length]
    if missing := length - len(inside):
        return torch.cat([inside, tensor.new_zeros(missing, *tensor.shape[1:])])
    return inside
