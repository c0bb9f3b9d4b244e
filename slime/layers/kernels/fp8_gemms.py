"""The steps of an FP8 GEMM in training, emulated in plain torch. `fp8_fused` has them for a GPU.

Each operand is padded to whole blocks, and is quantized along the axis that its GEMM sums over. So the backward pass
needs a transposed copy of it. That has one scale for each block: with one for each run in both factors, the GEMM of a
weight's gradient would take a third longer.
"""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, silu

from slime.layers.fp8 import BLOCK
from slime.layers.kernels import fp8


class Quantized(NamedTuple):
    values: Tensor  # [rows, depth], where a GEMM sums over the depth. The weights of experts are stacked.
    scales: Tensor  # of activations [depth / 128, rows], and of weights [rows / 128, depth / 128]


Operand = tuple[Quantized, Quantized | None]  # a matrix, and its transpose if that was asked for


class Fp8Kernels:
    def quantize(self, inputs: Tensor, transpose: bool, is_gradient: bool = False) -> Operand:
        """Quantize activations or their gradient, which are [tokens, width].

        In the GEMM of a weight's gradient, the transposed inputs stand where a weight would, and have its layout.
        """
        padded = _padded(inputs)
        values, scales = fp8.quantize_rows(padded)
        return Quantized(values, scales.T), _by_blocks(padded.T, is_gradient) if transpose else None

    def quantize_transpose(self, inputs: Tensor) -> Quantized:
        """Quantize activations only for the weight's gradient."""
        return _by_blocks(_padded(inputs).T, is_left=False)

    def quantize_swiglu(self, both: Tensor, transpose: bool) -> Operand:
        """Quantize the SwiGLU of `both`, whose halves are whole blocks."""
        return self.quantize(self.swiglu(both, transpose=False)[0], transpose)

    def swiglu(self, both: Tensor, transpose: bool) -> tuple[Tensor, Quantized | None]:
        """Return the SwiGLU of `both` unquantized, and its transpose in FP8."""
        gate, up = both.float().chunk(2, 1)
        product = (silu(gate) * up).to(both.dtype)
        return product, self.quantize_transpose(product) if transpose else None

    def quantize_swiglu_gradient(self, both: Tensor, gradient: Tensor, transpose: bool) -> Operand:
        """Quantize the gradient of `both`, given that of its SwiGLU."""
        gate, up = both.float().chunk(2, 1)
        opening = gate.sigmoid()
        by_product = gradient * opening
        by_both = torch.cat([by_product * up * (1 + gate * (1 - opening)), by_product * gate], 1)
        return self.quantize(by_both, transpose, is_gradient=True)

    def quantize_weight(self, weight: Tensor, transpose: bool) -> Operand:
        padded = _padded(weight)
        values, scales = fp8.quantize_weight(padded.flatten(0, -2))
        own = Quantized(values.view(padded.shape), scales.view(*padded.shape[:-2], -1, scales.shape[1]))
        return own, Quantized(own.values.mT.contiguous(), own.scales.mT.contiguous()) if transpose else None

    def multiply(self, inputs: Quantized, weight: Quantized, ends: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Return `inputs @ weight.T`, padded. With `ends`, each run of rows has an expert's matrix."""
        left = _dequantized(inputs)
        if ends is None:
            return (left @ fp8.dequantize_blocks(*weight).T).to(dtype)
        outputs = left.new_zeros(len(left), weight.values.shape[1], dtype=dtype)
        for expert, rows in enumerate(_runs(ends)):
            outputs[rows] = left[rows] @ fp8.dequantize_blocks(weight.values[expert], weight.scales[expert]).T
        return outputs

    def accumulate(self, total: Tensor, gradient: Quantized, inputs: Quantized, ends: Tensor | None) -> None:
        """Add a weight's gradient to `total`, which is float32 and not padded. Both factors are the transposed ones."""
        left, right = _dequantized(gradient)[: total.shape[-2]], fp8.dequantize_blocks(*inputs)[: total.shape[-1]]
        if ends is None:
            total.addmm_(left, right.T)
            return
        for own, tokens in zip(total, _runs(ends), strict=True):
            own.addmm_(left[:, tokens], right[:, tokens].T)


def _padded(matrix: Tensor) -> Tensor:
    return pad(matrix, (0, -matrix.shape[-1] % BLOCK, 0, -matrix.shape[-2] % BLOCK))


def _by_blocks(matrix: Tensor, is_left: bool) -> Quantized:
    scales = fp8.scales_of(fp8.block_absmax(matrix))
    by_run = scales.repeat_interleave(BLOCK, 0)
    runs = matrix.float().unflatten(1, (-1, BLOCK)) * by_run.reciprocal()[:, :, None]
    return Quantized(runs.to(fp8.E4M3).flatten(1), by_run.T if is_left else scales)


def _dequantized(activations: Quantized) -> Tensor:
    return fp8.dequantize_rows(activations.values, activations.scales.T)


def _runs(ends: Tensor) -> list[slice]:
    return list(itertools.starmap(slice, itertools.pairwise([0, *ends.tolist()])))
