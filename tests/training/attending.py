"""Attention over a packed sequence, written out with one mask."""

import torch

# By name: the lengths of each segment's queries and keys.
ROWS = {
    "apart": ([300, 1, 513], [300, 1, 513]),
    "short prompt": ([90, 200, 31], [90, 290, 121]),
    "prompt of whole steps": ([1024, 5, 70], [1024, 1029, 1094]),
    "two groups": ([1100, 700, 600, 40, 1030, 3, 9], [1100, 1800, 1700, 40, 1030, 1033, 1039]),
}


def plain_attention(query, key, value, query_lengths, key_lengths):
    visible, start = query.new_zeros(len(query), len(query), dtype=torch.bool), 0
    for queries, keys in zip(query_lengths, key_lengths, strict=True):
        own = slice(start, start + queries)
        if keys == queries:
            prompt = own
        else:
            visible[own, prompt] = True
        visible[own, own], start = True, own.stop
    key, value = (tensor.repeat_interleave(query.shape[1] // key.shape[1], 1) for tensor in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) / query.shape[2] ** 0.5
    return torch.einsum("hqk,khd->qhd", scores.masked_fill(~visible.tril(), -torch.inf).softmax(2), value)


def errors_of(attend, lengths, dtype=torch.float32, device="cpu", width=16):
    """Relative, of the result and of the three gradients."""
    generator = torch.Generator().manual_seed(0)
    *inputs, gradient = (
        (size * torch.randn(sum(lengths[0]), heads, width, generator=generator)).to(device, dtype)
        for size, heads in [(3, 4), (1, 2), (1, 2), (1, 4)]
    )

    def run(function, dtype):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in inputs]
        result = function(*leaves)
        return result, *torch.autograd.grad(result, leaves, gradient.to(dtype))

    expected = run(lambda *leaves: plain_attention(*leaves, *lengths), torch.float32)
    pairs = zip(run(attend, dtype), expected, strict=True)
    return torch.stack([(found - plain).norm() / plain.norm() for found, plain in pairs]).detach()
