# mypy: allow-untyped-defs
"""`SelectionKernels` in Triton. They run beside the forward and backward passes, and take GPU time from those."""

import threading

import torch
import triton
import triton.language as tl

from slime.core.units import cdiv
from slime.trainer.adam_state import State
from slime.trainer.adamw import SelectionKernels, UpdateBound

_BLOCK = 1024
_KINDS = ("values", "exp_avg", "exp_avg_sq", "remainder")
_launching = threading.Lock()  # a first launch compiles and loads, which is not safe in several threads


class FusedSelectionKernels(SelectionKernels):
    def join(self, values: torch.Tensor, remainder: torch.Tensor, old: State | None) -> torch.Tensor:
        masters, length = torch.empty_like(values, dtype=torch.int32), len(values)
        with _launching:
            _join[cdiv(length, _BLOCK),](masters, values.view(torch.int16), remainder, length, _BLOCK)
            if old and (count := len(old["index"])):
                bits = old["values"].view(torch.int16)
                _join_at[cdiv(count, _BLOCK),](masters, bits, remainder, old["index"], count, _BLOCK)
        return masters.view(torch.float32)

    def split(
        self, masters: torch.Tensor, values: torch.Tensor, state: State, bound: UpdateBound, capacity: int
    ) -> tuple[State | None, int]:
        whole, counts = state | {"values": values}, masters.new_zeros(2, dtype=torch.int32)
        selection = {"index": counts.new_empty(capacity)} | {kind: whole[kind].new_empty(capacity) for kind in _KINDS}
        tensors = masters, *(whole[kind] for kind in _KINDS), *selection.values(), counts
        with _launching:
            _split[cdiv(len(values), _BLOCK),](*tensors, len(values), capacity, *bound, _BLOCK)
        if counts.is_cuda:  # a copy to pageable memory would hold up the launches of other threads
            counts = counts.to("cpu", non_blocking=True)
            torch.cuda.current_stream().synchronize()
        count, wrong = counts.tolist()
        return {kind: tensor[:count] for kind, tensor in selection.items()} if count <= capacity else None, wrong


@triton.jit
def _join(masters, values, remainders, length, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < length
    high, low = tl.load(values + index, inside).to(tl.int32), tl.load(remainders + index, inside).to(tl.int32)
    tl.store(masters + index, (high << 16) + low, inside)


@triton.jit(do_not_specialize=["count"])
def _join_at(masters, values, remainders, indices, count, BLOCK: tl.constexpr):
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = place < count
    index = tl.load(indices + place, inside)
    high, low = tl.load(values + place, inside).to(tl.int32), tl.load(remainders + index, inside).to(tl.int32)
    tl.store(masters + index, (high << 16) + low, inside)


@triton.jit
def _rounded(masters):
    return (masters.to(tl.int32, bitcast=True) + 0x8000) >> 16


# From tensors that it knows to be aligned, Triton would load vectors, and transpose them in shared memory to store.
@triton.jit(do_not_specialize=["capacity"], do_not_specialize_on_alignment=range(5))
def _split(
    masters,
    values,
    means,
    squares,
    remainders,
    out_indices,
    out_values,
    out_means,
    out_squares,
    out_remainders,
    counts,
    length,
    capacity,
    scale,
    fresh,
    beta1,
    beta2,
    floor,
    relative,
    BLOCK: tl.constexpr,
):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = index < length
    master, value = tl.load(masters + index, inside), tl.load(values + index, inside)
    mean, square = tl.load(means + index, inside), tl.load(squares + index, inside)
    remainder = master.to(tl.int32, bitcast=True).to(tl.int16)
    tl.store(remainders + index, remainder, inside)
    differs = inside & (_rounded(master) != value.to(tl.int16, bitcast=True).to(tl.int32))
    wrong = tl.sum(differs.to(tl.int32))
    tl.atomic_add(counts + 1, wrong, wrong > 0, sem="relaxed")

    momentum = beta1 * mean.to(tl.float32) * tl.rsqrt(beta2 * square.to(tl.float32) + floor)
    distance = scale * tl.sqrt(fresh + momentum * momentum) + relative * tl.abs(master)
    chosen = inside & (_rounded(master - distance) != _rounded(master + distance))
    ones = chosen.to(tl.int32)  # blocks take their places in any order, which no result depends on
    place = tl.atomic_add(counts, tl.sum(ones), sem="relaxed") + tl.cumsum(ones) - 1
    kept = chosen & (place < capacity)
    tl.store(out_indices + place, index, kept)
    tl.store(out_values + place, value, kept)
    tl.store(out_means + place, mean, kept)
    tl.store(out_squares + place, square, kept)
    tl.store(out_remainders + place, remainder, kept)
