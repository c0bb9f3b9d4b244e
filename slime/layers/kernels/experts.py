"""The steps around the grouped GEMMs of a mixture of experts, for a GPU. None waits for the host."""

from typing import Any

import torch
from torch import Tensor

from slime.core.units import cdiv, next_power_of_2
from slime.layers.kernels import expert_programs as programs

_TOKENS_AT_ONCE, _GATHER_BLOCK = 8, 1024
_GEMM_BLOCK, _GEMM_LAUNCH = (128, 128, 32), {"num_warps": 4, "num_stages": 4}


def top_k(scores: Tensor, count: int) -> Tensor:
    (tokens, experts), chosen = scores.shape, scores.new_empty(len(scores), count, dtype=torch.int64)
    sizes = experts, count, _TOKENS_AT_ONCE, next_power_of_2(experts)
    programs.top_k[(cdiv(tokens, _TOKENS_AT_ONCE),)](scores.contiguous(), chosen, tokens, *sizes)
    return chosen


def accumulate(totals: Tensor, gradient: Tensor, inputs: Tensor, ends: Tensor) -> None:
    experts, rows, columns = totals.shape
    launch = programs.accumulate[cdiv(columns, _GEMM_BLOCK[1]), cdiv(rows, _GEMM_BLOCK[0]), experts]
    launch(totals, gradient.contiguous(), inputs.contiguous(), ends, rows, columns, *_GEMM_BLOCK, **_GEMM_LAUNCH)


class RouterLogits(torch.autograd.Function):
    """A GEMM with a float32 result. Products of bfloat16 numbers are exact in that, so no operand is widened."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        return torch.mm(tokens, weight.T, out_dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor | None]:
        tokens, weight = ctx.saved_tensors
        gradient = grads[0].to(weight.dtype)
        return gradient @ weight, gradient.T @ tokens if ctx.needs_input_grad[1] else None


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, places: Tensor) -> Tensor:
        ctx.save_for_backward(places)
        return _scatter(tokens, places)[0]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        return _gather(grads[0], *ctx.saved_tensors), None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, places: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(places, weights, rows)
        return _gather(rows, places, weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        by_rows, by_weights = _scatter(grads[0], *ctx.saved_tensors)
        return by_rows, None, by_weights


def _scatter(
    tokens: Tensor, places: Tensor, weights: Tensor | None = None, outputs: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    width, by_weights = tokens.shape[1], None if weights is None else torch.empty_like(weights)
    rows, sizes = tokens.new_empty(places.numel(), width), (places.shape[1], width, next_power_of_2(width))
    programs.scatter[(len(tokens),)](tokens.contiguous(), places, weights, outputs, rows, by_weights, *sizes)
    return rows, by_weights


def _gather(rows: Tensor, places: Tensor, weights: Tensor | None = None) -> Tensor:
    (count, copies), width = places.shape, rows.shape[1]
    tokens, launch = rows.new_empty(count, width), programs.gather[count, cdiv(width, _GATHER_BLOCK)]
    launch(rows.contiguous(), places, weights, tokens, copies, width, _GATHER_BLOCK)
    return tokens
