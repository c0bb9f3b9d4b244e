"""Card memory that another process can map, straight from the CUDA driver.

Torch's own IPC counts each export's consumers in a shared-memory file, and never frees a block whose count goes wrong.
Here a block is exported once and lives as long as its process, so there is nothing to count.
"""

import ctypes
import functools
from types import SimpleNamespace

import torch

from slime.core.errors import RunError

_LAZY_ENABLE_PEER_ACCESS = 1


class _Handle(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_ubyte * 64),)


def export_block(nbytes: int) -> tuple[torch.Tensor, str]:
    """A new block of bytes, and the handle by which `open_block` finds it."""
    pointer, handle = ctypes.c_uint64(), _Handle()
    _call("cuMemAlloc_v2", ctypes.byref(pointer), ctypes.c_size_t(nbytes))
    _call("cuIpcGetMemHandle", ctypes.byref(handle), pointer)
    return _as_tensor(pointer.value, nbytes), bytes(handle).hex()


def open_block(handle: str, nbytes: int) -> torch.Tensor:
    pointer = ctypes.c_uint64()
    raw = _Handle.from_buffer_copy(bytes.fromhex(handle))
    _call("cuIpcOpenMemHandle_v2", ctypes.byref(pointer), raw, _LAZY_ENABLE_PEER_ACCESS)
    return _as_tensor(pointer.value, nbytes)


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    torch.cuda.synchronize()  # makes the card's context current on this thread
    if status := getattr(_driver(), name)(*arguments):
        raise RunError(f"The CUDA driver's {name} failed with error {status} while setting up the weight sync.")


def _as_tensor(pointer: int, nbytes: int) -> torch.Tensor:
    interface = {"shape": (nbytes,), "typestr": "|u1", "data": (pointer, False), "version": 2}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")
