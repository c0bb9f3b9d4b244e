"""Keys and values in a fixed pool of slots, one slot for each token, and attention over them.

Attention is in float32, in which a CPU does it several times faster than in bfloat16.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.nn.utils.rnn import pad_sequence

from slime.engines.embedded.region import Region
from slime.layers import DecoderLayer, GatedDeltaNet
from slime.layers.kernels.attention import causal_mask
from slime.layers.kernels.padded_attention import batch_attention


class KvCache:
    def __init__(self, layers: Sequence[DecoderLayer], capacity: int, dtype: torch.dtype) -> None:
        blocks = {
            n: layer.attention for n, layer in enumerate(layers) if not isinstance(layer.attention, GatedDeltaNet)
        }
        self.region = Region([(capacity, *block.cache_shape) for block in blocks.values()], dtype)
        self.entries = dict(zip(blocks, self.region.tensors, strict=True))
        self.windows = {number: block.window for number, block in blocks.items()}


class SlotPool:
    def __init__(self, capacity: int) -> None:
        self._stack, self.free_count = torch.arange(capacity), capacity

    def take(self, count: int) -> Tensor:
        self.free_count -= count
        return self._stack[self.free_count : self.free_count + count].clone()

    def give_back(self, slots: Tensor) -> None:
        self._stack[self.free_count : self.free_count + len(slots)] = slots
        self.free_count += len(slots)


class PromptPass:
    """A forward pass over whole prompts, packed one after another. Each has a table of its tokens' slots."""

    def __init__(self, cache: KvCache, tables: Sequence[Tensor]) -> None:
        self._cache, self.slots, self._lengths = cache, torch.cat(list(tables)), [len(table) for table in tables]
        self.positions = torch.cat([torch.arange(length) for length in self._lengths])

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        _store(self._cache.entries[layer], self.slots, keys, values)
        outputs = []
        for prompt in zip(*(tensor.float().split(self._lengths) for tensor in (queries, keys, values)), strict=True):
            mask = causal_mask(prompt[0], prompt[1], self._cache.windows[layer])
            q, k, v = (tensor.transpose(0, 1)[None] for tensor in prompt)
            outputs.append(scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, enable_gqa=True))
        return torch.cat(outputs, 2)[0].transpose(0, 1).to(queries.dtype)


class DecodePass:
    """A forward pass over `width` more tokens of each sequence, the first of them at its entry of `starts`."""

    def __init__(self, cache: KvCache, tables: Sequence[Tensor], starts: Sequence[int], width: int) -> None:
        used = [table[: start + width] for table, start in zip(tables, starts, strict=True)]
        positions = torch.tensor(starts)[:, None] + torch.arange(width)
        context = torch.arange(max(starts) + width)
        # A short row is padded with its own last slot: masking another's NaN would still give NaN.
        self._context = pad_sequence(used, batch_first=True).gather(1, context.minimum(positions[:, -1:]))
        distances = positions[:, :, None] - context
        self._masks = {
            window: (distances >= 0) & (distances < (window or math.inf)) for window in set(cache.windows.values())
        }
        self._cache, self.slots = cache, self._context.gather(1, positions).flatten()
        self.positions = positions.flatten()

    def attend(self, layer: int, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        entries, rows = self._cache.entries[layer], (len(self._context), -1)
        _store(entries, self.slots, keys, values)
        both = entries.index_select(0, self._context.flatten()).float().unflatten(0, rows)
        mask = self._masks[self._cache.windows[layer]]
        read = batch_attention(queries.float().unflatten(0, rows), both[:, :, 0], both[:, :, -1], mask)
        return read.flatten(0, 1).to(entries.dtype)


def _store(entries: Tensor, slots: Tensor, keys: Tensor, values: Tensor) -> None:
    """Write tokens into their slots. MLA's keys are also its values, and its entries hold them once."""
    entries[slots] = torch.stack([keys, values][: entries.shape[1]], 1)
