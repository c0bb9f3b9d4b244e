"""`Kernels` for a GPU: each step reads and writes its tensors once, and keeps only its input for the backward pass."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slime.core.units import cdiv, next_power_of_2
from slime.layers.gated_delta_net import GatedDeltaNet
from slime.layers.kernels import experts
from slime.layers.kernels import triton_programs as programs
from slime.layers.kernels.convolved_heads import ConvolvedHeads
from slime.layers.kernels.plain import Kernels, Lengths, SoftmaxRows
from slime.layers.kernels.rope import Rotation

_SWIGLU_BLOCK, _SOFTMAX_BLOCK, _HEADS_AT_ONCE = 1024, 4096, 32
_NORM_ROWS = 8  # of a program of the backward pass, which writes one row of the weight's gradient
_MERGE_BLOCK = 64, 128, 32  # rows, columns and rank


class FusedKernels(Kernels):
    def add_norm(self, hidden: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        return _AddNorm.apply(hidden.contiguous(), None if branch is None else branch.contiguous(), weight, eps)

    def swiglu(self, both: Tensor) -> Tensor:
        return _Swiglu.apply(both.contiguous())

    def heads(
        self, mixed: Tensor, query_norm: Tensor | None, key_norm: Tensor | None, epsilon: float, rotation: Rotation
    ) -> tuple[Tensor, Tensor, Tensor]:
        if rotation.interleaved or rotation.cos.shape[-1] < mixed.shape[-1]:  # the kernel pairs the halves of a head
            return super().heads(mixed, query_norm, key_norm, epsilon, rotation)
        return _Heads.apply(mixed.contiguous(), query_norm, key_norm, epsilon, rotation)

    def convolved_heads(
        self, block: GatedDeltaNet, qkv: Tensor, weight: Tensor, sequences: Lengths
    ) -> Sequence[Tensor]:
        if block.key_dim != block.value_dim:  # a program takes one head, of either kind
            return [heads.to(qkv.dtype) for heads in super().convolved_heads(block, qkv, weight, sequences)]
        ranks = sum(block.qkv_sizes) // len(weight)
        return ConvolvedHeads.apply(
            qkv, weight.contiguous(), sequences.positions, block.num_key_heads // ranks, block.key_dim
        )

    def delta_rule(
        self, inputs: Sequence[Tensor], sequences: Lengths, states: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if inputs[0].dtype == torch.float32:  # fla's GEMMs would round to TF32
            return super().delta_rule(inputs, sequences, states)
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        outputs, last_states = chunk_gated_delta_rule(
            *(tensor[None] for tensor in inputs),
            initial_state=states,
            output_final_state=True,
            cu_seqlens=sequences.cu_seqlens,
            cu_seqlens_cpu=sequences.cu_seqlens_cpu,
            chunk_indices=sequences.chunks,
        )
        return outputs.squeeze(0), last_states

    def gated_norm(self, inputs: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        from fla.modules.norm.fused_norm_gate import rms_norm_gated

        return rms_norm_gated(inputs, gate, weight, None, eps=eps)

    def softmax(self, hidden: Tensor, columns: Tensor, weight: Tensor, temperature: float) -> tuple[Tensor, ...]:
        logits = hidden @ weight.T
        return *_softmax(logits, columns, temperature), logits

    def softmax_gradient(
        self, hidden: Tensor, rows: SoftmaxRows, weight: Tensor, temperature: float, logits: Tensor | None = None
    ) -> Tensor:
        return _into_gradient(hidden @ weight.T if logits is None else logits, rows, temperature)

    def softmax_with_gradient(
        self, hidden: Tensor, columns: Tensor, weight: Tensor, temperature: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits = hidden @ weight.T
        log_probs, entropy, logsumexp = _softmax(logits, columns, temperature)
        ones = torch.ones_like(entropy)
        rows = SoftmaxRows(columns, logsumexp, entropy, ones, ones, None)
        return log_probs, entropy, _into_gradient(logits, rows, temperature)

    def router_logits(self, tokens: Tensor, weight: Tensor) -> Tensor:
        if tokens.dtype == torch.float32:
            return super().router_logits(tokens, weight)
        return experts.RouterLogits.apply(tokens, weight)

    def top_k(self, scores: Tensor, count: int) -> Tensor:
        return experts.top_k(scores, count)

    def dispatch(self, tokens: Tensor, places: Tensor) -> Tensor:
        return experts.Dispatch.apply(tokens, places)

    def combine(self, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        return experts.Combine.apply(rows.contiguous(), places, weights.contiguous())

    def accumulate_experts(self, totals: Tensor, gradient: Tensor, inputs: Tensor, ends: Tensor) -> None:
        experts.accumulate(totals, gradient, inputs, ends)

    def merged(self, weight: Tensor, b: Tensor, a: Tensor, scale: float) -> Tensor:
        (rows, columns), result = weight.shape[-2:], torch.empty_like(weight)
        grid = cdiv(columns, _MERGE_BLOCK[1]), cdiv(rows, _MERGE_BLOCK[0]), weight.shape[:-2].numel()
        sizes = rows, columns, b.shape[-1], *_MERGE_BLOCK
        programs.merged[grid](weight, b.contiguous(), a.contiguous(), result, scale, *sizes)
        return result

    def accumulate_gemm(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        if left.dtype == total.dtype:
            total.addmm_(left, right)
        else:
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)


def _softmax(logits: Tensor, columns: Tensor, temperature: float) -> tuple[Tensor, ...]:
    (tokens, width), results = logits.shape, logits.new_empty(len(logits), 3, dtype=torch.float32)
    programs.softmax[(tokens,)](logits, columns.contiguous(), results, 1 / temperature, width, _SOFTMAX_BLOCK)
    return results.unbind(1)


def _into_gradient(logits: Tensor, rows: SoftmaxRows, temperature: float) -> Tensor:
    (tokens, width), by_token = logits.shape, (None if tensor is None else tensor.contiguous() for tensor in rows)
    launch = programs.softmax_gradient[tokens, cdiv(width, _SOFTMAX_BLOCK)]
    launch(logits, *by_token, 1 / temperature, width, _SOFTMAX_BLOCK)
    return logits


class _AddNorm(torch.autograd.Function):
    """Also without a branch it returns the stream, so that one kernel adds the two gradients of that."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, branch: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        total, normed = hidden if branch is None else torch.empty_like(hidden), torch.empty_like(hidden)
        launch = programs.add_norm[(hidden.numel() // len(weight),)]
        launch(hidden, branch, weight, total, normed, eps, **_norm_sizes(weight))
        ctx.save_for_backward(total, weight)
        ctx.eps, ctx.has_branch = eps, branch is not None
        return total, normed

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (total, weight), (by_total, by_normed) = ctx.saved_tensors, (grad.contiguous() for grad in grads)
        rows, result = total.numel() // len(weight), torch.empty_like(total)
        by_weight = total.new_empty(cdiv(rows, _NORM_ROWS), len(weight), dtype=torch.float32)
        launch = programs.norm_gradient[(len(by_weight),)]
        launch(total, weight, by_total, by_normed, result, by_weight, rows, ctx.eps, _NORM_ROWS, **_norm_sizes(weight))
        return result, result if ctx.has_branch else None, by_weight.sum(0), None


def _norm_sizes(weight: Tensor) -> dict[str, int]:
    block = next_power_of_2(len(weight))
    return {"WIDTH": len(weight), "BLOCK": block, "num_warps": min(16, max(1, block // 1024))}


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        return _swiglu(both, None, both.new_empty(*both.shape[:-1], both.shape[-1] // 2))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Tensor:
        [both], [gradient] = ctx.saved_tensors, grads
        return _swiglu(both, gradient.contiguous(), torch.empty_like(both))


def _swiglu(both: Tensor, gradient: Tensor | None, result: Tensor) -> Tensor:
    width = both.shape[-1] // 2
    programs.swiglu[both.shape[:-1].numel(), cdiv(width, _SWIGLU_BLOCK)](both, gradient, result, width, _SWIGLU_BLOCK)
    return result


class _Heads(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, mixed: Tensor, query_norm: Tensor | None, key_norm: Tensor | None, epsilon: float, rotation: Rotation
    ) -> tuple[Tensor, Tensor, Tensor]:
        ctx.save_for_backward(mixed, query_norm, key_norm)
        ctx.epsilon, ctx.rotation = epsilon, rotation
        tokens, groups, _, width = mixed.shape
        results = []
        for slots, norm in zip(_slots(mixed), (query_norm, key_norm), strict=True):
            results.append(mixed.new_empty(tokens, groups * len(slots), width))
            _heads(ctx, mixed, slots, norm, None, results[-1])
        return results[0], results[1], mixed[:, :, -1].clone(memory_format=torch.contiguous_format)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        mixed, *norms = ctx.saved_tensors
        by_mixed = torch.empty_like(mixed)
        by_mixed[:, :, -1] = grads[2]
        parts = zip(_slots(mixed), norms, grads[:2], strict=True)
        by_norms = [_heads(ctx, mixed, slots, norm, grad.contiguous(), by_mixed) for slots, norm, grad in parts]
        return by_mixed, *by_norms, None, None


def _slots(mixed: Tensor) -> tuple[range, range]:
    """Return the indices of the query heads and of the key head within one KV group of `mixed`."""
    slots = range(mixed.shape[2])
    return slots[:-2], slots[-2:-1]


def _heads(
    ctx: Any, mixed: Tensor, slots: range, norm: Tensor | None, gradient: Tensor | None, result: Tensor
) -> Tensor | None:
    """Returns the gradient of the norm's weight, if there is one."""
    tokens, groups, all_slots, width = mixed.shape
    count = tokens * groups * len(slots)
    grid, by_norm = cdiv(count, _HEADS_AT_ONCE), None
    if norm is not None and gradient is not None:
        by_norm = mixed.new_empty(grid, width, dtype=torch.float32)
    sizes = groups, all_slots, slots.start, len(slots), width, _HEADS_AT_ONCE, next_power_of_2(width // 2)
    programs.heads[(grid,)](mixed, norm, *ctx.rotation[:2], gradient, result, by_norm, count, ctx.epsilon, *sizes)
    return None if by_norm is None else by_norm.sum(0)
