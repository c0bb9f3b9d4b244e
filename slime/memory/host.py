"""Allocates large host buffers: of exact size, pinned once, and freed with their process however it ends."""

import mmap
import os
import tempfile
import weakref

import torch

from slime.core.pages import pin_pages, private_mapping


def private_buffer(nbytes: int, pin: bool) -> torch.Tensor:
    """Allocate a zeroed uint8 tensor that only this process maps."""
    return _resident(private_mapping(nbytes), pin, fresh=True)


class SharedBuffer:
    """A host buffer that other processes of this node can map by `path`, as long as its creator keeps this object."""

    def __init__(self, nbytes: int, pin: bool) -> None:
        if hasattr(os, "memfd_create"):  # has no name to leave behind, and no /dev/shm limit
            descriptor = os.memfd_create("slime")
            self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        else:
            descriptor, self.path = tempfile.mkstemp(prefix="slime-")
            weakref.finalize(self, os.unlink, self.path)
        weakref.finalize(self, os.close, descriptor)
        os.ftruncate(descriptor, nbytes)
        self.bytes = _resident(mmap.mmap(descriptor, nbytes), pin, fresh=True)


def open_shared_buffer(path: str, pin: bool) -> torch.Tensor:
    with open(path, "r+b") as file:
        return _resident(mmap.mmap(file.fileno(), 0), pin, fresh=False)


def _resident(mapping: mmap.mmap, pin: bool, fresh: bool) -> torch.Tensor:
    """Touch every page now, on all cores, so that the process does not seem to grow later."""
    tensor = torch.frombuffer(mapping, dtype=torch.uint8)
    if fresh:
        tensor.zero_()
    else:
        tensor[:: mmap.PAGESIZE].max()
    if pin:
        pin_pages(tensor.data_ptr(), tensor.nbytes)
        _pinned.append(tensor)
    return tensor


# Unmapping memory that is still registered would leave CUDA with a dangling range.
_pinned: list[torch.Tensor] = []
