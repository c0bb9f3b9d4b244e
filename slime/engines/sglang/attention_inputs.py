# mypy: allow-untyped-defs
"""The steps between the QKV projection and attention, a kernel each: QK norm with RoPE, and an FP8 cache's write."""

import triton
import triton.language as tl
from torch import Tensor


def norm_and_rotate(
    mixed: Tensor, kv_heads: int, norms: tuple[Tensor, Tensor], epsilon: float, cos_sin: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Split [tokens, queries + keys + values] into three contiguous tensors, with RMSNorm and RoPE on the first two.

    `norms` are the weights for queries and keys. A row of `cos_sin` has a position's cosines, and then its sines.
    """
    tokens, width = len(mixed), len(norms[0])
    heads = mixed.shape[1] // width - 2 * kv_heads
    query, key, value = (mixed.new_empty(tokens, count * width) for count in (heads, kv_heads, kv_heads))
    _norm_and_rotate[(tokens,)](
        mixed, query, key, value, *norms, cos_sin, positions, epsilon, mixed.stride(0), heads, kv_heads, width
    )
    return query, key, value


def store(keys: Tensor, values: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor) -> None:
    """Round each token's keys and values to the caches' dtype, and write them to its slot. Slot 0 is for padding."""
    strides = keys.stride(0), values.stride(0), slots.stride(0), key_cache.stride(0)
    _store[(len(slots),)](keys, values, key_cache, value_cache, slots, len(key_cache), *strides, keys.shape[1])


@triton.constexpr_function
def _padded(count):
    return 1 << (count - 1).bit_length()  # SGLang replaces `triton.next_power_of_2` with one that no kernel may call


@triton.jit
def _norm_and_rotate_heads(source, target, norm, cos, sin, epsilon, HEADS: tl.constexpr, HALF: tl.constexpr):
    head, column = tl.arange(0, _padded(HEADS))[:, None], tl.arange(0, HALF)
    place, is_head = head * 2 * HALF + column, head < HEADS
    dtype: tl.constexpr = source.dtype.element_ty
    low, high = tl.load(source + place, is_head).to(tl.float32), tl.load(source + HALF + place, is_head).to(tl.float32)
    factor = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
    low = (low * factor * tl.load(norm + column)).to(dtype).to(tl.float32)  # rounded as if it were stored
    high = (high * factor * tl.load(norm + HALF + column)).to(dtype).to(tl.float32)
    tl.store(target + place, low * cos - high * sin, is_head)
    tl.store(target + HALF + place, high * cos + low * sin, is_head)


@triton.jit
def _copy(source, target, SIZE: tl.constexpr):
    place = tl.arange(0, _padded(SIZE))
    tl.store(target + place, tl.load(source + place, place < SIZE).to(target.dtype.element_ty), place < SIZE)


@triton.jit
def _norm_and_rotate(
    mixed,
    queries,
    keys,
    values,
    query_norm,
    key_norm,
    cos_sin,
    positions,
    epsilon,
    STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    angles = cos_sin + tl.load(positions + token) * WIDTH + tl.arange(0, WIDTH // 2)
    cos, sin, own = tl.load(angles), tl.load(angles + WIDTH // 2), mixed + token * STRIDE
    _norm_and_rotate_heads(own, queries + token * HEADS * WIDTH, query_norm, cos, sin, epsilon, HEADS, WIDTH // 2)
    own, place = own + HEADS * WIDTH, token * KV_HEADS * WIDTH
    _norm_and_rotate_heads(own, keys + place, key_norm, cos, sin, epsilon, KV_HEADS, WIDTH // 2)
    _copy(own + KV_HEADS * WIDTH, values + place, KV_HEADS * WIDTH)


@triton.jit(debug=True)  # or the assertion would be left out
def _store(
    keys,
    values,
    key_cache,
    value_cache,
    slots,
    count,
    key_stride,
    value_stride,
    slot_stride,
    cache_stride,
    SIZE: tl.constexpr,
):
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token * slot_stride).to(tl.int64)
    tl.device_assert((slot >= 0) & (slot < count), "A slot lies outside the KV cache.")
    if slot != 0:
        _copy(keys + token * key_stride, key_cache + slot * cache_stride, SIZE)
        _copy(values + token * value_stride, value_cache + slot * cache_stride, SIZE)
