"""Chooses each token's experts and weighs them, for the trainer and the embedded engine."""

import torch
from torch import Tensor

from slime.layers.mlp import MoE


def choose_experts(block: MoE, logits: Tensor, bias: Tensor | None) -> Tensor:
    """Return each token's experts, the best first. The selection `bias` has a say here, and not in the weights."""
    if not (router := block.sigmoid_router):
        return logits.topk(block.top_k).indices
    assert bias is not None
    scores = logits.detach().sigmoid() + bias
    if router.top_groups < router.num_groups:  # a group is as good as its two best experts
        groups = scores.view(len(scores), router.num_groups, -1)
        losers = groups.topk(2).values.sum(2).topk(router.num_groups - router.top_groups, largest=False).indices
        groups.scatter_(1, losers[:, :, None].expand(-1, -1, groups.shape[2]), -torch.inf)
    return scores.topk(block.top_k).indices


def expert_weights(block: MoE, logits: Tensor, chosen: Tensor) -> Tensor:
    """Return the weight of each chosen expert's output."""
    if router := block.sigmoid_router:
        weights = logits.gather(1, chosen).sigmoid()
        return router.scale * (_normalized(weights) if block.normalizes_top_k else weights)
    return logits.gather(1, chosen).softmax(1) if block.normalizes_top_k else logits.softmax(1).gather(1, chosen)


def expert_probabilities(block: MoE, logits: Tensor) -> Tensor:
    """Return each token's distribution over all experts, which the load-balancing loss evens out."""
    return _normalized(logits.sigmoid()) if block.sigmoid_router else logits.softmax(1)


def _normalized(scores: Tensor) -> Tensor:
    return scores / (scores.sum(1, keepdim=True) + 1e-20)
