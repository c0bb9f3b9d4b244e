"""Chooses each token's experts, weighs them and sorts the tokens by them, for the trainer and the embedded engine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from slime.layers.mlp import MoE


def top_k(scores: Tensor, count: int) -> Tensor:
    return scores.topk(count).indices


def choose_experts(
    block: MoE, logits: Tensor, bias: Tensor | None, best: Callable[[Tensor, int], Tensor] = top_k
) -> Tensor:
    """Return each token's experts, the best first. The selection `bias` has a say here, and not in the weights."""
    if not (router := block.sigmoid_router):
        return best(logits, block.top_k)
    assert bias is not None
    scores = logits.detach().sigmoid() + bias
    if router.top_groups < router.num_groups:  # a group is as good as its two best experts
        groups = scores.view(len(scores), router.num_groups, -1)
        losers = groups.topk(2).values.sum(2).topk(router.num_groups - router.top_groups, largest=False).indices
        groups.scatter_(1, losers[:, :, None].expand(-1, -1, groups.shape[2]), -torch.inf)
    return best(scores, block.top_k)


def expert_weights(block: MoE, logits: Tensor, chosen: Tensor) -> Tensor:
    """Return the weight of each chosen expert's output."""
    if router := block.sigmoid_router:
        weights = logits.gather(1, chosen).sigmoid()
        return router.scale * (_normalized(weights) if block.normalizes_top_k else weights)
    return logits.gather(1, chosen).softmax(1) if block.normalizes_top_k else logits.softmax(1).gather(1, chosen)


def expert_probabilities(block: MoE, logits: Tensor) -> Tensor:
    """Return each token's distribution over all experts, which the load-balancing loss evens out."""
    return _normalized(logits.sigmoid()) if block.sigmoid_router else logits.softmax(1)


def sort_by_expert(experts: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return the row of each entry once they are sorted, and the end of each of the `count` experts' rows."""
    keys, order = experts.flatten().short().sort(stable=True)  # a radix sort takes a pass for each byte
    numbers = torch.arange(count, dtype=keys.dtype, device=keys.device)
    return inverse(order).view(experts.shape), torch.searchsorted(keys, numbers, right=True, out_int32=True)


def inverse(order: Tensor) -> Tensor:
    return torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=order.device))


class Permute(torch.autograd.Function):
    """Permutes rows. Unlike that of indexing, its backward pass need not accumulate."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        [grad], [order] = grads, ctx.saved_tensors
        return grad.new_empty(grad.shape).index_copy_(0, order, grad), None


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + 1e-20)
