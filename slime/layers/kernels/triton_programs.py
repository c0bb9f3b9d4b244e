# mypy: allow-untyped-defs
"""The Triton kernels that `fused` launches. They compute in float32, and none is recompiled for a new length.

Triton reads an annotation as a type of its own, so only constants have one.
"""

import triton
import triton.language as tl

from slime.layers.kernels.plain import SoftmaxRows


@triton.jit
def _load(pointers, inside):
    return tl.load(pointers, inside, 0).to(tl.float32)


@triton.jit
def add_norm(hidden, branch, weight, total, normed, epsilon, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    place, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    row = _load(hidden + place, inside)
    if branch is not None:
        row = (row + _load(branch + place, inside)).to(total.dtype.element_ty).to(tl.float32)
        tl.store(total + place, row, inside)
    scale = tl.rsqrt(tl.sum(row * row) / WIDTH + epsilon)
    tl.store(normed + place, row * scale * _load(weight + column, inside), inside)


@triton.jit(do_not_specialize=["rows"])
def norm_gradient(
    total,
    weight,
    by_total,
    by_normed,
    result,
    by_weight,
    rows,
    epsilon,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Add the norm's gradient to that of the residual stream. Each program writes a row of `by_weight`."""
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    factors, sums = _load(weight + column, column < WIDTH), tl.zeros([BLOCK], tl.float32)
    for number in tl.range(tl.minimum(ROWS, rows - tl.program_id(0) * ROWS), num_stages=2):
        place, inside = (program * ROWS + number) * WIDTH + column, column < WIDTH
        own, gradient = _load(total + place, inside), _load(by_normed + place, inside)
        passed = _load(by_total + place, inside)
        scale = tl.rsqrt(tl.sum(own * own) / WIDTH + epsilon)
        unit, by_unit = own * scale, gradient * factors
        sums += gradient * unit
        tl.store(result + place, passed + (by_unit - unit * (tl.sum(by_unit * unit) / WIDTH)) * scale, inside)
    tl.store(by_weight + program * WIDTH + column, sums, column < WIDTH)


@triton.jit
def swiglu(both, gradient, result, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Compute SwiGLU or, given the `gradient` of its output, the gradient of `both`."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, narrow, wide = column < WIDTH, row * WIDTH + column, 2 * row * WIDTH + column
    gate, up = _load(both + wide, inside), _load(both + wide + WIDTH, inside)
    opening = tl.sigmoid(gate)
    if gradient is None:
        tl.store(result + narrow, gate * opening * up, inside)
    else:
        by_product = _load(gradient + narrow, inside) * opening
        tl.store(result + wide, by_product * up * (1 + gate * (1 - opening)), inside)
        tl.store(result + wide + WIDTH, by_product * gate, inside)


@triton.jit(do_not_specialize=["count"])
def heads(
    mixed,
    norm,
    cosines,
    signed_sines,
    gradient,
    result,
    norm_gradients,
    count,
    epsilon,
    GROUPS: tl.constexpr,
    SLOTS: tl.constexpr,
    FIRST: tl.constexpr,
    TAKEN: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Norms and rotates `count` heads: of each group's SLOTS in `mixed`, TAKEN from FIRST on.

    With their `gradient`, the result has the shape of `mixed`, and each program writes a row of `norm_gradients`.
    """
    HALF: tl.constexpr = WIDTH // 2
    program, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)[None, :]
    head, in_half = program * ROWS + tl.arange(0, ROWS)[:, None], column < HALF
    inside, packed = (head < count) & in_half, head * WIDTH + column
    spread, angle = (head // TAKEN * SLOTS + FIRST + head % TAKEN) * WIDTH + column, head // (TAKEN * GROUPS) * WIDTH
    cos, sin = _load(cosines + angle + column, inside), _load(signed_sines + angle + HALF + column, inside)
    low, high = _load(mixed + spread, inside), _load(mixed + spread + HALF, inside)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / WIDTH + epsilon)
        low, high = low * scale, high * scale
        low_weight, high_weight = _load(norm + column, in_half), _load(norm + HALF + column, in_half)
    if gradient is None:
        if norm is not None:
            low, high = low * low_weight, high * high_weight
        tl.store(result + packed, low * cos - high * sin, inside)
        tl.store(result + packed + HALF, high * cos + low * sin, inside)
    else:
        first, second = _load(gradient + packed, inside), _load(gradient + packed + HALF, inside)
        by_low, by_high = first * cos + second * sin, second * cos - first * sin
        if norm is not None:
            own = norm_gradients + program * WIDTH + column
            tl.store(own, tl.sum(by_low * low, 0, keep_dims=True), in_half)
            tl.store(own + HALF, tl.sum(by_high * high, 0, keep_dims=True), in_half)
            by_low, by_high = by_low * low_weight, by_high * high_weight
            along = tl.sum(by_low * low + by_high * high, 1, keep_dims=True) / WIDTH
            by_low, by_high = (by_low - low * along) * scale, (by_high - high * along) * scale
        tl.store(result + spread, by_low, inside)
        tl.store(result + spread + HALF, by_high, inside)


@triton.jit(do_not_specialize_on_alignment=["columns"])
def softmax(logits, columns, results, inv_temperature, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    """Compute a token's log-prob, entropy and logsumexp in one read of its logits.

    `total` and `moment` are the sums of e^x and x e^x, with x counted from the `peak` so far.
    """
    row = tl.program_id(0).to(tl.int64)
    logits += row * WIDTH
    target = tl.load(logits + tl.load(columns + row)).to(tl.float32) * inv_temperature
    peak, total, moment = target, 0.0, 0.0
    for start in range(0, WIDTH, BLOCK):
        column = start + tl.arange(0, BLOCK)
        values = tl.where(column < WIDTH, _load(logits + column, column < WIDTH) * inv_temperature, target)
        new_peak = tl.maximum(peak, tl.max(values))
        weights, drop = tl.where(column < WIDTH, tl.exp(values - new_peak), 0), peak - new_peak
        moment = (moment + total * drop) * tl.exp(drop) + tl.sum(weights * (values - new_peak))
        peak, total = new_peak, total * tl.exp(drop) + tl.sum(weights)
    tl.store(results + 3 * row, target - peak - tl.log(total))
    tl.store(results + 3 * row + 1, tl.log(total) - moment / total)
    tl.store(results + 3 * row + 2, peak + tl.log(total))


@triton.jit(do_not_specialize_on_alignment=SoftmaxRows._fields)
def softmax_gradient(
    logits,
    columns,
    logsumexp,
    entropy,
    by_log_prob,
    by_target,
    by_entropy,
    inv_temperature,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Overwrite the logits with their gradient."""
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    place, inside = logits + row * WIDTH + column, column < WIDTH
    log_probs = _load(place, inside) * inv_temperature - tl.load(logsumexp + row)
    if by_entropy is None:
        pull = tl.load(by_log_prob + row)
    else:
        pull = tl.load(by_log_prob + row) + tl.load(by_entropy + row) * (log_probs + tl.load(entropy + row))
    push = tl.where(column == tl.load(columns + row), tl.load(by_target + row), 0)
    tl.store(place, push - pull * tl.exp(log_probs), inside)


@triton.jit
def merged(
    weight,
    b,
    a,
    result,
    scale,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    RANK: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    BLOCK_RANK: tl.constexpr,
):
    """Compute `weight + scale * b @ a` for each expert."""
    column = tl.program_id(0) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)[None, :]
    own_row, expert = tl.program_id(1) * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)[:, None], tl.program_id(2).to(tl.int64)
    row, inside = expert * ROWS + own_row, (own_row < ROWS) & (column < COLUMNS)
    base = tl.load(weight + row * COLUMNS + column, inside, 0)
    update = tl.zeros((BLOCK_ROWS, BLOCK_COLUMNS), tl.float32)
    for first in range(0, RANK, BLOCK_RANK):
        rank = first + tl.arange(0, BLOCK_RANK)
        left = tl.load(b + row * RANK + rank[None, :], (own_row < ROWS) & (rank[None, :] < RANK), 0)
        right = tl.load(
            a + (expert * RANK + rank[:, None]) * COLUMNS + column, (rank[:, None] < RANK) & (column < COLUMNS), 0
        )
        update = tl.dot(left, right, update, input_precision="ieee")
    tl.store(result + row * COLUMNS + column, base.to(tl.float32) + scale * update, inside)
