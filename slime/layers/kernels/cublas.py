"""cuBLASLt's block-wise FP8 GEMM that adds to a float32 matrix. Torch 2.11 to 2.13 can only overwrite one.

The library is the one that torch has loaded, and the numbers are those of `cublasLt.h`. It is column-major, so it
computes the transposed product.
"""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_int64, c_size_t, c_uint64, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from slime.core.errors import RunError
from slime.core.units import MIB
from slime.layers.kernels.fp8_gemms import Quantized

_FLOAT32, _E4M3, _COMPUTE_IN_FLOAT32 = 0, 28, 68
_TRANSPOSE_A, _A_SCALES, _B_SCALES, _A_SCALE_MODE, _B_SCALE_MODE = 3, 17, 18, 31, 32
_BY_RUN, _BY_BLOCK = 4, 5
_MOST_WORKSPACE, _WORKSPACE_BYTES = 1, MIB


class _Plan(NamedTuple):
    operation: c_void_p
    layouts: tuple[c_void_p, ...]
    algorithm: Any  # a cublasLtMatmulHeuristicResult_t, which begins with one


_plans: dict[tuple[int, ...], _Plan] = {}  # few, as a depth is in whole blocks


def add_product(total: Tensor, left: Quantized, right: Quantized) -> None:
    """Add `left @ right.T` to `total`. `left` has its scales as an activation does, and `right` as a weight."""
    handle, sizes = c_void_p(torch.cuda.current_blas_handle()), (*left.values.shape, len(right.values))
    assert total.shape == sizes[::2]
    if sizes not in _plans:
        _plans[sizes] = _plan(handle, left, right)
    operation, (a, b, c), algorithm = _plans[sizes]
    _set_scales(operation, left, right)
    one, own, workspace = byref(c_float(1)), _address(total), total.new_empty(_WORKSPACE_BYTES, dtype=torch.uint8)
    matrices = _address(right.values), a, _address(left.values), b, one, own, c, own, c
    stream = c_void_p(torch.cuda.current_stream(total.get_device()).cuda_stream)
    scratch = _address(workspace), c_size_t(_WORKSPACE_BYTES)
    _call("Matmul", handle, operation, one, *matrices, algorithm, *scratch, stream)


def _plan(handle: c_void_p, left: Quantized, right: Quantized) -> _Plan:
    (rows, depth), columns = left.values.shape, len(right.values)
    operation = _create("MatmulDesc", _COMPUTE_IN_FLOAT32, _FLOAT32)
    for attribute, value in (_TRANSPOSE_A, 1), (_A_SCALE_MODE, _BY_BLOCK), (_B_SCALE_MODE, _BY_RUN):
        _set("MatmulDesc", operation, attribute, c_int(value))
    _set_scales(operation, left, right)
    a, b, c = (
        _create("MatrixLayout", dtype, c_uint64(height), c_uint64(width), c_int64(height))
        for dtype, height, width in ((_E4M3, depth, columns), (_E4M3, depth, rows), (_FLOAT32, columns, rows))
    )
    preference, algorithm, found = _create("MatmulPreference"), (c_uint64 * 12)(), c_int()
    _set("MatmulPreference", preference, _MOST_WORKSPACE, c_size_t(_WORKSPACE_BYTES))
    _call("MatmulAlgoGetHeuristic", handle, operation, a, b, c, c, preference, 1, algorithm, byref(found))
    _call("MatmulPreferenceDestroy", preference)
    return _Plan(operation, (a, b, c), algorithm)


def _set_scales(operation: c_void_p, left: Quantized, right: Quantized) -> None:
    _set("MatmulDesc", operation, _A_SCALES, _address(right.scales))
    _set("MatmulDesc", operation, _B_SCALES, _address(left.scales))


def _create(kind: str, *arguments: Any) -> c_void_p:
    _call(f"{kind}Create", byref(created := c_void_p()), *arguments)
    return created


def _set(kind: str, target: c_void_p, attribute: int, value: Any) -> None:
    _call(f"{kind}SetAttribute", target, attribute, byref(value), c_size_t(ctypes.sizeof(value)))


def _address(tensor: Tensor) -> c_void_p:
    return c_void_p(tensor.data_ptr())


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), f"cublasLt{name}")(*arguments):
        raise RunError(
            f"cublasLt{name} failed with status {status}. --fp8-format needs a torch built for CUDA 12.9 or later, "
            f"and this one has {torch.version.cuda}."
        )


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libcublasLt.so.{str(torch.version.cuda).split('.')[0]}")
