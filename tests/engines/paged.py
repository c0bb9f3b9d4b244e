"""Split-KV and prefill attention beside the formula. Run as a script, it does so under Triton's interpreter."""

import itertools

import torch

from slime.engines.sglang.prefill_attention import prefill
from slime.engines.sglang.split_attention import Cache, NewTokens, attend


def starts_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def random_cache(lengths, kv_heads, width, dtype, device, scales=(1.0, 1.0)):
    keys, values = torch.randn(2, sum(lengths) + 9, kv_heads, width, device=device).to(dtype)
    return Cache(keys, values, starts_of(lengths, device), torch.randperm(len(keys), device=device), *scales)


def plain(query, keys, values, is_visible, scale):
    keys, values = (tensor.repeat_interleave(query.shape[1] // keys.shape[1], 1) for tensor in (keys, values))
    scores = torch.einsum("qhd,khd->hqk", query.float(), keys) * scale
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~is_visible, -torch.inf).softmax(-1), values)


def largest_error(lengths, counts, dtype, cache_dtype, device, is_tree=False, group=3, width=32, kernel=attend):
    """`counts` are the new tokens of each request, or None to decode."""
    torch.manual_seed(0)
    cache, sizes = random_cache(lengths, 2, width, cache_dtype, device, (0.5, 2.0)), counts or [1] * len(lengths)
    mixed = torch.randn(sum(sizes), 2 * group + 4, width, device=device).to(dtype)
    query, keys, values = mixed.split([2 * group, 2, 2], 1)
    masks, expected, new = [], [], None
    for request, (length, size) in enumerate(zip(lengths, sizes, strict=True)):
        slots, own = cache.slots[sum(lengths[:request]) :][:length], slice(first := sum(sizes[:request]), first + size)
        seen = [cache.keys.float()[slots] * cache.key_scale, cache.values.float()[slots] * cache.value_scale]
        if counts:
            seen = [torch.cat([old, added[own].float()]) for old, added in zip(seen, (keys, values), strict=True)]
        masks.append(torch.ones(size, len(seen[0]), dtype=torch.bool, device=device).tril(length))
        if is_tree:
            masks[-1][2:, length + 1] = False  # the second token is a sibling of the later ones
        expected.append(plain(query[own], *seen, masks[-1], 0.3))
    if counts:
        tree = torch.cat([mask.flatten() for mask in masks]), starts_of([mask.numel() for mask in masks], device)
        own = keys.contiguous(), values.contiguous(), starts_of(counts, device), max(counts)
        new = NewTokens(*own, *(tree if is_tree else ()))
    kernel(query, result := torch.empty_like(query), 0.3, cache, new)
    return ((result - torch.cat(expected)).norm(dim=-1) / torch.cat(expected).norm(dim=-1)).max().item()


def compare(longest, dtype, cache_dtype, device, **shape):
    for lengths, counts, is_tree in (
        ([1, longest, 127, 1], None, False),
        ([0, longest, 64], [3, 4, 1], False),
        ([5, 130], [4, 4], True),
    ):
        error = largest_error(lengths, counts, dtype, cache_dtype, device, is_tree, **shape)
        assert error < 8 * torch.finfo(dtype).eps, (lengths, counts, error)
    if shape.get("width", 0) <= 128:
        error = largest_error([0, longest // 3], [150, 40], dtype, cache_dtype, device, kernel=prefill, **shape)
        assert error < 8 * torch.finfo(dtype).eps, error


if __name__ == "__main__":
    compare(300, torch.float16, torch.float16, "cpu")
