"""`Fp8Kernels` for a Hopper GPU. One pass over an operand gives it and its transpose, and cuBLAS multiplies.

Torch's grouped FP8 GEMM has only a scale for each row, which is not how an engine rounds. So experts have kernels here.
"""

import torch
from torch import Tensor

from slime.core.units import cdiv, next_power_of_2, round_up
from slime.layers.fp8 import BLOCK, CUBLAS_DEPTH
from slime.layers.kernels import cublas
from slime.layers.kernels import fp8_programs as programs
from slime.layers.kernels.fp8 import E4M3
from slime.layers.kernels.fp8_gemms import Fp8Kernels, Operand, Quantized

_ABSENT = None, None
_TWO_AT_ONCE = {"num_warps": 8, "maxnreg": 128}  # programs on a multiprocessor: one loads while the other computes
_EXPERT_ROWS, _EXPERT_LAUNCH = 64, {"num_warps": 4, "num_stages": 3}


class FusedFp8Kernels(Fp8Kernels):
    def quantize(self, inputs: Tensor, transpose: bool, is_gradient: bool = False) -> Operand:
        size = len(inputs), inputs.shape[1], inputs.device
        own, other = _by_rows(*size), _transposed(*size, is_gradient) if transpose else None
        _quantize(inputs, own, other, is_gradient)
        return own, other

    def quantize_transpose(self, inputs: Tensor) -> Quantized:
        _quantize(inputs, None, other := _transposed(len(inputs), inputs.shape[1], inputs.device), False)
        return other

    def quantize_swiglu(self, both: Tensor, transpose: bool) -> Operand:
        size = len(both), both.shape[1] // 2, both.device
        own, other = _by_rows(*size), _transposed(*size) if transpose else None
        _swiglu(both, None, own, other)
        return own, other

    def swiglu(self, both: Tensor, transpose: bool) -> tuple[Tensor, Quantized | None]:
        product = both.new_empty(round_up(len(both), BLOCK), both.shape[1] // 2)
        other = _transposed(len(both), product.shape[1], both.device) if transpose else None
        _swiglu(both, None, (product, None), other)
        return product[: len(both)], other

    def quantize_swiglu_gradient(self, both: Tensor, gradient: Tensor, transpose: bool) -> Operand:
        size = len(both), both.shape[1], both.device
        own, other = _by_rows(*size), _transposed(*size, is_gradient=True) if transpose else None
        _swiglu(both, gradient.contiguous(), own, other)
        return own, other

    def quantize_weight(self, weight: Tensor, transpose: bool) -> Operand:
        *experts, rows, columns = weight.shape

        def allocate(height: int, width: int) -> Quantized:
            height, width = round_up(height, BLOCK), round_up(width, BLOCK)
            depth = width if experts else round_up(width, CUBLAS_DEPTH)
            sizes = (*experts, height, depth), (*experts, height // BLOCK, depth // BLOCK)
            return _allocate(*sizes, weight.device, is_padded=depth > width)

        own, other = allocate(rows, columns), allocate(columns, rows) if transpose else None
        launch = programs.quantize_weight[cdiv(rows, BLOCK), cdiv(columns, BLOCK), *experts or [1]]
        launch(weight, *own, *other or _ABSENT, rows, columns, _depth(own), _depth(other or own), num_warps=8)
        return own, other

    def multiply(self, inputs: Quantized, weight: Quantized, ends: Tensor | None, dtype: torch.dtype) -> Tensor:
        if ends is None:
            return torch._scaled_mm(inputs.values, weight.values.T, inputs.scales.T, weight.scales.T, out_dtype=dtype)
        (experts, width, depth), tokens = weight.values.shape, len(inputs.values)
        outputs = torch.empty(tokens, width, dtype=dtype, device=ends.device)
        launch = programs.multiply_experts[((tokens // _EXPERT_ROWS + experts) * (width // BLOCK),)]
        sizes = width, depth, _depth(inputs), experts, next_power_of_2(experts), _EXPERT_ROWS
        launch(*inputs, *weight, ends, outputs, tokens, *sizes, **_EXPERT_LAUNCH)
        return outputs

    def accumulate(self, total: Tensor, gradient: Quantized, inputs: Quantized, ends: Tensor | None) -> None:
        (rows, columns), padded = total.shape[-2:], (len(gradient.values), len(inputs.values))
        if ends is not None:
            launch = programs.accumulate_experts[padded[1] // BLOCK, padded[0] // _EXPERT_ROWS, len(total)]
            launch(total, *gradient, *inputs, ends, len(gradient.scales), rows, columns, _EXPERT_ROWS, **_EXPERT_LAUNCH)
        elif padded == (rows, columns):
            cublas.add_product(total, gradient, inputs)
        else:
            cublas.add_product(whole := total.new_zeros(padded), gradient, inputs)
            total += whole[:rows, :columns]


def _quantize(inputs: Tensor, own: Quantized | None, other: Quantized | None, is_gradient: bool) -> None:
    (rows, columns), width = inputs.shape, round_up(inputs.shape[1], BLOCK)
    launch, sizes = (
        programs.quantize[width // BLOCK, cdiv(rows, BLOCK)],
        (columns, width, round_up(width, CUBLAS_DEPTH)),
    )
    launch(inputs.contiguous(), *own or _ABSENT, *other or _ABSENT, rows, *sizes, is_gradient, **_TWO_AT_ONCE)


def _swiglu(both: Tensor, gradient: Tensor | None, own: tuple[Tensor, Tensor | None], other: Quantized | None) -> None:
    rows, half = len(both), both.shape[1] // 2
    launch = programs.quantize_swiglu[half // BLOCK, cdiv(rows, BLOCK)]
    options = _TWO_AT_ONCE if gradient is None else {"num_warps": 32}  # a gradient's tiles fill all registers
    launch(both, gradient, *own, *other or _ABSENT, rows, half, own[0].shape[1], **options)


def _by_rows(rows: int, columns: int, device: torch.device) -> Quantized:
    tokens, depth = round_up(rows, BLOCK), round_up(columns, CUBLAS_DEPTH)
    return _allocate((tokens, depth), (depth // BLOCK, tokens), device, is_padded=depth > round_up(columns, BLOCK))


def _transposed(rows: int, columns: int, device: torch.device, is_gradient: bool = False) -> Quantized:
    tokens, width = round_up(rows, BLOCK), round_up(columns, BLOCK)
    scales = (tokens // BLOCK, width) if is_gradient else (width // BLOCK, round_up(tokens, CUBLAS_DEPTH) // BLOCK)
    return _allocate((width, tokens), scales, device)


def _allocate(
    size: tuple[int, ...], scales: tuple[int, ...], device: torch.device, is_padded: bool = False
) -> Quantized:
    make = torch.zeros if is_padded else torch.empty  # the kernels fill only whole blocks of the matrix itself
    return Quantized(make(size, dtype=E4M3, device=device), make(scales, dtype=torch.float32, device=device))


def _depth(operand: Quantized) -> int:
    return operand.values.shape[-1]
