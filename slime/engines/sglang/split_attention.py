# mypy: allow-untyped-defs
"""Split-KV attention of a few queries for each request, for the triton back end of SGLang 0.5.17.

That back end verifies a draft's guesses with its prefill kernel, which pads 4 queries to 128 rows for each query head
and walks a request's whole KV cache in one program. Here the query heads of a KV head share one tile, and several
programs share a request's cache.

The batch's cached tokens, laid end to end, are cut at equal distances. A request gets one part more than it has cuts,
so programs have similar work whatever the lengths, and a CUDA graph's fixed grid has few idle ones. Each part's place
follows from the request's start alone. Triton reads an annotation as a type of its own, so only constants have one.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from slime.core.units import next_power_of_2

_TILE = 64 * 128  # the most elements of a tile of queries, so that it fits the shared memory of a small GPU
_BLOCK, _STAGES = 32, 5  # the best in a sweep on an H100. The stages also hide the look-up of slots
_PROGRAMS, _PARTS_OF_A_REQUEST, _SHORTEST_PART = 512, 2, tl.constexpr(128)
LOG2_E = math.log2(math.e)  # scores and logsumexps are in base 2, which saves a product
MASKED = tl.constexpr(-1e30)  # finite, so that a padded request gives no NaN
# SGLang's arguments that these kernels take or that change no result. Any other must have its default.
_KNOWN = set(
    """q k_buffer v_buffer o kv_indptr kv_indices sm_scale k_scale v_scale page_size q_extend k_extend v_extend o_extend
    qo_indptr custom_mask is_causal mask_indptr max_len_extend attn_logits attn_lse num_kv_splits max_kv_splits
    use_pdl""".split()
)


class Cache(NamedTuple):
    keys: Tensor  # [slots, KV heads, head dim]
    values: Tensor
    starts: Tensor  # of each request in `slots`
    slots: Tensor
    key_scale: float = 1.0  # what an FP8 cache was divided by
    value_scale: float = 1.0


class NewTokens(NamedTuple):
    """The queries' own keys and values, which the cache does not list."""

    keys: Tensor
    values: Tensor
    starts: Tensor  # of each request
    most: int  # tokens of one request
    mask: Tensor | None = None  # for each request, [new tokens, cached and new tokens], flat; None is causal
    mask_starts: Tensor | None = None


