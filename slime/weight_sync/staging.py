"""The staging buffer, through which buckets pass from a trainer to its engines. It is allocated and mapped once.

On a GPU it comes straight from the CUDA driver. Torch's own IPC counts each export's consumers in a shared-memory
file, and never frees a block whose count goes wrong. This buffer lives as long as its process, so needs no count.
"""

import ctypes
import functools
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch

from slime.core.errors import RunError
from slime.core.units import round_up
from slime.memory.host import SharedBuffer, open_shared_buffer
from slime.weight_sync.buckets import ALIGNMENT

_LAZY_ENABLE_PEER_ACCESS = 1


@dataclass(frozen=True)
class Staging:
    bytes: torch.Tensor
    handle: dict[str, Any]  # JSON, for `open_staging`
    is_own: bool = False
    owner: SharedBuffer | None = None

    def views(self, layouts: Iterable[tuple[torch.dtype, Sequence[int]]]) -> list[torch.Tensor]:
        """Return consecutive tensors of these dtypes and shapes. Both ends of a sync lay out a bucket with this."""
        views, offset = [], 0
        for dtype, shape in layouts:
            nbytes = math.prod(shape) * dtype.itemsize
            views.append(self.bytes[offset : offset + nbytes].view(dtype).view(*shape))
            offset += round_up(nbytes, ALIGNMENT)
        return views

    def synchronize(self) -> None:
        """Wait for this process's copies to and from the buffer, before another process uses it."""
        if self.bytes.is_cuda:
            torch.cuda.synchronize()


def create_staging(nbytes: int, on_gpu: bool) -> Staging:
    if on_gpu:
        pointer, handle = ctypes.c_uint64(), _IpcHandle()
        _call_driver("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(nbytes))
        _call_driver("cuIpcGetMemHandle", ctypes.byref(handle), pointer)
        return Staging(_as_tensor(pointer.value, nbytes), {"cuda": bytes(handle).hex(), "nbytes": nbytes}, True)
    buffer = SharedBuffer(nbytes, pin=False)
    # The id tells this buffer from an earlier one that had the same path.
    return Staging(buffer.bytes, {"path": buffer.path, "id": os.urandom(8).hex()}, True, buffer)


def open_staging(handle: dict[str, Any]) -> Staging:
    if "cuda" in handle:
        pointer, raw = ctypes.c_uint64(), _IpcHandle.from_buffer_copy(bytes.fromhex(handle["cuda"]))
        _call_driver("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), raw, _LAZY_ENABLE_PEER_ACCESS)
        return Staging(_as_tensor(pointer.value, handle["nbytes"]), handle)
    return Staging(open_shared_buffer(handle["path"], pin=False), handle)


class _IpcHandle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call_driver(name: str, *arguments: object) -> None:
    torch.cuda.synchronize()  # makes the GPU's context current on this thread
    if status := getattr(_driver(), name)(*arguments):
        raise RunError(f"The CUDA driver's {name} failed with error {status} while setting up the weight sync.")


def _as_tensor(pointer: int, nbytes: int) -> torch.Tensor:
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (pointer, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
