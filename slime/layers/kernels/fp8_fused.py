"""`Fp8Kernels` for a Hopper GPU. One pass over an operand gives it and its transpose, and cuBLAS multiplies.

Torch's grouped FP8 GEMM has only a scale for each row, which is not how an engine rounds. So experts have kernels here.
"""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from slime.core.units import round_up
from slime.layers.fp8 import BLOCK, CUBLAS_DEPTH
from slime.layers.kernels import fp8_programs as programs
from slime.layers.kernels.fp8 import E4M3
from slime.layers.kernels.fp8_gemms import Fp8Kernels, Operand, Quantized

_ADDED_AT_ONCE = 2048


class FusedFp8Kernels(Fp8Kernels):
    def quantize(self, inputs: Tensor, transpose: bool) -> Operand:
        (rows, columns), width = inputs.shape, round_up(inputs.shape[1], BLOCK)
        own, other = _for_activations(inputs, width, transpose)
        launch = programs.quantize[cdiv(rows, BLOCK), width // BLOCK]
        launch(inputs.contiguous(), *own, *other or (None, None), rows, columns, width, _depth(own), num_warps=8)
        return own, other

    def quantize_swiglu(self, both: Tensor, transpose: bool) -> Operand:
        return _swiglu(both, None, transpose)

    def quantize_swiglu_gradient(self, both: Tensor, gradient: Tensor, transpose: bool) -> Operand:
        return _swiglu(both, gradient.contiguous(), transpose)

    def quantize_weight(self, weight: Tensor, transpose: bool) -> Operand:
        *experts, rows, columns = weight.shape

        def allocate(height: int, width: int) -> Quantized:
            height, width = round_up(height, BLOCK), round_up(width, BLOCK)
            depth = width if experts else round_up(width, CUBLAS_DEPTH)
            sizes = (*experts, height, depth), (*experts, height // BLOCK, depth // BLOCK)
            return _allocate(*sizes, weight.device, is_padded=depth > width)

        own, other = allocate(rows, columns), allocate(columns, rows) if transpose else None
        launch = programs.quantize_weight[cdiv(rows, BLOCK), cdiv(columns, BLOCK), *experts or [1]]
        launch(weight, *own, *other or (None, None), rows, columns, _depth(own), _depth(other or own), num_warps=8)
        return own, other

    def multiply(self, inputs: Quantized, weight: Quantized, ends: Tensor | None, dtype: torch.dtype) -> Tensor:
        if ends is None:
            return torch._scaled_mm(inputs.values, weight.values.T, inputs.scales.T, weight.scales.T, out_dtype=dtype)
        (experts, width, depth), tokens = weight.values.shape, len(inputs.values)
        outputs = torch.empty(tokens, width, dtype=dtype, device=ends.device)
        launch = programs.multiply_experts[((tokens // BLOCK + experts) * (width // BLOCK),)]
        sizes = width, depth, _depth(inputs), experts, next_power_of_2(experts)
        launch(*inputs, *weight, ends, outputs, tokens, *sizes, num_warps=8, num_stages=4)
        return outputs

    def accumulate(self, total: Tensor, gradient: Quantized, inputs: Quantized, ends: Tensor | None) -> None:
        rows, columns = total.shape[-2:]
        if ends is not None:
            launch = programs.accumulate_experts[cdiv(columns, BLOCK), cdiv(rows, BLOCK), len(total)]
            launch(total, *gradient, *inputs, ends, len(inputs.scales), rows, columns, num_warps=8, num_stages=4)
            return
        scales = gradient.scales.T, inputs.scales
        addend = torch._scaled_mm(gradient.values, inputs.values.T, *scales, out_dtype=torch.bfloat16)
        programs.add_into[rows, cdiv(columns, _ADDED_AT_ONCE)](total, addend, columns, addend.shape[1], _ADDED_AT_ONCE)


def _swiglu(both: Tensor, gradient: Tensor | None, transpose: bool) -> Operand:
    rows, half = len(both), both.shape[1] // 2
    own, other = _for_activations(both, half if gradient is None else 2 * half, transpose)
    launch = programs.quantize_swiglu[cdiv(rows, BLOCK), half // BLOCK]
    launch(both, gradient, *own, *other or (None, None), rows, half, _depth(own), num_warps=16)
    return own, other


def _for_activations(like: Tensor, width: int, transpose: bool) -> Operand:
    tokens, depth = round_up(len(like), BLOCK), round_up(width, CUBLAS_DEPTH)
    own = _allocate((tokens, depth), (depth // BLOCK, tokens), like.device, is_padded=depth > width)
    return own, _allocate((width, tokens), (tokens // BLOCK, width), like.device) if transpose else None


def _allocate(
    size: tuple[int, ...], scales: tuple[int, ...], device: torch.device, is_padded: bool = False
) -> Quantized:
    make = torch.zeros if is_padded else torch.empty  # the kernels fill only whole blocks of the matrix itself
    return Quantized(make(size, dtype=E4M3, device=device), make(scales, dtype=torch.float32, device=device))


def _depth(operand: Quantized) -> int:
    return operand.values.shape[-1]
