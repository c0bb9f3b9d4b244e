# mypy: allow-untyped-defs
"""The Triton kernels that `fp8_fused` launches. Each works on tiles of one block, and none depends on a length."""

import triton
import triton.language as tl

from slime.layers import fp8
from slime.layers.kernels.fp8 import LARGEST, LEAST_ABSMAX

BLOCK, _LARGEST, _LEAST_ABSMAX = tl.constexpr(fp8.BLOCK), tl.constexpr(LARGEST), tl.constexpr(LEAST_ABSMAX)
_SCALES_AT_ONCE = tl.constexpr(fp8.CUBLAS_DEPTH // fp8.BLOCK)


@triton.jit
def _span(tile):
    return tile.to(tl.int64) * BLOCK + tl.arange(0, BLOCK)


@triton.jit
def _pitch(blocks):
    """Return the length in memory of a row of scales for so many blocks."""
    return tl.cdiv(blocks, _SCALES_AT_ONCE) * _SCALES_AT_ONCE


@triton.jit
def scales_of(absmax):
    return tl.div_rn(tl.maximum(absmax, _LEAST_ABSMAX), _LARGEST)


@triton.jit
def _store_activations(
    tile,
    column_tile,
    values,
    scales,
    t_values,
    t_scales,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_GRADIENT: tl.constexpr,
):
    """Quantize a tile along its rows if it has `scales`, and as one block if it has a transpose."""
    row_tile, tokens = tl.program_id(1), tl.num_programs(1).to(tl.int64) * BLOCK
    row, column = _span(row_tile), _span(column_tile)
    own = scales_of(tl.max(tl.abs(tile), 1))
    if scales is not None:
        tl.store(scales + column_tile * tokens + row, own)
        tl.store(values + row[:, None] * DEPTH + column, (tile * tl.div_rn(1.0, own)[:, None]).to(tl.float8e4nv))
    elif values is not None:
        tl.store(values + row[:, None] * WIDTH + column, tile)
    if t_values is not None:
        common = tl.max(own)
        if IS_GRADIENT:
            tl.store(t_scales + row_tile * WIDTH + column, common)
        else:
            tl.store(t_scales + column_tile * _pitch(tl.num_programs(1)) + row_tile, common)
        tl.store(t_values + column * tokens + row[:, None], (tile * tl.div_rn(1.0, common)).to(tl.float8e4nv))


@triton.jit(do_not_specialize=["rows"])
def quantize(
    inputs,
    values,
    scales,
    t_values,
    t_scales,
    rows,
    COLUMNS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    IS_GRADIENT: tl.constexpr,
):
    row, column = _span(tl.program_id(1))[:, None], _span(tl.program_id(0))
    tile = tl.load(inputs + row * COLUMNS + column, (row < rows) & (column < COLUMNS), 0).to(tl.float32)
    _store_activations(tile, tl.program_id(0), values, scales, t_values, t_scales, WIDTH, DEPTH, IS_GRADIENT)


@triton.jit(do_not_specialize=["rows"])
def quantize_swiglu(both, gradient, values, scales, t_values, t_scales, rows, HALF: tl.constexpr, DEPTH: tl.constexpr):
    """Quantize SwiGLU or, given the `gradient` of its output, the gradient of `both`."""
    row, column_tile = _span(tl.program_id(1))[:, None], tl.program_id(0)
    column = _span(column_tile)
    gate = tl.load(both + row * 2 * HALF + column, row < rows, 0).to(tl.float32)
    up = tl.load(both + row * 2 * HALF + HALF + column, row < rows, 0).to(tl.float32)
    opening = tl.sigmoid(gate)
    if gradient is None:
        product = (gate * opening * up).to(both.dtype.element_ty).to(tl.float32)  # rounded as in an engine
        _store_activations(product, column_tile, values, scales, t_values, t_scales, HALF, DEPTH, False)
    else:
        by_product = tl.load(gradient + row * HALF + column, row < rows, 0).to(tl.float32) * opening
        by_gate, by_up = by_product * up * (1 + gate * (1 - opening)), by_product * gate
        _store_activations(by_gate, column_tile, values, scales, t_values, t_scales, 2 * HALF, DEPTH, True)
        column_tile += HALF // BLOCK
        _store_activations(by_up, column_tile, values, scales, t_values, t_scales, 2 * HALF, DEPTH, True)


@triton.jit
def quantize_weight(
    weight,
    values,
    scales,
    t_values,
    t_scales,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    T_DEPTH: tl.constexpr,
):
    row_tile, column_tile, expert = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    row, column = _span(row_tile)[:, None], _span(column_tile)
    inside = (row < ROWS) & (column < COLUMNS)
    tile = tl.load(weight + (expert * ROWS + row) * COLUMNS + column, inside, 0).to(tl.float32)
    scale = scales_of(tl.max(tl.abs(tile)))
    rounded = tl.div_rn(tile, scale).to(tl.float8e4nv)
    place = expert * tl.num_programs(0) + row_tile
    tl.store(scales + place * (DEPTH // BLOCK) + column_tile, scale)
    tl.store(values + _span(place)[:, None] * DEPTH + column, rounded)
    if t_values is not None:
        place = expert * tl.num_programs(1) + column_tile
        tl.store(t_scales + place * (T_DEPTH // BLOCK) + row_tile, scale)
        tl.store(t_values + _span(place) * T_DEPTH + row, rounded)


@triton.jit(do_not_specialize=["tokens"])
def multiply_experts(
    inputs,
    input_scales,
    weights,
    weight_scales,
    ends,
    outputs,
    tokens,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    INPUT_PITCH: tl.constexpr,
    EXPERTS: tl.constexpr,
    EXPERT_SLOTS: tl.constexpr,
    TOKENS: tl.constexpr,
):
    """Compute one tile of a grouped GEMM. Each expert's run of rows begins a tile, and surplus programs do nothing."""
    tile, column_tile = tl.program_id(0) // (WIDTH // BLOCK), tl.program_id(0) % (WIDTH // BLOCK)
    slots = tl.arange(0, EXPERT_SLOTS)
    stops = tl.load(ends + slots, slots < EXPERTS, 0)
    starts = tl.load(ends + slots - 1, (slots > 0) & (slots < EXPERTS), 0)
    counts = tl.cdiv(stops - starts, TOKENS)
    within = tile - (tl.cumsum(counts, 0) - counts)
    is_own = (within >= 0) & (within < counts)
    stop = tl.sum(tl.where(is_own, stops, 0))
    if stop > 0:
        row = tl.sum(tl.where(is_own, starts + within * TOKENS, 0)).to(tl.int64) + tl.arange(0, TOKENS)
        place = tl.sum(tl.where(is_own, slots, 0)) * (WIDTH // BLOCK) + column_tile
        read, depth = tl.minimum(row, stop - 1), tl.arange(0, BLOCK)
        lefts, left_scales = inputs + read[:, None] * INPUT_PITCH + depth, input_scales + read
        rights = weights + _span(place) * DEPTH + depth[:, None]
        total = tl.zeros((TOKENS, BLOCK), tl.float32)
        for step in range(DEPTH // BLOCK):
            scales = tl.load(left_scales + step * tokens) * tl.load(weight_scales + place * (DEPTH // BLOCK) + step)
            total += tl.dot(tl.load(lefts + step * BLOCK), tl.load(rights + step * BLOCK)) * scales[:, None]
        tl.store(outputs + row[:, None] * WIDTH + _span(column_tile), total, row[:, None] < stop)


@triton.jit(do_not_specialize=["tiles"])
def accumulate_experts(
    totals,
    gradient,
    gradient_scales,
    inputs,
    input_scales,
    ends,
    tiles,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    HEIGHT: tl.constexpr,
):
    """Add one tile of an expert's weight gradient. A block of tokens may belong to several experts."""
    column, first_row, expert = _span(tl.program_id(0)), tl.program_id(1) * HEIGHT, tl.program_id(2)
    start, stop = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    if stop > start:
        row, depth = first_row.to(tl.int64) + tl.arange(0, HEIGHT)[:, None], tl.arange(0, BLOCK)
        tokens = tiles.to(tl.int64) * BLOCK
        lefts, rights = gradient + row * tokens + depth, inputs + column * tokens + depth[:, None]
        own, inside = totals + (expert.to(tl.int64) * ROWS + row) * COLUMNS + column, (row < ROWS) & (column < COLUMNS)
        total = tl.load(own, inside)
        for step in range(start // BLOCK, tl.cdiv(stop, BLOCK)):
            token = step * BLOCK + depth
            left = tl.load(lefts + step * BLOCK).to(tl.uint8, bitcast=True)
            left = tl.where((token >= start) & (token < stop), left, tl.zeros_like(left))
            scale = tl.load(gradient_scales + step * tl.num_programs(1) * HEIGHT + first_row)
            scale *= tl.load(input_scales + tl.program_id(0) * _pitch(tiles) + step)
            total += tl.dot(left.to(tl.float8e4nv, bitcast=True), tl.load(rights + step * BLOCK)) * scale
        tl.store(own, total, inside)
