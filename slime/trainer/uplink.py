"""Copies from the host that run while the card computes."""

from collections.abc import Iterable
from typing import Any

import torch


class Uplink:
    """They share one link, so they arrive in the order in which they were sent."""

    def __init__(self, device: torch.device) -> None:
        self._accelerator = torch.get_device_module(device)
        self.stream = self._accelerator.Stream()

    def send(self, copies: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Any:
        """Each is a destination and its source. Wait for the event before a destination is read or freed."""
        self.stream.wait_stream(self._accelerator.current_stream())  # earlier work may still use that memory
        with self._accelerator.stream(self.stream):
            for destination, source in copies:
                destination.copy_(source, non_blocking=True)
            (arrival := self._accelerator.Event()).record()
        return arrival
