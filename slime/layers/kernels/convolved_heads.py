# mypy: allow-untyped-defs
"""Gated DeltaNet's causal convolution, SiLU, split into heads and L2 norms, as one Triton kernel.

A small model's pass waits for launches, and fla takes six for this and as many autotunings. Triton reads an annotation
as a type of its own, so only constants have one.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from slime.core.units import cdiv, next_power_of_2
from slime.layers.kernels.delta_rule import L2_EPS

_ROWS = 32  # tokens of one program
_EPS = tl.constexpr(L2_EPS)


class ConvolvedHeads(torch.autograd.Function):
    """`qkv` is [tokens, channels], with `key_heads` query heads, as many key heads, and the value heads."""

    @staticmethod
    def forward(ctx: Any, qkv: Tensor, weight: Tensor, positions: Tensor, key_heads: int, width: int) -> Any:
        ctx.save_for_backward(qkv, weight, positions)
        tokens, heads = len(qkv), len(weight) // width
        ctx.grid = cdiv(tokens, _ROWS), heads
        ctx.sizes = tokens, key_heads, heads, width, weight.shape[1], _ROWS, next_power_of_2(width)
        results = tuple(qkv.new_empty(tokens, count, width) for count in (key_heads, key_heads, heads - 2 * key_heads))
        _heads[ctx.grid](qkv, qkv.stride(0), weight, positions, *results, None, None, *ctx.sizes)
        return results

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        qkv, weight, positions = ctx.saved_tensors
        by_sums, by_qkv = qkv.new_empty(qkv.shape), qkv.new_empty(qkv.shape)
        by_weight = qkv.new_empty(ctx.grid[0], *weight.T.shape, dtype=torch.float32)
        by_heads = (grad.contiguous() for grad in grads)
        _heads[ctx.grid](qkv, qkv.stride(0), weight, positions, *by_heads, by_sums, by_weight, *ctx.sizes, num_warps=8)
        _input_gradient[ctx.grid](by_sums, weight, positions, by_qkv, *ctx.sizes)
        return by_qkv, by_weight.sum(0).T, None, None, None


@triton.jit(do_not_specialize=["tokens"])
def _heads(
    qkv,
    stride,
    weight,
    positions,
    queries,
    keys,
    values,
    by_sums,
    by_weight,
    tokens,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Write one head of some tokens. Given `by_sums`, read its gradient instead, and write that of the convolution."""
    program, head, column = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    token, channel, in_head = program * ROWS + tl.arange(0, ROWS)[:, None], head * WIDTH + column, column < WIDTH
    inside, position = (token < tokens) & in_head, tl.load(positions + token, token < tokens, 0)
    sums = tl.zeros([ROWS, BLOCK], tl.float32)
    for back in tl.static_range(TAPS):
        inputs = tl.load(qkv + (token - back) * stride + channel, inside & (position >= back), 0).to(tl.float32)
        sums += inputs * tl.load(weight + channel * TAPS + TAPS - 1 - back, in_head, 0).to(tl.float32)
    opening = tl.sigmoid(sums)
    outputs, is_unit = sums * opening, head < 2 * KEY_HEADS
    scale = tl.where(is_unit, tl.rsqrt(tl.sum(outputs * outputs, 1, keep_dims=True) + _EPS), 1.0)
    outputs *= scale
    if head < KEY_HEADS:
        first, count = queries + head * WIDTH, KEY_HEADS
    elif is_unit:
        first, count = keys + (head - KEY_HEADS) * WIDTH, KEY_HEADS
    else:
        first, count = values + (head - 2 * KEY_HEADS) * WIDTH, HEADS - 2 * KEY_HEADS
    own = first + token * count * WIDTH + column
    if by_sums is None:
        tl.store(own, outputs, inside)
    else:
        gradient = tl.load(own, inside, 0).to(tl.float32)
        along = tl.where(is_unit, tl.sum(gradient * outputs, 1, keep_dims=True), 0.0)
        gradient = (gradient - outputs * along) * scale * opening * (1 + sums * (1 - opening))
        tl.store(by_sums + token * HEADS * WIDTH + channel, gradient, inside)
        for back in tl.static_range(TAPS):
            inputs = tl.load(qkv + (token - back) * stride + channel, inside & (position >= back), 0).to(tl.float32)
            place = by_weight + (program * TAPS + TAPS - 1 - back) * HEADS * WIDTH + channel
            tl.store(place, tl.sum(gradient * inputs, 0, keep_dims=True), in_head)


@triton.jit(do_not_specialize=["tokens"])
def _input_gradient(
    by_sums,
    weight,
    positions,
    result,
    tokens,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, column = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK)[None, :]
    channel, in_head = tl.program_id(1) * WIDTH + column, column < WIDTH
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for ahead in tl.static_range(TAPS):
        has_read = tl.load(positions + token + ahead, token + ahead < tokens, -1) >= ahead
        gradient = tl.load(by_sums + (token + ahead) * HEADS * WIDTH + channel, has_read & in_head, 0).to(tl.float32)
        total += gradient * tl.load(weight + channel * TAPS + TAPS - 1 - ahead, in_head, 0).to(tl.float32)
    tl.store(result + token * HEADS * WIDTH + channel, total, (token < tokens) & in_head)
