"""The output layer and the softmax in one step, a chunk of tokens at a time, so that full logits need not exist."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist

from slime.layers.kernels.plain import Kernels, SoftmaxRows

_LOG_OF_NOTHING = -1e30  # finite, so that zero times it is zero


@dataclass(frozen=True)
class Softmax:
    ids: range  # the tokens whose rows this process has
    group: dist.ProcessGroup  # the processes that have the rest
    temperature: float
    chunk_tokens: int
    kernels: Kernels
    trains_entropy: bool = True
    keeps_logits: bool = False  # of all chunks, so that the backward pass need not compute them again


def token_log_probs(
    hidden: torch.Tensor,
    targets: torch.Tensor,
    weight: torch.Tensor,
    weight_grad: torch.Tensor | None,
    softmax: Softmax,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return the log-prob of each target and the entropy there, in float32.

    The backward pass adds the weight's gradient straight into `weight_grad`, which is float32, if given. The
    gradient of `hidden` is this process's part of a sum over the softmax's group.
    """
    is_frozen = weight_grad is None and hidden.requires_grad and torch.is_grad_enabled()
    if is_frozen and not softmax.trains_entropy and softmax.group.size() == 1:
        return _FrozenHeadLogProbs.apply(hidden, targets, weight.detach(), softmax)
    keeps_all = softmax.keeps_logits and torch.is_grad_enabled()
    return _ChunkedLogProbs.apply(hidden, targets, weight.detach(), weight_grad, softmax, keeps_all)


class _ChunkedLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        targets: torch.Tensor,
        weight: torch.Tensor,
        weight_grad: torch.Tensor | None,
        softmax: Softmax,
        keeps_all: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        # All three are those of a softmax over the own rows alone. A process that has only padding has none.
        log_probs, entropy, logsumexp = (hidden.new_zeros(len(hidden), dtype=torch.float32) for _ in range(3))
        starts = range(0, len(hidden) if len(weight) else 0, softmax.chunk_tokens)
        chunks, hidden = [slice(start, start + softmax.chunk_tokens) for start in starts], hidden.detach()
        columns = (targets - softmax.ids.start).clamp(0, len(weight) - 1)[:, None]
        is_own = (targets >= softmax.ids.start) & (targets < softmax.ids.stop)
        ctx.logits = {}
        for rows in chunks:
            if not keeps_all:  # the last chunk's stay in any case: the backward pass comes next, and needs that room
                ctx.logits.clear()
            found = softmax.kernels.softmax(hidden[rows], columns[rows], weight, softmax.temperature)
            log_probs[rows], entropy[rows], logsumexp[rows], ctx.logits[rows.start] = found
            del found
        if softmax.group.size() > 1 and len(hidden):
            own = torch.stack([log_probs, entropy, logsumexp if len(weight) else logsumexp + _LOG_OF_NOTHING, is_own])
            log_probs, entropy, logsumexp = _over_all_rows(own, softmax.group)
        ctx.save_for_backward(hidden, columns, is_own, weight, logsumexp, entropy)
        ctx.weight_grad, ctx.softmax, ctx.chunks = weight_grad, softmax, chunks
        ctx.set_materialize_grads(False)
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[torch.Tensor | None, ...]:
        hidden, columns, is_own, weight, logsumexp, entropy = ctx.saved_tensors
        kernels, temperature = ctx.softmax.kernels, ctx.softmax.temperature
        by_log_prob, by_entropy = (None if grad is None else grad[:, None] / temperature for grad in grads)
        if by_log_prob is None:
            by_log_prob = torch.zeros_like(entropy)[:, None]
        hidden_grad, by_target = torch.zeros_like(hidden), by_log_prob * is_own[:, None]
        by_token = columns, logsumexp[:, None], entropy.detach()[:, None], by_log_prob, by_target, by_entropy
        for rows in reversed(ctx.chunks):
            chunk = SoftmaxRows._make(None if tensor is None else tensor[rows] for tensor in by_token)
            kept = ctx.logits.pop(rows.start, None)
            logits_grad = kernels.softmax_gradient(hidden[rows], chunk, weight, temperature, kept)
            del kept
            torch.mm(logits_grad, weight, out=hidden_grad[rows])
            if ctx.weight_grad is not None:
                kernels.accumulate_gemm(ctx.weight_grad, logits_grad.T, hidden[rows])
            del logits_grad
        return hidden_grad, *[None] * 5


class _FrozenHeadLogProbs(torch.autograd.Function):
    """Takes each log-prob's gradient while the logits exist. The backward pass only scales it, which saves a GEMM."""

    @staticmethod
    def forward(
        ctx: Any, hidden: torch.Tensor, targets: torch.Tensor, weight: torch.Tensor, softmax: Softmax
    ) -> tuple[torch.Tensor, torch.Tensor]:
        log_probs, entropy = (hidden.new_empty(len(hidden), dtype=torch.float32) for _ in range(2))
        gradients, columns = torch.empty_like(hidden), targets.clamp(0, len(weight) - 1)[:, None]
        for start in range(0, len(hidden), softmax.chunk_tokens):
            rows = slice(start, start + softmax.chunk_tokens)
            log_probs[rows], entropy[rows], logits_grad = softmax.kernels.softmax_with_gradient(
                hidden[rows], columns[rows], weight, softmax.temperature
            )
            gradients[rows] = logits_grad @ weight
            del logits_grad
        ctx.save_for_backward(gradients)
        ctx.mark_non_differentiable(entropy)
        ctx.temperature = softmax.temperature
        return log_probs, entropy

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        [gradients] = ctx.saved_tensors
        return torch.mul(gradients, grads[0][:, None] / ctx.temperature, out=torch.empty_like(gradients)), *[None] * 3


def _over_all_rows(own: torch.Tensor, group: dist.ProcessGroup) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Combine the ranks' log-probs, entropy and logsumexp into those of a softmax over the whole vocabulary."""
    gathered = own.new_empty(group.size(), *own.shape)
    dist.all_gather_into_tensor(gathered.flatten(0, 1), own, group=group)
    log_probs, entropy, logsumexp, has_target = gathered.unbind(1)
    shifts = logsumexp.log_softmax(0)  # the log of the share of the probability that each process's rows have
    entropy = (shifts.exp() * (entropy - shifts)).sum(0)
    return ((log_probs + shifts) * has_target).sum(0), entropy, logsumexp.logsumexp(0)
