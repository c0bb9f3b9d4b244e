"""Slices of weights that are computed while a sync reads them, such as a frozen one that is merged with LoRA."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from slime.layers.fp8 import is_scale
from slime.layers.kernels.lora import merge_into
from slime.memory.fingerprint import word_sum, word_sums


class Factors(NamedTuple):
    """The update `scale * b @ a`. The rows of `b` have the same axes as those of the slice that it belongs to."""

    b: Tensor
    a: Tensor
    scale: float


class ComputedView(ABC):
    """Stands for a tensor on `device`, which each read computes anew."""

    def __init__(self, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> None:
        self.shape, self.dtype, self._device = shape, dtype, device
        self.nbytes, self.is_cuda = shape.numel() * dtype.itemsize, device.type == "cuda"
        self._copied_sum: Tensor | None = None

    def read(self) -> Tensor:
        return self._fill(torch.empty(self.shape, dtype=self.dtype, device=self._device))

    def copy_to(self, destination: Tensor) -> None:
        self._copied_sum = word_sum(self._fill(destination))

    def take_sum(self) -> Tensor:
        """Return the word sum of the last copy, which saves a second read, or else of a new one."""
        total, self._copied_sum = self._copied_sum, None
        return word_sum(self.read()) if total is None else total

    @abstractmethod
    def _fill(self, destination: Tensor) -> Tensor: ...


class LazyView(ComputedView):
    """A frozen slice, fetched from where it lies. Its `base` is never written, so no error adds up."""

    def __init__(self, base: Tensor, factors: Factors | None, device: torch.device) -> None:
        super().__init__(base.shape, base.dtype, device)
        self._base, self._factors = base, factors

    def dim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: slice) -> "LazyView":
        factors = self._factors and self._factors._replace(b=self._factors.b[rows])
        return LazyView(self._base[rows], factors, self._device)

    def _fill(self, destination: Tensor) -> Tensor:
        if self._base.is_contiguous():
            destination.copy_(self._base, non_blocking=True)
        else:  # groups of heads, which torch would first gather in memory that is not pinned
            for target, group in zip(destination, self._base, strict=True):
                target.copy_(group, non_blocking=True)
        if factors := self._factors:
            merge_into(destination.view(-1, self.shape[-1]), factors.b.flatten(0, -2), factors.a, factors.scale)
        return destination


View = Tensor | LazyView


def summable(name: str, tensor: Tensor) -> Tensor:
    """Return the view of a sent tensor whose word sum is taken. A slice of scales may be narrower than a word."""
    return tensor.unsqueeze(-1) if is_scale(name) else tensor


def copy_view(destination: Tensor, view: Tensor | ComputedView) -> None:
    """Start to copy a view into a contiguous tensor of its shape."""
    if isinstance(view, ComputedView):
        view.copy_to(destination)
    else:
        destination.copy_(view, non_blocking=True)


def view_sums(views: Sequence[Tensor | ComputedView]) -> list[int]:
    """Return the word sum of each view."""
    plain = iter(word_sums([view for view in views if not isinstance(view, ComputedView)]))
    totals = [view.take_sum() for view in views if isinstance(view, ComputedView)]
    lazy = iter(torch.stack(totals).tolist() if totals else [])
    return [next(lazy if isinstance(view, ComputedView) else plain) for view in views]
