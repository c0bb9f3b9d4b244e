"""Copies buckets of weights from the staging area into an engine's parameters."""

import itertools
from typing import Any

import torch

from slime.core.errors import RunError
from slime.memory.fingerprint import word_sums
from slime.weight_sync.broadcast_group import BroadcastGroup
from slime.weight_sync.direct_loader import find_homes
from slime.weight_sync.staging import Staging, create_staging, open_staging, staged_views


class WeightReceiver:
    def __init__(self, is_draft: bool = False) -> None:
        self._is_draft = is_draft
        self.sender_id: str | None = None  # whose buckets these are
        self._staging: Staging | None = None
        self._group: BroadcastGroup | None = None

    def prepare(
        self,
        model: torch.nn.Module,
        sender_id: str,
        dtype: str,
        shapes: dict[str, list[int]],
        buckets: list[list[Any]],
        staging: dict[str, Any] | None = None,
    ) -> None:
        """Checks that the sender's tensors are exactly the model's, before anything is written.

        A bucket is (root, bytes, pieces), and a piece is (Hugging Face name, offset, shape).
        Without the handle of a sender's `staging`, buckets come by broadcast into an area of the engine's own.
        """
        element_type = getattr(torch, dtype)
        homes = find_homes(model, shapes, element_type, self._is_draft)
        self.sender_id, area, nbytes = None, self._staging, max(nbytes for _, nbytes, _ in buckets)
        if staging and (area is None or area.handle != staging):
            area = open_staging(staging)
        elif area is None or len(area.bytes) != nbytes or not (staging or area.is_own):
            area = create_staging(nbytes, on_card=next(model.parameters()).is_cuda)
        self._staging, self._turns = area, [(root, nbytes) for root, nbytes, _ in buckets]
        self._copies: list[list[tuple[torch.Tensor, torch.Tensor]]] = [[] for _ in buckets]
        self._labels: list[tuple[int, int]] = []
        numbers = itertools.count()
        for copies, (_, _, pieces) in zip(self._copies, buckets, strict=True):
            boxes = staged_views(area, element_type, [shape for _, _, shape in pieces])
            for (name, offset, _), box, number in zip(pieces, boxes, numbers, strict=False):
                for home in homes[name]:
                    destination, source = home.overlap(offset, box)
                    if destination.numel():
                        copies.append((destination, source))
                        self._labels.append((number, home.start))
        self._addresses = {name: weight.data_ptr() for name, weight in model.named_parameters()}
        self.sender_id = sender_id

    def copy_bucket(self, index: int) -> None:
        for destination, source in self._copies[index]:
            destination.copy_(source, non_blocking=True)
        if self._staging and self._staging.bytes.is_cuda:
            torch.cuda.synchronize()  # the staging area is refilled next

    def join(self, **meeting: Any) -> None:
        assert self._staging, "prepare comes first"
        if self._group:
            self._group.close()
        self._group = BroadcastGroup(self._staging.bytes, **meeting)

    def receive(self) -> None:
        assert self._group, "join comes first"
        for index, (root, nbytes) in enumerate(self._turns):
            self._group.broadcast(root, nbytes)
            self.copy_bucket(index)

    def fingerprints(self, model: torch.nn.Module) -> list[tuple[int, int, int]]:
        """Read back from the model: (number of a piece, where this rank's cut of the tensor starts, word sum)."""
        for name, weight in model.named_parameters():
            if weight.data_ptr() != self._addresses.get(name):
                raise RunError(f"{name} has moved since the first sync, so this one did not reach it.")
        sums = word_sums([destination for copies in self._copies for destination, _ in copies])
        return [(*label, total) for label, total in zip(self._labels, sums, strict=True)]
