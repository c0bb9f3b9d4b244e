"""The output layer and the softmax in one step, a chunk of tokens at a time, so that full logits never exist."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

_WEIGHT_ROWS_AT_ONCE = 16384
_LOG_OF_NOTHING = -1e30  # finite, so that zero times it is zero


@dataclass(frozen=True)
class Vocabulary:
    """The tokens whose rows this process has, and the processes that have the rest."""

    ids: range
    group: dist.ProcessGroup


def token_log_probs(
    hidden: torch.Tensor,
    targets: torch.Tensor,
    weight: torch.Tensor,
    weight_grad: torch.Tensor | None,
    temperature: float,
    chunk_tokens: int,
    vocabulary: Vocabulary,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The log-prob of each target and the entropy there, in float32.

    The backward pass adds the weight's gradient straight into `weight_grad`, which is float32. The gradient of
    `hidden` is this process's part of a sum over the vocabulary's group.
    """
    return _ChunkedLogProbs.apply(hidden, targets, weight.detach(), weight_grad, temperature, chunk_tokens, vocabulary)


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
        vocabulary: Vocabulary,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # All three are those of a softmax over the own rows alone. A process that has only padding has none.
        log_probs, entropy, log_totals = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(3))
        starts = range(0, len(hidden) if len(weight) else 0, chunk_tokens)
        chunks = [slice(start, start + chunk_tokens) for start in starts]
        columns = (targets - vocabulary.ids.start).clamp(0, len(weight) - 1)[:, None]
        is_own = (targets >= vocabulary.ids.start) & (targets < vocabulary.ids.stop)
        for rows in chunks:
            table, log_totals[rows] = _log_softmax(hidden[rows], weight, temperature)
            log_probs[rows] = table.gather(1, columns[rows]).squeeze(1)
            entropy[rows] = -table.exp().mul_(table).sum(1)
            del table
        ctx.shifts = None
        if vocabulary.group.size() > 1 and len(hidden):
            own = torch.stack([log_probs, entropy, log_totals if len(weight) else log_totals + _LOG_OF_NOTHING, is_own])
            log_probs, entropy, ctx.shifts = _over_all_rows(own, vocabulary.group)
        ctx.save_for_backward(hidden, columns, is_own, weight, entropy)
        ctx.weight_grad, ctx.temperature, ctx.chunks = weight_grad, temperature, chunks
        ctx.set_materialize_grads(False)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[torch.Tensor | None, ...]:
        hidden, columns, is_own, weight, entropy = ctx.saved_tensors
        by_log_prob, by_entropy = (None if grad is None else grad[:, None] / ctx.temperature for grad in grads)
        if by_log_prob is None:
            by_log_prob = torch.zeros_like(entropy)[:, None]
        hidden_grad, by_target = torch.zeros_like(hidden), by_log_prob * is_own[:, None]
        for rows in ctx.chunks:
            table = _log_softmax(hidden[rows], weight, ctx.temperature)[0]
            if ctx.shifts is not None:
                table.add_(ctx.shifts[rows, None])
            if by_entropy is None:
                table.exp_().mul_(-by_log_prob[rows])
            else:  # the entropy changes with a logit by -p (log p + H)
                probabilities = table.exp()
                table.add_(entropy[rows, None]).mul_(-by_entropy[rows]).sub_(by_log_prob[rows]).mul_(probabilities)
                del probabilities
            table = table.scatter_add_(1, columns[rows], by_target[rows]).to(weight.dtype)
            hidden_grad[rows] = table @ weight
            _accumulate_product(ctx.weight_grad, table.T, hidden[rows])
            del table
        return hidden_grad, *[None] * 6


def _log_softmax(hidden: torch.Tensor, weight: torch.Tensor, temperature: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Also the log of each row's sum, by which it was divided."""
    logits = (hidden @ weight.T).float()
    table = (logits if temperature == 1 else logits.div_(temperature)).log_softmax(1)
    return table, logits[:, 0] - table[:, 0]


def _over_all_rows(own: torch.Tensor, group: dist.ProcessGroup) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Log-probs, entropy, and the log of the share of the probability that this process's rows have."""
    gathered = own.new_empty(group.size(), *own.shape)
    dist.all_gather_into_tensor(gathered.flatten(0, 1), own, group=group)
    log_probs, entropy, log_totals, has_target = gathered.unbind(1)
    shifts = log_totals.log_softmax(0)
    return ((log_probs + shifts) * has_target).sum(0), (shifts.exp() * (entropy - shifts)).sum(0), shifts[group.rank()]


def _accumulate_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
        return
    for total_rows, left_rows in zip(total.split(_WEIGHT_ROWS_AT_ONCE), left.split(_WEIGHT_ROWS_AT_ONCE), strict=True):
        total_rows.add_(left_rows @ right)
