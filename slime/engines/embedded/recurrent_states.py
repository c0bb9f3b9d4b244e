"""The states of a model's recurrent layers, in a fixed pool of slots.

A prompt has one slot, with its last state. A request has a ring of slots, one for each token of a decode pass, since
any of the draft's guesses may turn out to be the last right one.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from slime.engines.embedded.kv_cache import SlotPool
from slime.engines.embedded.region import Region
from slime.layers import DecoderLayer
from slime.layers.inference import Advance


class RecurrentStates:
    def __init__(self, layers: Sequence[DecoderLayer], requests: int, ring_size: int) -> None:
        count = requests * (1 + ring_size)
        shapes = [layer.attention.state_shapes for layer in layers]
        self.region = Region([(count, *shape) for own in shapes for shape in own], torch.float32)
        tensors = iter(self.region.tensors)
        self._states = [[next(tensors) for _ in own] for own in shapes]
        self.slots = SlotPool(count)

    def copy(self, source: Tensor, destination: Tensor) -> None:
        for tensor in self.region.tensors:
            tensor[destination] = tensor[source]

    def prefill(self, slots: Tensor, lengths: list[int], layer: int, advance: Advance, inputs: Tensor) -> Tensor:
        """Run a layer over packed prompts of these `lengths`, and leave the last state of each in its slot."""
        outputs, stored = [], self._states[layer]
        for slot, prompt in zip(slots.split(1), inputs.split(lengths), strict=True):
            output, states = advance(prompt[None], [torch.zeros_like(tensor[:1]) for tensor in stored])
            outputs.append(output[0])
            for tensor, state in zip(stored, states, strict=True):
                tensor[slot] = state
        return torch.cat(outputs)

    def decode(self, rings: Tensor, starts: Tensor, layer: int, advance: Advance, inputs: Tensor) -> Tensor:
        """Run a layer over the next tokens of each request, at most a ring's worth, from the positions `starts` on.

        The state after position `p` is in slot `p % size` of the ring.
        """
        (requests, size), stored = rings.shape, self._states[layer]
        width = len(inputs) // requests
        before, *slots = rings.gather(1, (starts[:, None] + torch.arange(-1, width)) % size).T
        outputs, states = [], [tensor[before] for tensor in stored]
        for slot, tokens in zip(slots, inputs.unflatten(0, (requests, width)).split(1, 1), strict=True):
            output, states = advance(tokens, states)
            outputs.append(output)
            for tensor, state in zip(stored, states, strict=True):
                tensor[slot] = state
        return torch.cat(outputs, 1).flatten(0, 1)