def attend(query: Tensor, result: Tensor, scale: float, cache: Cache, new: NewTokens | None = None) -> None:
    """Write attention into `result`. Both are [tokens, heads, head dim]. Without `new`, a request has one query."""
    (tokens, heads, width), kv_heads = query.shape, cache.keys.shape[1]
    requests, group = tokens if new is None else len(new.starts) - 1, heads // kv_heads
    rows = max(16, next_power_of_2(group * (new.most if new else 1)))
    used, cuts = rows if new else group, -(-_PROGRAMS // kv_heads) + _PARTS_OF_A_REQUEST * requests
    parts = cuts + requests * (2 if new else 1)
    partials = query.new_empty(parts, kv_heads, used, width, dtype=torch.float32)
    logsumexps = query.new_empty(parts, kv_heads, used, dtype=torch.float32)
    own = (new.keys, new.values, new.starts, new.mask, new.mask_starts) if new else (None,) * 5
    if cache.values.dtype == torch.float8_e4m3fn:  # a GPU transposes tiles of 16-bit elements, but not of bytes
        cache = cache._replace(values=cache.values.view(torch.int16))
    scalars = scale * LOG2_E, requests, cuts, *query.stride()[:2], *cache.keys.stride()[:2], *cache.values.stride()[:2]
    sizes = kv_heads, group, width, used
    tiles = rows, _BLOCK, max(512, next_power_of_2(requests))
    launch = {"num_warps": 1 if rows * width <= 2048 else 4, "num_stages": _STAGES}
    _partial[kv_heads, parts](query, *cache, *own, partials, logsumexps, *scalars, *sizes, *tiles, **launch)
    combine, at_once = _combine[requests, kv_heads * used], 4 if requests > 32 else 32
    combine(
        partials, logsumexps, cache.starts, own[2], result, cuts, *result.stride()[:2], *sizes, at_once, num_warps=1
    )


def with_split_verification(stock: Callable[..., None]) -> Callable[..., None]:
    """Wrap SGLang's `extend_attention_fwd`. Prefills, and whatever else these kernels do not know, stay with it."""

    def run(given: dict[str, Any]) -> bool:
        query, most = given["q_extend"], given["max_len_extend"]
        if not (given["is_causal"] and fits(query, given, most)):
            return False
        keys, values = given["k_extend"].contiguous(), given["v_extend"].contiguous()
        new = NewTokens(keys, values, given["qo_indptr"], most, given["custom_mask"], given["mask_indptr"])
        attend(query, given["o_extend"], given["sm_scale"], cache_of(given), new)
        return True

    return trying(run, stock)


def with_split_decoding(stock: Callable[..., None]) -> Callable[..., None]:
    """Wrap SGLang's `decode_attention_fwd`."""

    def run(given: dict[str, Any]) -> bool:
        is_listed = len(given["q"]) < len(given["kv_indptr"])  # DP attention pads a draft's batch after listing it
        if not (is_listed and fits(given["q"], given, 1)):
            return False
        attend(given["q"], given["o"], given["sm_scale"], cache_of(given))
        return True

    return trying(run, stock)


def trying(run: Callable[[dict[str, Any]], bool], stock: Callable[..., None]) -> Callable[..., None]:
    """Return a function that gives `run` its arguments by name, and calls `stock` if that returns False."""
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def either(*arguments: Any, **options: Any) -> None:
        given = signature.bind(*arguments, **options).arguments
        others = ((given[name], signature.parameters[name].default) for name in given.keys() - _KNOWN)
        is_plain = all(not isinstance(value, Tensor) and value == default for value, default in others)
        if not (is_plain and run(given)):
            stock(*arguments, **options)

    return either


def cache_of(given: dict[str, Any]) -> Cache:
    return Cache(*(given[name] for name in "k_buffer v_buffer kv_indptr kv_indices k_scale v_scale".split()))


def fits(query: Tensor, given: dict[str, Any], most_queries: int) -> bool:
    keys, values, (_, heads, width) = given["k_buffer"], given["v_buffer"], query.shape
    is_flat = keys.ndim == 3 and keys.shape == values.shape and width in (32, 64, 128, 256)
    return is_flat and query.element_size() == 2 and heads // keys.shape[1] * most_queries * max(width, 128) <= _TILE


@triton.jit
def _softmax_step(query, keys, is_visible, scale, peak, total):
    scores = tl.where(is_visible, tl.dot(query, tl.trans(keys.to(query.dtype))) * scale, MASKED)
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, drop = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
    return weights.to(query.dtype), drop[:, None], new_peak, total * drop + tl.sum(weights, 1)


@triton.jit
def _unpack(pairs, HALF: tl.constexpr):
    """Return the "low" or "high" E4M3 number of each pair, in float16. This converts two at once."""
    gather: tl.constexpr = "{.reg .b32 t; .reg .b16 low, high; prmt.b32 t, $1, 0, 0x3120; mov.b32 {low, high}, t;"
    code: tl.constexpr = gather + "cvt.rn.f16x2.e4m3x2 $0, " + HALF + ";}"
    return tl.inline_asm_elementwise(code, "=r,r", [pairs], tl.float16, True, 2)


@triton.jit
def _part_length(starts, requests, cuts):
    return tl.maximum(tl.cdiv(tl.load(starts + requests).to(tl.int32), cuts), _SHORTEST_PART)


@triton.jit(do_not_specialize=["requests", "cuts"])
def _partial(
    queries,
    keys,
    values,
    starts,
    slots,
    key_scale,
    value_scale,
    new_keys,
    new_values,
    new_starts,
    mask,
    mask_starts,
    partials,
    logsumexps,
    scale,
    requests,
    cuts,
    query_stride,
    query_head_stride,
    key_stride: tl.constexpr,
    key_head_stride: tl.constexpr,
    value_stride: tl.constexpr,
    value_head_stride: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    USED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    REQUESTS: tl.constexpr,
):
    """Attend to one run of a request's cached tokens or, as the part after those, to its new tokens."""
    kv_head, part = tl.program_id(0), tl.program_id(1)
    UNCUT: tl.constexpr = 1 if new_starts is None else 2  # the parts of a request without a cut
    each, unit = tl.arange(0, REQUESTS), _part_length(starts, requests, cuts)
    is_before = tl.load(starts + 1 + each, each < requests, 0).to(tl.int32) < (part + 1 - UNCUT * (each + 1)) * unit
    request = tl.sum((is_before & (each < requests)).to(tl.int32))
    if request == requests:
        return
    start, stop = tl.load(starts + request).to(tl.int32), tl.load(starts + request + 1).to(tl.int32)
    length, splits, own_part = stop - start, stop // unit - start // unit + 1, part - start // unit - UNCUT * request
    split = tl.cdiv(tl.cdiv(length, splits), BLOCK) * BLOCK
    begin, end = own_part * split, tl.minimum(own_part * split + split, length)
    first, count = request.to(tl.int64), 1
    if new_starts is not None:
        first = tl.load(new_starts + request).to(tl.int64)
        count = tl.load(new_starts + request + 1) - first
    row, column, half = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :], tl.arange(0, WIDTH // 2)[None, :]
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    is_row, place = token < count, (part * KV_HEADS + kv_head).to(tl.int64) * USED + row
    rows = queries + ((first + token) * query_stride + head * query_head_stride)[:, None] + column
    query = tl.load(rows, is_row[:, None], 0)
    peak, total = tl.full([ROWS], MASKED, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    even, odd = tl.zeros([ROWS, WIDTH // 2], tl.float32), tl.zeros([ROWS, WIDTH // 2], tl.float32)
    # A GPU converts FP8 to float16 in one instruction, and to bfloat16 in several.
    narrow = query.to(tl.float16) if keys.dtype.element_ty.is_fp8() else query
    keys += kv_head.to(tl.int64) * key_head_stride
    values += kv_head.to(tl.int64) * value_head_stride
    for offset in range(begin, end, BLOCK):
        index = offset + tl.arange(0, BLOCK)
        slot = tl.load(slots + start + tl.minimum(index, end - 1)).to(tl.int32).to(tl.int64)[:, None]
        key = tl.load(keys + slot * key_stride + column)
        weights, drop, peak, total = _softmax_step(narrow, key, index[None, :] < end, scale * key_scale, peak, total)
        if values.dtype.element_ty == tl.int16:
            pairs = tl.load(values + slot * value_stride + half)
            even = tl.dot(weights, _unpack(pairs, "low"), even * drop)
            odd = tl.dot(weights, _unpack(pairs, "high"), odd * drop)
        else:
            sums = tl.dot(weights, tl.load(values + slot * value_stride + column).to(narrow.dtype), sums * drop)
    if values.dtype.element_ty == tl.int16:
        sums = tl.interleave(even, odd)
    sums *= value_scale
    if new_starts is not None:  # noqa: SIM102, as only this condition is known when Triton compiles
        if own_part == splits:
            other = tl.arange(0, ROWS)
            own, is_own = ((first + other)[:, None] * KV_HEADS + kv_head) * WIDTH + column, other[:, None] < count
            is_pair = is_row[:, None] & (other[None, :] < count)
            if mask is None:
                is_visible = is_pair & (other[None, :] <= token[:, None])
            else:
                flags = mask + tl.load(mask_starts + request) + token[:, None] * (length + count) + length
                is_visible = tl.load(flags + other[None, :], is_pair, 0) != 0
            own_keys, own_values = tl.load(new_keys + own, is_own, 0), tl.load(new_values + own, is_own, 0)
            own_weights, _, peak, total = _softmax_step(query, own_keys, is_visible, scale, peak, total)
            sums = tl.dot(own_weights, own_values)
    total = tl.maximum(total, 1.0)  # 0 in an empty part
    tl.store(partials + place[:, None] * WIDTH + column, sums / total[:, None], is_row[:, None])
    tl.store(logsumexps + place, peak + tl.log2(total), is_row)


@triton.jit(do_not_specialize=["cuts"])
def _combine(
    partials,
    logsumexps,
    starts,
    new_starts,
    result,
    cuts,
    stride,
    head_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    USED: tl.constexpr,
    BLOCK: tl.constexpr,
):
    request, kv_head, row = tl.program_id(0), tl.program_id(1) // USED, tl.program_id(1) % USED
    UNCUT: tl.constexpr = 1 if new_starts is None else 2
    token, head, column = request.to(tl.int64), kv_head * GROUP + row % GROUP, tl.arange(0, WIDTH)
    if new_starts is not None:
        token = tl.load(new_starts + request).to(tl.int64) + row // GROUP
        if token >= tl.load(new_starts + request + 1):
            return
    unit = _part_length(starts, tl.num_programs(0), cuts)
    begin = tl.load(starts + request).to(tl.int32) // unit + UNCUT * request
    end = tl.load(starts + request + 1).to(tl.int32) // unit + UNCUT * (request + 1)
    peak, total, sums = tl.full([], MASKED, tl.float32), 0.0, tl.zeros([WIDTH], tl.float32)
    for offset in range(begin, end, BLOCK):
        part = offset + tl.arange(0, BLOCK)
        place = (part * KV_HEADS + kv_head).to(tl.int64) * USED + row
        logs = tl.load(logsumexps + place, part < end, -float("inf"))
        means = tl.load(partials + place[:, None] * WIDTH + column, part[:, None] < end, 0)
        new_peak = tl.maximum(peak, tl.max(logs))
        weights, drop = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        peak, total, sums = new_peak, total * drop + tl.sum(weights), sums * drop + tl.sum(means * weights[:, None], 0)
    tl.store(result + token * stride + head * head_stride + column, sums / total)
