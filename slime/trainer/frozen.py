"""The parameters of a trained model that no step changes. They have no gradient, master copy or optimizer state."""

import contextlib
from collections.abc import Iterator

import torch

from slime.layers.weights import Weight
from slime.trainer.offload import ReleasableBuffers
from slime.trainer.reference import ReferenceWeights


class FrozenWeights(ReferenceWeights):
    """One rank's frozen weights. Those that `load_shared` has put on the host are on the GPU only `for_training`.

    They are never copied back, and a sync or a save reads `tensors` where they lie. So a colocated engine can have the
    whole GPU for its own weights.
    """

    _visiting: ReleasableBuffers | None = None

    def build(self, device: torch.device) -> None:
        if self._flats:
            self._on_device = [torch.empty_like(flat, device=device) for flat in self._flats]
            self._visiting = ReleasableBuffers(self._on_device)
            self._visiting.release()
            self._visiting.allocate()  # in whole segments, which no small tensor can keep on the GPU
        else:
            self.load_on(device)
            self._on_device = self._flats

    def parameters(self) -> dict[Weight, torch.Tensor]:
        """Return the tensors that the model computes with."""
        return self._views(self._on_device)

    @contextlib.contextmanager
    def for_training(self) -> Iterator[None]:
        if not self._visiting:
            yield
            return
        self._visiting.allocate()
        try:
            for on_device, on_host in zip(self._on_device, self._flats, strict=True):
                on_device.copy_(on_host, non_blocking=True)
            yield
        finally:
            self._visiting.release()
