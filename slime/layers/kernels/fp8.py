"""FP8's rounding, in plain torch. The sync, the export, the embedded engine and the trainer all round as this does."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from slime.layers.fp8 import BLOCK

E4M3 = torch.float8_e4m3fn
LARGEST, LEAST_ABSMAX = 448.0, 1e-10


def quantize_weight(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a matrix in FP8, and the scale of each block."""
    scales = scales_of(block_absmax(weight))
    return quantize_blocks(weight, scales), scales


def block_absmax(weight: Tensor, start: tuple[int, ...] = (0, 0)) -> Tensor:
    """Return the largest magnitude in each block. The first element of `weight` lies at `start` within its block."""
    return _blocks(weight, start).abs().amax((1, 3))


def scales_of(absmax: Tensor) -> Tensor:
    # On a GPU, torch would turn a division by a Python number into a product, which rounds otherwise.
    return absmax.float().clamp(min=LEAST_ABSMAX) / absmax.new_full((), LARGEST, dtype=torch.float32)


def quantize_blocks(weight: Tensor, scales: Tensor, start: tuple[int, ...] = (0, 0)) -> Tensor:
    return _matrix((_blocks(weight, start) / scales[:, None, :, None]).to(E4M3), weight, start)


def dequantize_blocks(values: Tensor, scales: Tensor) -> Tensor:
    return _matrix(_blocks(values.float(), (0, 0)).mul_(scales[:, None, :, None]), values, (0, 0))


def quantize_rows(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Return activations in FP8, padded to whole runs, and the scale of each run of each row. SGLang rounds so."""
    runs = pad(inputs.float(), (0, -inputs.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK))
    scales = scales_of(runs.abs().amax(2))
    return (runs * scales.reciprocal()[:, :, None]).to(E4M3).flatten(1), scales


def dequantize_rows(values: Tensor, scales: Tensor) -> Tensor:
    return values.float().unflatten(1, (-1, BLOCK)).mul_(scales[:, :, None]).flatten(1)


def round_rows(inputs: Tensor) -> Tensor:
    """Return, in float32, what an FP8 GEMM makes of its activations."""
    return dequantize_rows(*quantize_rows(inputs))[:, : inputs.shape[1]]


def _blocks(matrix: Tensor, start: tuple[int, ...]) -> Tensor:
    (top, left), (rows, columns) = start, matrix.shape
    if any(padding := (left, -(left + columns) % BLOCK, top, -(top + rows) % BLOCK)):
        matrix = pad(matrix, padding)
    return matrix.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK))


def _matrix(blocks: Tensor, like: Tensor, start: tuple[int, ...]) -> Tensor:
    return blocks.flatten(2).flatten(0, 1).narrow(0, start[0], len(like)).narrow(1, start[1], like.shape[1])
