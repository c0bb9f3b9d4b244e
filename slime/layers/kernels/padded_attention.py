"""Attention over a batch of short sequences, in one call. On a CPU, a call for each would take several times longer."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

_LONGEST, _MOST_PADDING = 128, 2


def batch_attention(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attend with tensors of [sequences, tokens, heads, head dim], and a mask of [sequences, queries, keys].

    The query heads of a KV head go as further rows, so that the kernel has fewer and larger products.
    """
    group = queries.shape[2] // keys.shape[2]
    rows = queries.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)
    mask = mask.repeat_interleave(group, 1)[:, None]
    read = scaled_dot_product_attention(rows, keys.transpose(1, 2), values.transpose(1, 2), mask)
    return read.unflatten(2, (-1, group)).transpose(1, 2).flatten(2, 3)


class Padding(NamedTuple):
    """Packed segments as a batch. Each is filled up with copies of its last token."""

    query_rows: Tensor
    key_rows: Tensor
    mask: Tensor
    result_rows: Tensor

    @classmethod
    def of(cls, query_lengths: list[int], key_lengths: list[int], window: int | None) -> "Padding | None":
        """Return the padding for causal attention with each last query at its last key, if it is worth it."""
        is_even = all(len(own) * max(own) <= _MOST_PADDING * sum(own) for own in (query_lengths, key_lengths))
        if not is_even or max(key_lengths) > _LONGEST or min(query_lengths) == 0:
            return None
        queries, keys = torch.tensor(query_lengths)[:, None], torch.tensor(key_lengths)[:, None]
        query_places, key_places = torch.arange(max(query_lengths)), torch.arange(max(key_lengths))
        distances = (query_places.minimum(queries - 1) + keys - queries)[:, :, None] - key_places
        return cls(
            (queries.cumsum(0) - queries + query_places.minimum(queries - 1)).flatten(),
            (keys.cumsum(0) - keys + key_places.minimum(keys - 1)).flatten(),
            (distances >= 0) & (distances < (window or _LONGEST)),
            torch.cat([row * len(query_places) + query_places[:length] for row, length in enumerate(query_lengths)]),
        )

    def attend(self, query: Tensor, key: Tensor, value: Tensor, key_rows: Tensor | None) -> Tensor:
        """Attend in float32, with tensors of [tokens, heads, head dim]. `key_rows` are the segments' keys."""
        key_rows = self.key_rows if key_rows is None else key_rows[self.key_rows]
        queries, keys, values = (
            tensor.float().index_select(0, rows).unflatten(0, (len(self.mask), -1))
            for tensor, rows in ((query, self.query_rows), (key, key_rows), (value, key_rows))
        )
        read = batch_attention(queries, keys, values, self.mask)
        return read.flatten(0, 1).index_select(0, self.result_rows).to(query.dtype)
