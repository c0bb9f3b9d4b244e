"""AdamW for a draft. Every rank has all its weights, and steps one shard of them."""

import math
from collections.abc import Iterator

import torch
import torch.distributed as dist

from slime.core.errors import RunError
from slime.layers.weights import HfSlice, StoredSlice, Weight
from slime.memory.sizes import draft_shard_size
from slime.speculative.eagle3 import Eagle3Draft
from slime.speculative.training import ADAM_BETAS, LARGEST_GRADIENT_NORM, parameter_groups
from slime.trainer.adam_state import AdamState
from slime.trainer.adamw import Piece
from slime.trainer.offload import ReleasableBuffers
from slime.trainer.optimizer import PiecewiseAdamW, piece_ranges


class DraftOptimizer:
    """Moves the draft's weights into one buffer on `device`."""

    def __init__(self, draft: Eagle3Draft, state: AdamState, device: torch.device) -> None:
        self._parameters, world_size = list(draft.weights.values()), dist.get_world_size()
        self._shard_size = draft_shard_size(sum(parameter.numel() for parameter in self._parameters), world_size)
        self._values = torch.zeros(world_size * self._shard_size, dtype=draft.fc.weight.dtype, device=device)
        self._grad = torch.zeros_like(self._values, dtype=torch.float32)
        self.gradients = ReleasableBuffers([self._grad])
        self.views: dict[HfSlice, torch.Tensor] = {}
        self._spans: dict[Weight, slice] = {}
        used = 0
        for name, parameter in draft.weights.items():
            shape, origin, span = tuple(parameter.shape), (0,) * parameter.dim(), slice(used, used + parameter.numel())
            parameter.data = self._values[span].view(shape).copy_(parameter)
            parameter.requires_grad_()
            part, used = HfSlice(name, shape, origin, shape), span.stop
            self.views[part] = parameter.data
            self._spans[Weight(name, shape, f"draft.{name}", shape, (StoredSlice(shape, origin, (part,)),))] = span
        self._grads = [self._grad[span].view(weight.shape) for weight, span in self._spans.items()]
        self.adam = PiecewiseAdamW(parameter_groups(draft), 0, ADAM_BETAS, weight_decay=0)
        self.adam.pieces, self.adam.adam_state = list(self._pieces()), state
        self.gradients.release()

    def step(self, learning_rates: tuple[float, float], divisor: float) -> None:
        """Step on the sum of all ranks' gradients, divided by `divisor`. `gradients` must be allocated."""
        self._grad.zero_()
        for parameter, grad in zip(self._parameters, self._grads, strict=True):
            if parameter.grad is not None:
                grad.copy_(parameter.grad)
            parameter.grad = None
        is_alone = dist.get_world_size() == 1  # a collective would still set up NCCL
        if not is_alone:
            dist.all_reduce(self._grad)
        norm = float(torch.stack(torch._foreach_norm(self._grads)).norm()) / divisor
        if not math.isfinite(norm):
            raise RunError(f"The norm of the draft's gradient is {norm}, so it took no step. Lower --draft-lr.")
        self.adam.grad_divisor = divisor * max(1, norm / LARGEST_GRADIENT_NORM)
        for group, rate in zip(self.adam.param_groups, learning_rates, strict=True):
            group["lr"] = rate
        self.adam.step()
        if not is_alone:
            dist.all_gather_into_tensor(self._values, self._values.split(self._shard_size)[dist.get_rank()].clone())

    def _pieces(self) -> Iterator[Piece]:
        first = dist.get_rank() * self._shard_size
        for weight, span in self._spans.items():
            own = range(max(span.start, first), min(span.stop, first + self._shard_size))
            for start, stop in piece_ranges(own, self._values.is_cuda):
                values, grad, group = self._values[start:stop], self._grad[start:stop], int(weight.name == "fc.weight")
                yield Piece(weight, start - span.start, values, grad, group, slice(start - first, stop - first))
