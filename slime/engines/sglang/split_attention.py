# mypy: allow-untyped-defs
"""Split-KV attention of a few queries for each request, for the triton back end of SGLang 0.5.17.

That back end verifies a draft's guesses with its prefill kernel, which pads 4 queries to 128 rows for each query head
and walks a request's whole KV cache in one program. Here the query heads of a KV head share one tile, and several
programs share a request's cache. Triton reads an annotation as a type of its own, so only constants have one.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = 64 * 128  # the most elements of a tile of queries, so that it fits the shared memory of a small GPU
_SPLITS = 15
_BLOCK, _STAGES = 32, 5  # the best of 27 settings on an H100. The stages also hide the look-up of slots
_MASKED = tl.constexpr(-1e30)  # finite, so that a padded request gives no NaN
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
    rows = max(16, triton.next_power_of_2(group * (new.most if new else 1)))
    parts = _SPLITS + (new is not None)
    partials = query.new_empty(tokens, heads, parts, width, dtype=torch.float32)
    logsumexps = query.new_empty(tokens, heads, parts, dtype=torch.float32)
    shortest = min(128 * triton.cdiv(requests, 16), 512)  # a large batch fills the GPU with fewer splits
    own = (new.keys, new.values, new.starts, new.mask, new.mask_starts) if new else (None,) * 5
    strides = *query.stride()[:2], *cache.keys.stride()[:2], *cache.values.stride()[:2]
    sizes = kv_heads, group, width, rows, _SPLITS, parts, _BLOCK
    launch = {"num_warps": 2 if rows * width <= 2048 else 4, "num_stages": _STAGES}
    _partial[kv_heads, parts, requests](
        query, *cache, *own, partials, logsumexps, scale, shortest, *strides, *sizes, **launch
    )
    block = triton.next_power_of_2(parts)
    _combine[tokens, heads](partials, logsumexps, result, *result.stride()[:2], heads, width, parts, block, num_warps=1)


def with_split_verification(stock: Callable[..., None]) -> Callable[..., None]:
    """Wrap SGLang's `extend_attention_fwd`. Prefills, and whatever else these kernels do not know, stay with it."""

    def run(given: dict[str, Any]) -> bool:
        query, most = given["q_extend"], given["max_len_extend"]
        if not (given["is_causal"] and _fits(query, given, most)):
            return False
        keys, values = given["k_extend"].contiguous(), given["v_extend"].contiguous()
        new = NewTokens(keys, values, given["qo_indptr"], most, given["custom_mask"], given["mask_indptr"])
        attend(query, given["o_extend"], given["sm_scale"], _cache(given), new)
        return True

    return _trying(run, stock)


def with_split_decoding(stock: Callable[..., None]) -> Callable[..., None]:
    """Wrap SGLang's `decode_attention_fwd`."""

    def run(given: dict[str, Any]) -> bool:
        if not _fits(given["q"], given, 1):
            return False
        attend(given["q"], given["o"], given["sm_scale"], _cache(given))
        return True

    return _trying(run, stock)


def _trying(run: Callable[[dict[str, Any]], bool], stock: Callable[..., None]) -> Callable[..., None]:
    signature = inspect.signature(stock)

    @functools.wraps(stock)
    def either(*arguments: Any, **options: Any) -> None:
        given = signature.bind(*arguments, **options).arguments
        others = ((given[name], signature.parameters[name].default) for name in given.keys() - _KNOWN)
        is_plain = all(not isinstance(value, Tensor) and value == default for value, default in others)
        if not (is_plain and run(given)):
            stock(*arguments, **options)

    return either


def _cache(given: dict[str, Any]) -> Cache:
    return Cache(*(given[name] for name in "k_buffer v_buffer kv_indptr kv_indices k_scale v_scale".split()))


def _fits(query: Tensor, given: dict[str, Any], most_queries: int) -> bool:
    keys, values, (_, heads, width) = given["k_buffer"], given["v_buffer"], query.shape
    is_flat = keys.ndim == 3 and keys.shape == values.shape and width in (32, 64, 128, 256)
    return is_flat and query.element_size() == 2 and heads // keys.shape[1] * most_queries * max(width, 128) <= _TILE


