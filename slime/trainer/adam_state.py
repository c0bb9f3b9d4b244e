"""Adam's state for one rank, on the GPU or offloaded to the host, and its streaming to the GPU for a step."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import torch

from slime.memory.host import private_buffer
from slime.memory.sizes import OPTIMIZER_PIECE, OPTIMIZER_SLOTS

State = dict[str, torch.Tensor]


class AdamState:
    """Adam's state as flat tensors by kind: the moments and, in bfloat16, the low 16 bits of the master weights."""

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
        """Keep the whole state on the GPU within the context, so that consecutive steps need not stream it."""
        if not self.on_host:
            yield
            return
        host_state = self.flat
        self.flat = {kind: tensor.to(self._device, non_blocking=True, copy=True) for kind, tensor in host_state.items()}
        self.on_host = False
        try:
            yield
        finally:
            copy_state(host_state, self.flat)
            self._accelerator.synchronize()
            self.flat, self.on_host = host_state, True

    def _streamed(self, spans: Sequence[slice]) -> Iterator[State]:
        """Yield each span's state in a GPU slot.

        While one slot is stepped, the next is uploaded and the last downloaded, so the link is busy both ways.
        """
        accelerator, compute = self._accelerator, self._accelerator.current_stream()
        length = min(OPTIMIZER_PIECE, max((span.stop - span.start for span in spans), default=0))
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
                host_state = self.of(span)
                staged = {kind: tensor[: span.stop - span.start] for kind, tensor in slot.items()}
                with accelerator.stream(self._upload):
                    emptied.wait()
                    copy_state(staged, host_state)
                compute.wait_stream(self._upload)
                yield staged
                self._download.wait_stream(compute)
                with accelerator.stream(self._download):
                    copy_state(host_state, staged)
                    emptied.record()
        finally:
            accelerator.synchronize()  # of all streams: a deferred step's gradient is then on the host too


def copy_state(destination: State, source: State) -> None:
    for kind, tensor in destination.items():
        tensor.copy_(source[kind], non_blocking=True)
