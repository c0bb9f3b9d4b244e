"""Adam's state for one trainer, on the card or on the host, and the way it reaches the card for a step."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch

from slime.memory.host import private_buffer
from slime.memory.sizes import OPTIMIZER_PIECE, OPTIMIZER_SLOTS

State = dict[str, torch.Tensor]


class AdamState:
    """Flat tensors by kind: the moments and, in bfloat16 training, the 16 bits that a weight lacks of its master."""

    def __init__(self, dtypes: dict[str, str], length: int, device: torch.device, on_host: bool) -> None:
        self._device, self.on_host = device, on_host
        self.flat: State = {}
        for kind, name in dtypes.items():
            dtype = getattr(torch, name)
            if on_host:
                self.flat[kind] = private_buffer(length * dtype.itemsize, pin=device.type == "cuda").view(dtype)
            else:
                self.flat[kind] = torch.zeros(length, dtype=dtype, device=device)
        if on_host:
            self._accelerator = torch.get_device_module(device)
            self._upload, self._download = self._accelerator.Stream(), self._accelerator.Stream()

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.flat.values())

    def of(self, span: slice) -> State:
        return {kind: tensor[span] for kind, tensor in self.flat.items()}

    def on_device(self, spans: Sequence[slice]) -> Iterator[State]:
        """Yields each span's state, to be changed in place before the next is asked for."""
        return self._streamed(spans) if self.on_host else map(self.of, spans)

    @contextlib.contextmanager
    def visiting(self) -> Iterator[None]:
        """All of it is on the card meanwhile, which spares several steps in a row the way there and back."""
        if not self.on_host:
            yield
            return
        home = self.flat
        self.flat = {kind: tensor.to(self._device, non_blocking=True, copy=True) for kind, tensor in home.items()}
        self.on_host = False
        try:
            yield
        finally:
            _copy(home, self.flat)
            self._accelerator.synchronize()
            self.flat, self.on_host = home, True

    def _streamed(self, spans: Sequence[slice]) -> Iterator[State]:
        """While one slot is stepped, the next fills and the last empties, so the link is busy in both directions."""
        accelerator, compute = self._accelerator, self._accelerator.current_stream()
        length = min(OPTIMIZER_PIECE, max(span.stop - span.start for span in spans))
        slots = [
            (
                {kind: tensor.new_empty(length, device=self._device) for kind, tensor in self.flat.items()},
                accelerator.Event(),
            )
            for _ in range(OPTIMIZER_SLOTS)
        ]
        self._upload.wait_stream(compute)  # earlier work may still use the slots' memory
        try:
            for span, (slot, emptied) in zip(spans, itertools.cycle(slots)):
                home = self.of(span)
                staged = {kind: tensor[: span.stop - span.start] for kind, tensor in slot.items()}
                with accelerator.stream(self._upload):
                    emptied.wait()
                    _copy(staged, home)
                compute.wait_stream(self._upload)
                yield staged
                self._download.wait_stream(compute)
                with accelerator.stream(self._download):
                    _copy(home, staged)
                    emptied.record()
        finally:
            accelerator.synchronize()


def _copy(destination: State, source: State) -> None:
    for kind, tensor in destination.items():
        tensor.copy_(source[kind], non_blocking=True)
