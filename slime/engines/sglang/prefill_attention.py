# mypy: allow-untyped-defs
"""Prefill attention for the triton back end of SGLang 0.5.17, on a Hopper GPU.

That back end's kernel waits for each load, masks each block, and with an FP8 cache rounds the queries to FP8 too.
"""

from collections.abc import Callable
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from slime.engines.sglang.split_attention import LOG2_E, MASKED, Cache, NewTokens, cache_of, fits, trying

_ROWS, _BLOCK, _WIDEST = 128, 64, 128


def prefill(query: Tensor, result: Tensor, scale: float, cache: Cache, new: NewTokens) -> None:
    """Write causal attention to cached and new tokens into `result`. Both are [tokens, heads, head dim]."""
    (_, heads, width), kv_heads = query.shape, cache.keys.shape[1]
    strides = *(tensor.stride(0) for tensor in (query, result, new.keys, new.values)), *cache.keys.stride()[:2]
    sizes = heads // kv_heads, width, _ROWS, _BLOCK
    launch = _prefill[heads, -(-new.most // _ROWS), len(new.starts) - 1]
    launch(query, result, *cache, *new[:3], scale * LOG2_E, *strides, *sizes, num_warps=8, num_stages=3)


def with_pipelined_prefill(stock: Callable[..., None]) -> Callable[..., None]:
    """Wrap SGLang's `extend_attention_fwd`."""

    def run(given: dict[str, Any]) -> bool:
        query, is_causal = given["q_extend"], given["is_causal"] and given["custom_mask"] is None
        if not (is_causal and fits(query, given, 1) and query.shape[2] == query.stride(1) <= _WIDEST):
            return False
        new = NewTokens(given["k_extend"], given["v_extend"], given["qo_indptr"], given["max_len_extend"])
        prefill(query, given["o_extend"], given["sm_scale"], cache_of(given), new)
        return True

    return trying(run, stock)


@triton.jit
def _step(query, keys, values, is_visible, scale, peak, total, sums):
    """An online-softmax step that scales after masking. Unlike split-KV's, it needs a visible key in each row."""
    scores = tl.dot(query, tl.trans(keys.to(query.dtype)))
    if is_visible is not None:
        scores = tl.where(is_visible, scores, MASKED)
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    weights, drop = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
    sums = tl.dot(weights.to(query.dtype), values.to(query.dtype), sums * drop[:, None])
    return new_peak, total * drop + tl.sum(weights, 1), sums


@triton.jit
def _prefill(
    queries,
    result,
    keys,
    values,
    starts,
    slots,
    key_scale,
    value_scale,
    new_keys,
    new_values,
    new_starts,
    scale,
    QUERY_STRIDE: tl.constexpr,
    RESULT_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    SLOT_STRIDE: tl.constexpr,
    HEAD_STRIDE: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Attend to the cached tokens, the new ones before the tile, and its own. The longest programs start first."""
    head, top, request = tl.program_id(0), (tl.num_programs(1) - 1 - tl.program_id(1)) * ROWS, tl.program_id(2)
    first = tl.load(new_starts + request).to(tl.int64)
    count = (tl.load(new_starts + request + 1) - first).to(tl.int32)
    if top >= count:
        return
    row, column, within = top + tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :], tl.arange(0, BLOCK)
    query = tl.load(queries + (first + row) * QUERY_STRIDE + head * WIDTH + column, row < count, 0)
    peak, total = tl.full([ROWS], MASKED, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    narrow = query.to(tl.float16) if keys.dtype.element_ty.is_fp8() else query
    start, stop = tl.load(starts + request).to(tl.int32), tl.load(starts + request + 1).to(tl.int32)
    for offset in range(start, stop, BLOCK):
        slot = tl.load(slots + tl.minimum(offset + within, stop - 1)).to(tl.int64)[:, None]
        place = slot * SLOT_STRIDE + head // GROUP * HEAD_STRIDE + column
        is_visible = offset + within[None, :] < stop
        peak, total, sums = _step(
            narrow, tl.load(keys + place), tl.load(values + place), is_visible, scale * key_scale, peak, total, sums
        )
    sums *= value_scale
    new_keys += first * KEY_STRIDE + head // GROUP * WIDTH
    new_values += first * VALUE_STRIDE + head // GROUP * WIDTH
    for offset in range(0, top, BLOCK):
        token = offset + within[:, None]
        key, value = (
            tl.load(new_keys + token * KEY_STRIDE + column),
            tl.load(new_values + token * VALUE_STRIDE + column),
        )
        peak, total, sums = _step(query, key, value, None, scale, peak, total, sums)
    for offset in range(top, tl.minimum(top + ROWS, count), BLOCK):
        token = tl.minimum(offset + within, count - 1)[:, None]
        key, value = (
            tl.load(new_keys + token * KEY_STRIDE + column),
            tl.load(new_values + token * VALUE_STRIDE + column),
        )
        peak, total, sums = _step(query, key, value, offset + within[None, :] <= row, scale, peak, total, sums)
    tl.store(result + (first + row) * RESULT_STRIDE + head * WIDTH + column, sums / total[:, None], row < count)
