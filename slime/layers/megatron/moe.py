"""A layer's mixture of experts: routing, the exchange between trainers, and the grouped products."""

from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import all_to_all
from megatron.core.transformer import TransformerConfig
from torch import Tensor, nn
from torch.nn import functional

from slime.config import ModelShape
from slime.config.layout import ModelSlice
from slime.layers.kernels.plain import Kernels


def _matrix(*size: int, **attributes: bool) -> nn.Module:
    module = nn.Module()
    module.weight = nn.Parameter(torch.empty(()).expand(size))
    vars(module.weight).update(attributes)
    return module


class MixtureOfExperts(nn.Module):
    """Megatron's `mlp`. No token is dropped.

    An expert that is cut by tensor parallelism is several narrower ones whose outputs add up, so a token goes to each.
    """

    def __init__(
        self, config: TransformerConfig, shape: ModelShape, held: ModelSlice, kernels: Kernels, **_: Any
    ) -> None:
        super().__init__()
        self._shape, self._cuts, self._swiglu = shape, held.expert_tensor.count, kernels.swiglu
        self._count = len(held.experts.of(shape.num_experts))
        self._group = parallel_state.get_expert_tensor_and_model_parallel_group()
        hidden, inner = shape.hidden_size, shape.moe_ffn_hidden_size // self._cuts
        self.router = _matrix(shape.num_experts, hidden, sequence_parallel=config.sequence_parallel)
        self.experts = nn.ModuleDict(
            {  # `allreduce=False` is Megatron's mark for a weight that only the holders of these experts have
                "linear_fc1": _matrix(self._count, 2 * inner, hidden, allreduce=False),
                "linear_fc2": _matrix(self._count, hidden, inner, allreduce=False),
            }
        )
        self.replayed: Tensor | None = None  # the engine's choice for the next call, [tokens, top-k]

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        tokens = hidden.squeeze(1)
        chosen, weights = self._route(tokens)
        holders = (chosen // self._count * self._cuts)[:, :, None] + torch.arange(self._cuts, device=chosen.device)
        destinations = (holders * self._count + chosen[:, :, None] % self._count).flatten()
        counts = destinations.new_zeros(self._group.size() * self._count)
        counts.index_add_(0, destinations, torch.ones_like(destinations))
        order = destinations.argsort(stable=True)
        rows = _Permute.apply(tokens.repeat_interleave(len(order) // len(tokens), 0), order)
        rows = self._exchanged_products(rows, counts) if self._group.size() > 1 else self._products(rows, counts)
        outputs = _Permute.apply(rows, order.argsort()).view(len(tokens), -1, tokens.shape[1])
        return weights.repeat_interleave(self._cuts, 1)[:, None].to(outputs.dtype) @ outputs, None

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = functional.linear(tokens.float(), self.get_parameter("router.weight").float())
        chosen = logits.topk(self._shape.moe_router_topk).indices if self.replayed is None else self.replayed.long()
        self.replayed = None
        if self._shape.normalizes_topk:
            return chosen, logits.gather(1, chosen).softmax(1)
        return chosen, logits.softmax(1).gather(1, chosen)

    def _exchanged_products(self, rows: Tensor, counts: Tensor) -> Tensor:
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self._group)
        sent, received = torch.stack([counts, arriving]).view(2, -1, self._count).sum(2).tolist()
        rows = all_to_all(self._group, rows, received, sent)
        experts = torch.arange(len(arriving), device=rows.device) % self._count
        order = experts.repeat_interleave(arriving, output_size=len(rows)).argsort(stable=True)
        rows = self._products(_Permute.apply(rows, order), arriving.view(-1, self._count).sum(0))
        return all_to_all(self._group, _Permute.apply(rows, order.argsort()), sent, received)

    def _products(self, rows: Tensor, counts: Tensor) -> Tensor:
        """`rows` are sorted by expert."""
        if not len(rows):
            return rows
        first, second = (weight.transpose(1, 2) for weight in self.experts.parameters())
        ends = counts.cumsum(0, dtype=torch.int32)
        return functional.grouped_mm(self._swiglu(functional.grouped_mm(rows, first, offs=ends)), second, offs=ends)


class _Permute(torch.autograd.Function):
    """As indexing, but the backward pass knows that no row is taken twice, and need not accumulate."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        [grad], [order] = grads, ctx.saved_tensors
        return grad.new_empty(grad.shape).index_copy_(0, order, grad), None
