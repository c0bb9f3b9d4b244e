# mypy: allow-untyped-defs
"""The Triton kernels of a mixture of experts, which `fused` launches. None is recompiled for a new length."""

import triton
import triton.language as tl


@triton.jit(do_not_specialize=["tokens"])
def top_k(scores, chosen, tokens, EXPERTS: tl.constexpr, K: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.arange(0, BLOCK)[None, :]
    left = tl.load(
        scores + row[:, None] * EXPERTS + column, (row[:, None] < tokens) & (column < EXPERTS), -float("inf")
    )
    for place in range(K):
        best = tl.minimum(tl.argmax(left, 1), EXPERTS - 1)  # a NaN must not lead into the padding
        tl.store(chosen + row * K + place, best, row < tokens)
        left = tl.where(column == best[:, None], -float("inf"), left)


@triton.jit
def scatter(
    tokens, places, weights, outputs, rows, by_weights, COPIES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
):
    """Copy a token to its `places` in `rows`. With `weights`, this is the backward pass of a weighted `gather`."""
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inside = column < WIDTH
    own = tl.load(tokens + token * WIDTH + column, inside, 0).to(tl.float32)
    for number in range(COPIES):
        copy = token * COPIES + number
        place = tl.load(places + copy) * WIDTH + column
        if weights is None:
            tl.store(rows + place, own, inside)
        else:
            tl.store(by_weights + copy, tl.sum(own * tl.load(outputs + place, inside, 0).to(tl.float32)))
            tl.store(rows + place, own * tl.load(weights + copy), inside)


@triton.jit
def gather(rows, places, weights, tokens, COPIES: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Add up a token's rows, each times its weight if there are any."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, total = column < WIDTH, tl.zeros([BLOCK], tl.float32)
    for number in tl.static_range(COPIES):
        copy = token * COPIES + number
        own = tl.load(rows + tl.load(places + copy) * WIDTH + column, inside, 0).to(tl.float32)
        total += own if weights is None else own * tl.load(weights + copy)
    tl.store(tokens + token * WIDTH + column, total, inside)


@triton.jit
def accumulate(
    totals,
    gradient,
    inputs,
    ends,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
):
    """Add one tile of `gradient.T @ inputs`, over an expert's run of tokens, to that expert's matrix."""
    column, expert = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :], tl.program_id(2)
    row = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None]
    start, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    if stop > start:
        own = totals + expert.to(tl.int64) * ROWS * COLUMNS + (row * COLUMNS + column)
        token, inside = tl.arange(0, BLOCK_TOKENS), (row < ROWS) & (column < COLUMNS)
        total = tl.load(own, inside, 0)  # quicker than adding it at the end, also than with atomics
        lefts = gradient + start.to(tl.int64) * ROWS + (token[None, :] * ROWS + row)
        rights = inputs + start.to(tl.int64) * COLUMNS + (token[:, None] * COLUMNS + column)
        for left_over in range(stop - start, 0, -BLOCK_TOKENS):
            left = tl.load(lefts, (token[None, :] < left_over) & (row < ROWS), 0)
            right = tl.load(rights, (token[:, None] < left_over) & (column < COLUMNS), 0)
            total = tl.dot(left, right, total, input_precision="ieee")
            lefts, rights = lefts + BLOCK_TOKENS * ROWS, rights + BLOCK_TOKENS * COLUMNS
        tl.store(own, total, inside)