@triton.jit
def _step(query, keys, values, is_visible, scale, peak, total, sums):
    scores = tl.where(is_visible, tl.dot(query, tl.trans(keys.to(query.dtype))) * scale, _MASKED)
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights, drop = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
    sums = tl.dot(weights.to(query.dtype), values.to(query.dtype), sums * drop[:, None])
    return new_peak, total * drop + tl.sum(weights, 1), sums


@triton.jit(do_not_specialize=["shortest"])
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
    shortest,
    query_stride,
    query_head_stride,
    key_stride,
    key_head_stride,
    value_stride,
    value_head_stride,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Attend to one of SPLITS runs of a request's cached tokens or, as the part after those, to its new tokens."""
    kv_head, part, request = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    first, count = request.to(tl.int64), 1
    if new_starts is not None:
        first = tl.load(new_starts + request).to(tl.int64)
        count = tl.load(new_starts + request + 1) - first
    row, column = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    token, head = row // GROUP, kv_head * GROUP + row % GROUP
    is_row, place = token < count, ((first + token) * KV_HEADS * GROUP + head) * PARTS + part
    start = tl.load(starts + request)
    length = (tl.load(starts + request + 1) - start).to(tl.int32)
    split = tl.cdiv(tl.maximum(tl.cdiv(length, SPLITS), shortest), BLOCK) * BLOCK
    begin, end = part * split, tl.minimum(part * split + split, length)
    if (begin >= end) & (part < SPLITS):
        tl.store(logsumexps + place, -float("inf"), is_row)
        return
    rows = queries + ((first + token) * query_stride + head * query_head_stride)[:, None] + column
    query = tl.load(rows, is_row[:, None], 0)
    peak, total = tl.full([ROWS], _MASKED, tl.float32), tl.zeros([ROWS], tl.float32)
    sums = tl.zeros([ROWS, WIDTH], tl.float32)
    # A GPU converts FP8 to float16 in one instruction, and to bfloat16 in several.
    narrow = query.to(tl.float16) if keys.dtype.element_ty.is_fp8() else query
    for offset in range(begin, end, BLOCK):
        index = offset + tl.arange(0, BLOCK)
        slot = tl.load(slots + start + index, index < end, 0).to(tl.int64)[:, None]
        key = tl.load(keys + slot * key_stride + kv_head * key_head_stride + column, index[:, None] < end, 0.0)
        value = tl.load(values + slot * value_stride + kv_head * value_head_stride + column, index[:, None] < end, 0.0)
        peak, total, sums = _step(narrow, key, value, index[None, :] < end, scale * key_scale, peak, total, sums)
    sums *= value_scale
    if new_starts is not None:  # noqa: SIM102, as only this condition is known when Triton compiles
        if part == SPLITS:
            other = tl.arange(0, ROWS)
            own, is_own = ((first + other)[:, None] * KV_HEADS + kv_head) * WIDTH + column, other[:, None] < count
            is_pair = is_row[:, None] & (other[None, :] < count)
            if mask is None:
                is_visible = is_pair & (other[None, :] <= token[:, None])
            else:
                flags = mask + tl.load(mask_starts + request) + token[:, None] * (length + count) + length
                is_visible = tl.load(flags + other[None, :], is_pair, 0) != 0
            own_keys, own_values = tl.load(new_keys + own, is_own, 0), tl.load(new_values + own, is_own, 0)
            peak, total, sums = _step(query, own_keys, own_values, is_visible, scale, peak, total, sums)
    tl.store(partials + place[:, None] * WIDTH + column, sums / total[:, None], is_row[:, None])
    tl.store(logsumexps + place, peak + tl.log(total), is_row)


@triton.jit
def _combine(
    partials,
    logsumexps,
    result,
    stride,
    head_stride,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
):
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    part, column = tl.arange(0, BLOCK), tl.arange(0, WIDTH)
    place = (token * HEADS + head) * PARTS + part
    logs = tl.load(logsumexps + place, part < PARTS, -float("inf"))
    weights = tl.exp(logs - tl.maximum(tl.max(logs), _MASKED))
    sums = tl.load(partials + place[:, None] * WIDTH + column[None, :], weights[:, None] > 0, 0)
    mean = tl.sum(sums * weights[:, None], 0) / tl.maximum(tl.sum(weights), 1.0)
    tl.store(result + token * stride + head * head_stride + column, mean)
