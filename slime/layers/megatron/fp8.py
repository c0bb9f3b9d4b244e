"""Runs the GEMMs of a rank's linear layers and experts in FP8, forward and backward."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from slime.layers.fp8 import block_rows
from slime.layers.kernels.fp8_gemms import Fp8Kernels, Operand, Quantized
from slime.layers.kernels.lora import multiply
from slime.layers.megatron.lora import take_over_forward
from slime.layers.weights import Weight


class Fp8Layers:
    """Takes over the linear modules among `weights`. Parameters, gradients and the optimizer keep their dtypes."""

    def __init__(
        self, model: nn.Module, weights: Iterable[Weight], kernels: Fp8Kernels, device: torch.device, in_forward: bool
    ) -> None:
        self.kernels, self.in_forward, self.trains = kernels, in_forward, True
        self.cache: dict[Fp8Weight, tuple[Quantized | None, Quantized | None]] | None = None
        for weight in weights:
            module: Any = model.get_submodule(weight.name.removesuffix(".weight"))
            module.fp8 = Fp8Weight(self, weight, module.weight, device)
            take_over_forward(module)

    @contextlib.contextmanager
    def quantizing_once(self, trains: bool) -> Iterator[None]:
        """Keep each quantized weight from its first use to the end of this context, in which none may change."""
        self.cache, self.trains = {}, trains
        try:
            yield
        finally:
            self.cache, self.trains = None, True


class Fp8Weight:
    """The weight of one module. In FP8, each Hugging Face tensor in it begins a block, as it does in an engine."""

    def __init__(self, layers: Fp8Layers, weight: Weight, parameter: Any, device: torch.device) -> None:
        self._layers, self.kernels, self.parameter = layers, layers.kernels, parameter
        self._height, runs = block_rows(weight)
        self._rows = torch.tensor([row for run in runs for row in run], device=device) if runs else None

    def linear(self, inputs: Tensor, ends: Tensor | None = None) -> Tensor:
        rows = inputs.reshape(-1, inputs.shape[-1])
        outputs = _Linear.apply(rows, self.parameter, self, ends, torch.is_grad_enabled())
        return outputs.view(*inputs.shape[:-1], -1)

    def mlp(self, inputs: Tensor, second: "Fp8Weight", ends: Tensor | None = None) -> Tensor:
        """Run this layer, SwiGLU and the `second` layer. The backward pass has the activation only in FP8."""
        rows, parameters = inputs.reshape(-1, inputs.shape[-1]), (self.parameter, second.parameter)
        return _MLP.apply(rows, *parameters, self, second, ends, torch.is_grad_enabled()).view(inputs.shape)

    @property
    def is_trained(self) -> bool:
        return bool(self.parameter.requires_grad)

    def operands(self, inputs: Tensor, trains: bool) -> tuple[Quantized | Tensor, Quantized | None]:
        """Return the inputs as `forward` takes them, and as `backward` does."""
        if self._layers.in_forward:
            return self.kernels.quantize(inputs, trains and self.is_trained)
        return inputs, self.kernels.quantize_transpose(inputs) if trains and self.is_trained else None

    def swiglu_operands(self, both: Tensor, trains: bool) -> tuple[Quantized | Tensor, Quantized | None]:
        swiglu = self.kernels.quantize_swiglu if self._layers.in_forward else self.kernels.swiglu
        return swiglu(both, trains and self.is_trained)

    def forward(self, inputs: Quantized | Tensor, ends: Tensor | None) -> Tensor:
        """Return the outputs, perhaps padded, with their columns in the order of the quantized weight's rows."""
        if isinstance(inputs, Tensor):
            return self.spread(multiply(inputs[:, : self.parameter.shape[-1]], self.parameter.mT, ends), 1)
        own = self._quantized()[0]
        assert own
        return self.kernels.multiply(inputs, own, ends, self.parameter.dtype)

    def backward(self, gradient: Operand, inputs: Quantized, ends: Tensor | None) -> Tensor:
        """Add the weight's gradient into `main_grad`, and return the padded gradient of the (transposed) `inputs`."""
        if gradient[1]:
            total = own = self.parameter.main_grad
            if self._rows is not None:
                total = own.new_zeros(*own.shape[:-2], self._height, own.shape[-1])
            self.kernels.accumulate(total, gradient[1], inputs, ends)
            if self._rows is not None:
                own += total.index_select(-2, self._rows)
        transposed = self._quantized()[1]
        assert transposed
        return self.kernels.multiply(gradient[0], transposed, ends, self.parameter.dtype)

    def spread(self, tensor: Tensor, axis: int) -> Tensor:
        """Put an axis of output channels into the order of the quantized weight's rows."""
        if self._rows is None:
            return tensor
        size = list(tensor.shape)
        size[axis] = self._height
        return tensor.new_zeros(size).index_copy_(axis, self._rows, tensor)

    def gathered(self, outputs: Tensor, tokens: int) -> Tensor:
        """Return the result of `forward` without padding, and in the parameter's order."""
        if self._rows is None:
            return _unpadded(outputs, tokens, self.parameter.shape[-2])
        return outputs[:tokens].index_select(1, self._rows)

    def _quantized(self) -> tuple[Quantized | None, Quantized | None]:
        cache = {} if self._layers.cache is None else self._layers.cache
        if self not in cache:
            own, transposed = self.kernels.quantize_weight(self.spread(self.parameter.data, -2), self._layers.trains)
            cache[self] = own if self._layers.in_forward else None, transposed
        return cache[self]


def _unpadded(matrix: Tensor, rows: int, columns: int) -> Tensor:
    if matrix.shape == (rows, columns):
        return matrix
    return matrix[:rows, :columns].contiguous().detach()  # as a view, an all-reduce could not write to it


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, _: Tensor, weight: Fp8Weight, ends: Tensor | None, trains: bool) -> Tensor:
        rounded, transposed = weight.operands(inputs, trains)
        ctx.save_for_backward(ends, *transposed or (None, None))
        ctx.weight, ctx.shape = weight, inputs.shape
        return weight.gathered(weight.forward(rounded, ends), len(inputs))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        weight, (ends, *inputs) = ctx.weight, ctx.saved_tensors
        gradient = weight.kernels.quantize(weight.spread(grads[0], 1), weight.is_trained, is_gradient=True)
        return _unpadded(weight.backward(gradient, Quantized(*inputs), ends), *ctx.shape), *[None] * 4


class _MLP(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, *arguments: Any) -> Tensor:
        *_, first, second, ends, trains = arguments
        rounded, first_inputs = first.operands(inputs, trains)
        both = first.forward(rounded, ends)[: len(inputs)]
        rounded, second_inputs = second.swiglu_operands(both, trains)
        ctx.save_for_backward(ends, both, *first_inputs or (None, None), *second_inputs or (None, None))
        ctx.weights, ctx.shape = (first, second), inputs.shape
        return second.gathered(second.forward(rounded, ends), len(inputs))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (first, second), (ends, both, *saved) = ctx.weights, ctx.saved_tensors
        gradient = first.kernels.quantize(grads[0], second.is_trained, is_gradient=True)
        by_product = second.backward(gradient, Quantized(*saved[2:]), ends)[: len(both)]
        gradient = first.kernels.quantize_swiglu_gradient(both, by_product, first.is_trained)
        del by_product
        return _unpadded(first.backward(gradient, Quantized(*saved[:2]), ends), *ctx.shape), *[None] * 6
