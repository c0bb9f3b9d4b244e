"""The output layer and the softmax in one step, a chunk of tokens at a time, so that full logits never exist."""

from typing import Any

import torch

_WEIGHT_ROWS_AT_ONCE = 16384


def token_log_probs(
    hidden: torch.Tensor,
    targets: torch.Tensor,
    weight: torch.Tensor,
    weight_grad: torch.Tensor | None,
    temperature: float,
    chunk_tokens: int,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-prob of each target and the entropy there, in float32.

    The backward pass adds the weight's gradient straight into `weight_grad`, which is float32.
    """
    return _ChunkedLogProbs.apply(hidden, targets, weight.detach(), weight_grad, temperature, chunk_tokens)


class _ChunkedLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        targets: torch.Tensor,
        weight: torch.Tensor,
        weight_grad: torch.Tensor | None,
        temperature: float,
        chunk_tokens: int,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        log_probs, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        chunks = [slice(start, start + chunk_tokens) for start in range(0, len(hidden), chunk_tokens)]
        for rows in chunks:
            table = _log_softmax(hidden[rows], weight, temperature)
            log_probs[rows] = table.gather(1, targets[rows, None]).squeeze(1)
            entropy[rows] = -table.exp().mul_(table).sum(1)
            del table
        ctx.save_for_backward(hidden, targets, weight, entropy)
        ctx.weight_grad, ctx.temperature, ctx.chunks = weight_grad, temperature, chunks
        ctx.set_materialize_grads(False)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[torch.Tensor | None, ...]:
        hidden, targets, weight, entropy = ctx.saved_tensors
        by_log_prob, by_entropy = (None if grad is None else grad[:, None] / ctx.temperature for grad in grads)
        if by_log_prob is None:
            by_log_prob = torch.zeros_like(entropy)[:, None]
        hidden_grad = torch.empty_like(hidden)
        for rows in ctx.chunks:
            table = _log_softmax(hidden[rows], weight, ctx.temperature)
            if by_entropy is None:
                table.exp_().mul_(-by_log_prob[rows])
            else:  # the entropy changes with a logit by -p (log p + H)
                probabilities = table.exp()
                table.add_(entropy[rows, None]).mul_(-by_entropy[rows]).sub_(by_log_prob[rows]).mul_(probabilities)
                del probabilities
            table = table.scatter_add_(1, targets[rows, None], by_log_prob[rows]).to(weight.dtype)
            hidden_grad[rows] = table @ weight
            _accumulate_product(ctx.weight_grad, table.T, hidden[rows])
            del table
        return hidden_grad, None, None, None, None, None


def _log_softmax(hidden: torch.Tensor, weight: torch.Tensor, temperature: float) -> torch.Tensor:
    logits = (hidden @ weight.T).float()
    return (logits if temperature == 1 else logits.div_(temperature)).log_softmax(1)


def _accumulate_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    for total_rows, left_rows in zip(total.split(_WEIGHT_ROWS_AT_ONCE), left.split(_WEIGHT_ROWS_AT_ONCE), strict=True):
        total_rows.add_(left_rows @ right)
