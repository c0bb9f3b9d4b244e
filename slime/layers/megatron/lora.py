"""Attaches LoRA's adapters to the linear modules of a rank's model."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state, tensor_parallel
from torch import Tensor, nn
from torch.nn.functional import pad

from slime.layers.kernels.lora import lora_linear, multiply
from slime.layers.lora import Adapter, LoRA, linear_modules
from slime.layers.megatron.decoder import BuildContext
from slime.layers.weights import Weight

_RANK_ALIGNMENT = 8  # grouped GEMMs want rows of whole 16 bytes, and plain ones are faster with them
_MARKS = ("allreduce", "sequence_parallel")


class AdapterModule(nn.Module):
    """The adapters of one fused weight, which act as a single pair of factors.

    Their A matrices are stacked. B has a block of columns for each, and a row is zero outside its own layer's block.
    """

    def __init__(self, adapters: Sequence[Adapter], lora: LoRA, base: nn.Parameter, context: BuildContext) -> None:
        super().__init__()
        self.is_on, self._lora, self._kernels = True, lora, context.kernels
        leaves = {adapter.module.rpartition(".")[2]: adapter for adapter in adapters}
        self.A = nn.ParameterDict([(leaf, _like(base, adapter.a)) for leaf, adapter in leaves.items()])
        self.B = nn.ParameterDict([(leaf, _like(base, adapter.b)) for leaf, adapter in leaves.items()])
        places = [_rows_of(adapter) * len(adapters) + block for block, adapter in enumerate(adapters)]
        self._places = torch.cat(places).to(context.device)

    def forward(self, inputs: Tensor, weight: Tensor, ends: Tensor | None) -> Tensor:
        if not self.is_on:
            return multiply(inputs, weight.mT, ends)
        a, b = (torch.cat(list(factors.values()), -2) for factors in (self.A, self.B))
        blocks = b.new_zeros(*weight.shape[:-2], weight.shape[-2] * len(self.A), self._lora.rank)
        b = blocks.index_copy(-2, self._places, b).view(*weight.shape[:-1], -1)
        if padding := -b.shape[-1] % _RANK_ALIGNMENT:
            a, b = pad(a, (0, 0, 0, padding)), pad(b, (0, padding))
        merged = self._kernels.merged(weight, b.detach(), a.detach(), self._lora.scale)
        return lora_linear(inputs, merged, weight, b, a, self._lora.scale, ends)


class Adapters:
    """All adapters of one rank's model, which may be none. Each is a part of the frozen module that it adapts."""

    def __init__(self, model: nn.Module, adapters: Sequence[Adapter], lora: LoRA | None, context: BuildContext) -> None:
        self.weights = [factor for adapter in adapters for factor in (adapter.a, adapter.b)]
        self._modules: list[AdapterModule] = []
        for name, own in itertools.groupby(adapters, lambda adapter: adapter.base.name):
            assert lora
            module: Any = model.get_submodule(name.removesuffix(".weight"))
            module.lora = AdapterModule(list(own), lora, module.weight, context)
            self._modules.append(module.lora)
        self._partial = {item.partial: model.get_parameter(item.partial.name) for item in adapters if item.partial}

    @contextlib.contextmanager
    def disabled(self) -> Iterator[None]:
        """Run the base model within this context."""
        for module in self._modules:
            module.is_on = False
        try:
            yield
        finally:
            for module in self._modules:
                module.is_on = True

    def sum_partial_gradients(self) -> None:
        """Add up the gradients of the factors that each tensor-parallel rank holds whole. Call it once in a step."""
        groups = parallel_state.get_tensor_model_parallel_group(), parallel_state.get_expert_tensor_parallel_group()
        for is_expert, group in enumerate(groups):
            partial: list[Any] = [item for weight, item in self._partial.items() if weight.is_expert == is_expert]
            if grads := [parameter.main_grad.view(-1) for parameter in partial]:
                dist.all_reduce(total := torch.cat(grads), group=group)
                torch._foreach_copy_(grads, total.split(list(map(len, grads))))


def take_over_forward(module: Any) -> None:
    """Give a linear module whose weight is frozen, or in FP8, a forward that also trains its adapter and its bias.

    Megatron's own would drop the gradient of that bias.
    """
    forward: Any = _local
    if isinstance(module, tensor_parallel.ColumnParallelLinear):
        forward = _column_parallel
    elif isinstance(module, tensor_parallel.RowParallelLinear):
        forward = _row_parallel
    module.forward = functools.partial(forward, module)


def _product(module: Any, inputs: Tensor, ends: Tensor | None = None) -> Tensor:
    if hasattr(module, "fp8"):
        return module.fp8.linear(inputs, ends)
    if hasattr(module, "lora"):
        return module.lora(inputs, module.weight, ends)
    return multiply(inputs, module.weight.mT, ends)


def _with_bias(module: Any, outputs: Tensor) -> tuple[Tensor, Tensor | None]:
    bias = getattr(module, "bias", None)
    return (outputs, bias) if bias is None or getattr(module, "skip_bias_add", False) else (outputs + bias, None)


def _local(module: Any, inputs: Tensor, ends: Tensor | None = None) -> Tensor:
    return _with_bias(module, _product(module, inputs, ends))[0]


def _column_parallel(module: Any, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
    return _with_bias(module, _product(module, column_inputs(module, inputs)))


def _row_parallel(module: Any, inputs: Tensor) -> tuple[Tensor, Tensor | None]:
    return _with_bias(module, row_outputs(module, _product(module, inputs)))


def column_inputs(module: Any, inputs: Tensor) -> Tensor:
    """Return what the GEMM of a column-parallel module reads."""
    if module.tp_group.size() == 1:
        return inputs
    if module.sequence_parallel:
        return tensor_parallel.gather_from_sequence_parallel_region(inputs)
    return tensor_parallel.copy_to_tensor_model_parallel_region(inputs)


def row_outputs(module: Any, outputs: Tensor) -> Tensor:
    """Add up the ranks' results of the GEMM of a row-parallel module."""
    if module.tp_group.size() == 1:
        return outputs
    if module.sequence_parallel:
        return tensor_parallel.reduce_scatter_to_sequence_parallel_region(outputs)
    return tensor_parallel.reduce_from_tensor_model_parallel_region(outputs)


def _like(base: nn.Parameter, factor: Weight) -> nn.Parameter:
    """Return a factor's parameter, which takes no memory yet. Megatron reduces its gradient as it would the base's."""
    parameter = nn.Parameter(torch.empty(()).expand(factor.shape))
    vars(parameter).update({name: mark for name, mark in vars(base).items() if name in _MARKS})
    return parameter


def _rows_of(adapter: Adapter) -> Tensor:
    """Return, for each row of an adapter's B, the row of the fused weight that it updates. Experts are all alike."""
    base = adapter.base
    views, columns = base.hf_views(torch.empty(base.shape, device="meta")), base.shape[-1]
    parts = linear_modules(base)[adapter.module]
    own = (views[hf] for expert, hf in parts if expert == parts[0][0])
    numbers = torch.arange(base.shape[-2])
    rows = (
        numbers.as_strided(
            view.shape[:-1], [stride // columns for stride in view.stride()[:-1]], view.storage_offset() // columns
        )
        for view in own
    )
    return torch.cat([run.flatten() for run in rows])
