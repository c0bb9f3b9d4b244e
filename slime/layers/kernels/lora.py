"""LoRA's arithmetic. Trainer, weight sync and export all merge in float32 and round once, so they get one matrix."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm

from slime.layers.lora import MERGED_AT_ONCE


def merge_into(weight: Tensor, b: Tensor, a: Tensor, scale: float) -> Tensor:
    """Add `scale * b @ a` to `weight` in place, rounding once. All three may have a first axis of experts."""
    if weight.dtype == torch.float32:
        return weight.addmm_(b, a, alpha=scale) if weight.dim() == 2 else weight.baddbmm_(b, a, alpha=scale)
    # A GEMM in bfloat16 may round the product before it adds it. cuBLAS does, and so do some CPUs.
    count, a = max(1, MERGED_AT_ONCE * weight.shape[-2] // weight.numel()), a.float()
    for rows, own in zip(weight.split(count, -2), b.split(count, -2), strict=True):
        rows.copy_(merge_into(rows.float(), own.float(), a, scale))
    return weight


def lora_linear(
    inputs: Tensor, merged: Tensor, weight: Tensor, b: Tensor, a: Tensor, scale: float, ends: Tensor | None = None
) -> Tensor:
    """Return `inputs @ merged.T`, where `merged` is `weight + scale * b @ a`, rounded as the engines get it.

    `merged` is not kept for the backward pass. With `ends`, each run of rows has an expert's matrices.
    """
    outputs = _LoRALinear.apply(inputs.reshape(-1, inputs.shape[-1]), merged, weight, b, a, scale, ends)
    return outputs.view(*inputs.shape[:-1], weight.shape[-2])


def multiply(left: Tensor, right: Tensor, ends: Tensor | None) -> Tensor:
    """Return a matrix product, or with `ends` one for each expert's run of tokens."""
    return left @ right if ends is None else grouped_mm(left, right, offs=ends)


class _LoRALinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        merged: Tensor,
        weight: Tensor,
        b: Tensor,
        a: Tensor,
        scale: float,
        ends: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(inputs, weight, b, a, ends)
        ctx.scale = scale
        return multiply(inputs, merged.mT, ends)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Go through the factors, which never forms a gradient of the weight's size."""
        inputs, weight, b, a, ends = ctx.saved_tensors
        grad = grads[0].contiguous()
        by_narrow = multiply(grad, b, ends).mul_(ctx.scale)
        by_b = multiply(grad.T, multiply(inputs, a.mT, ends).mul_(ctx.scale), ends)
        by_a = multiply(by_narrow.T, inputs, ends)
        by_inputs = multiply(by_narrow, a, ends)
        if ends is None:
            by_inputs.addmm_(grad, weight)
        else:
            by_inputs += multiply(grad, weight, ends)
        return by_inputs, None, None, by_b, by_a, None, None
