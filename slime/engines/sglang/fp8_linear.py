# mypy: allow-untyped-defs
"""Block-wise FP8 linear layers for an engine without DeepGEMM, on a Hopper GPU.

cuBLAS multiplies many rows. Its tiles would leave most of the GPU idle in a decode step, which has a Triton kernel with
smaller tiles and split-K. Activations are rounded as `slime.layers.kernels.fp8.quantize_rows` does.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from slime.core.units import round_up
from slime.layers import fp8
from slime.layers.kernels.fp8 import E4M3
from slime.layers.kernels.fp8_programs import scales_of

_BLOCK = tl.constexpr(fp8.BLOCK)
_ROW_UNIT, _QUANTIZED_ROWS, _ADDED_AT_ONCE = 16, 8, 1024
_PROGRAMS = 264  # two for each SM of an H100
_FEWEST_CUBLAS_TILES = 48


class Tiling(NamedTuple):
    rows: int
    columns: int
    splits: int  # of the sum
    stages: int


def linear(inputs: Tensor, weight: Tensor, weight_scales: Tensor, swiglu: bool = False) -> Tensor:
    """Multiply a matrix, or the SwiGLU of its halves, with the transpose of a weight of whole blocks."""
    values, scales = quantize(inputs, swiglu)
    (rows, depth), width = values.shape, len(weight)
    tiling = tiling_of(rows, width, depth)
    if tiling is None:
        return torch._scaled_mm(values, weight.T, scales.T, weight_scales.T, out_dtype=inputs.dtype)[: len(inputs)]
    outputs = inputs.new_empty(rows, width)
    partials = outputs if tiling.splits == 1 else inputs.new_empty(tiling.splits, rows, width, dtype=torch.float32)
    left = TensorDescriptor.from_tensor(values, [tiling.rows, fp8.BLOCK])
    right = TensorDescriptor.from_tensor(weight, [tiling.columns, fp8.BLOCK])
    launch = _multiply[-(-rows // tiling.rows), width // tiling.columns, tiling.splits]
    launch(left, scales, right, weight_scales, partials, rows, width, depth, tiling.rows, tiling.columns, tiling.stages)
    if tiling.splits > 1:
        _add_up[(rows * width // _ADDED_AT_ONCE,)](partials, outputs, rows * width, tiling.splits, _ADDED_AT_ONCE)
    return outputs[: len(inputs)]


def quantize(inputs: Tensor, swiglu: bool = False) -> tuple[Tensor, Tensor]:
    """Return activations in FP8, and their scales as [runs, rows]. The rows are padded with zeros, as cuBLAS needs."""
    rows, depth = round_up(len(inputs), _ROW_UNIT), inputs.shape[1] // 2 if swiglu else inputs.shape[1]
    values = inputs.new_empty(rows, depth, dtype=E4M3)
    scales = inputs.new_empty(depth // fp8.BLOCK, rows, dtype=torch.float32)
    launch = _quantize[(scales.numel() // _QUANTIZED_ROWS,)]
    launch(inputs.contiguous(), values, scales, len(inputs), rows, depth, swiglu, _QUANTIZED_ROWS)
    return values, scales


def tiling_of(rows: int, width: int, depth: int) -> Tiling | None:
    """Return the Triton kernel's settings, or None for cuBLAS. The rule is from a sweep at 4B and 8B on an H100."""
    if rows > 64 and -(-rows // 128) * (width // 128) >= _FEWEST_CUBLAS_TILES and depth % fp8.CUBLAS_DEPTH == 0:
        return None
    height, columns = 16 if rows <= 16 else 32 if rows <= 32 else 64, 64 if rows <= 128 else 128
    tiles = -(-rows // height) * (width // columns)
    splits = max(1, min(_PROGRAMS // tiles, 4, depth // (4 * fp8.BLOCK)))
    return Tiling(height, columns, splits, 6 if tiles <= _PROGRAMS and columns == 64 else 4)


@triton.jit(do_not_specialize=["given_rows", "depth"])
def _quantize(inputs, values, scales, given_rows, rows, depth, SWIGLU: tl.constexpr, ROWS: tl.constexpr):
    runs = depth // _BLOCK
    run, row = tl.program_id(0) % runs, (tl.program_id(0) // runs).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column, is_given = tl.arange(0, _BLOCK), row[:, None] < given_rows
    own = inputs + (row[:, None] * runs * (2 if SWIGLU else 1) + run) * _BLOCK + column
    tile = tl.load(own, is_given, 0).to(tl.float32)
    if SWIGLU:
        up = tl.load(own + runs * _BLOCK, is_given, 0).to(tl.float32)
        tile = (tile * tl.sigmoid(tile) * up).to(inputs.dtype.element_ty).to(tl.float32)  # rounded as if it were stored
    scale = scales_of(tl.max(tl.abs(tile), 1))
    tl.store(scales + run * rows + row, scale)
    rounded = (tile * tl.div_rn(1.0, scale)[:, None]).to(tl.float8e4nv)
    tl.store(values + (row[:, None] * runs + run) * _BLOCK + column, rounded)


@triton.jit
def _multiply(
    values,
    scales,
    weight,
    weight_scales,
    outputs,
    rows,
    width,
    depth,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STAGES: tl.constexpr,
):
    """Compute one split of one tile. The tensor cores' left operand has 64 rows, so fewer go on the right."""
    top, left, split, splits = tl.program_id(0) * ROWS, tl.program_id(1) * COLUMNS, tl.program_id(2), tl.num_programs(2)
    row, column, steps = top + tl.arange(0, ROWS), left + tl.arange(0, COLUMNS), depth // _BLOCK
    # The quotient is 0. It makes the weight's scale a vector, which Triton prefetches, unlike a scalar.
    block_scales = weight_scales + left // _BLOCK * steps + row // (rows + ROWS)
    total = tl.zeros((COLUMNS, ROWS) if ROWS < 64 else (ROWS, COLUMNS), tl.float32)
    for step in tl.range(split * steps // splits, (split + 1) * steps // splits, num_stages=STAGES):
        own, other = values.load([top, step * _BLOCK]), weight.load([left, step * _BLOCK])
        scale = tl.load(scales + step * rows + row % rows) * tl.load(block_scales + step)
        if ROWS < 64:
            total += tl.dot(other, own.T) * scale
        else:
            total += tl.dot(own, other.T) * scale[:, None]
    if ROWS < 64:
        total = total.T
    tl.store(outputs + (split * rows + row[:, None]).to(tl.int64) * width + column, total, row[:, None] < rows)


@triton.jit
def _add_up(partials, outputs, size, SPLITS: tl.constexpr, RUN: tl.constexpr):
    place = tl.program_id(0) * RUN + tl.arange(0, RUN)
    total = tl.load(partials + place)
    for split in tl.static_range(1, SPLITS):
        total += tl.load(partials + split * size + place)
    tl.store(outputs + place, total)
