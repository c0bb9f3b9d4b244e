"""The trainer's feed-forward modules: Megatron's MLP, and a mixture of experts with grouped GEMMs."""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, all_to_all
from megatron.core.transformer import mlp as megatron_mlp
from torch import Tensor, nn
from torch.nn import functional

from slime.layers.kernels.lora import multiply
from slime.layers.kernels.plain import Kernels
from slime.layers.kernels.routing import Permute, choose_experts, expert_weights, inverse, sort_by_expert
from slime.layers.megatron.decoder import BuildContext, LocalLinear, unallocated
from slime.layers.megatron.lora import column_inputs, row_outputs
from slime.layers.mlp import MLP, MoE, SharedExpert


class MLPModule(megatron_mlp.MLP):
    def __init__(self, block: MLP, context: BuildContext) -> None:
        linears = megatron_mlp.MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
        group = parallel_state.get_tensor_model_parallel_group()
        super().__init__(context.config_for(block), linears, ffn_hidden_size=block.ffn_size, tp_group=group)
        self._swiglu = context.kernels.swiglu

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        first, second = self.linear_fc1, self.linear_fc2
        if hasattr(first, "fp8") and hasattr(second, "fp8"):
            return row_outputs(second, first.fp8.mlp(column_inputs(first, hidden), second.fp8)), None
        return second(self._swiglu(first(hidden)[0]))


class SharedExpertModule(MLPModule):
    def __init__(self, block: SharedExpert, context: BuildContext) -> None:
        super().__init__(block.mlp, context)
        self.gate_weight = None
        if block.is_gated:
            self.gate_weight = unallocated(
                1, block.mlp.hidden_size, sequence_parallel=self.config.sequence_parallel
            ).weight

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        outputs = super().forward(hidden)[0]
        if self.gate_weight is not None:
            outputs = outputs * functional.linear(hidden, self.gate_weight).sigmoid()
        return outputs, None


class ExpertLinear(LocalLinear):
    """A matrix for each expert. The backward pass adds their gradient into `main_grad`, and keeps no copy of it."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self._kernels = kernels

    def forward(self, inputs: Tensor, ends: Tensor | None = None) -> Tensor:
        return _GroupedGemm.apply(inputs, self.weight, ends, self._kernels)


class MoEModule(nn.Module):
    """Routes tokens, exchanges them between ranks, and runs the local experts.

    Under tensor parallelism an expert is several narrower ones whose outputs add up, so a token goes to each.
    """

    def __init__(self, block: MoE, context: BuildContext) -> None:
        super().__init__()
        self._block, self._etp_size, self._kernels = block, context.shard.expert_tensor.count, context.kernels
        self._count = len(context.shard.experts.of(block.num_experts))
        self._group = parallel_state.get_expert_tensor_and_model_parallel_group()
        hidden, inner = block.expert.hidden_size, block.expert.ffn_size // self._etp_size
        self.router = unallocated(block.num_experts, hidden, sequence_parallel=context.config.sequence_parallel)
        bias = torch.zeros(block.num_experts, device=context.device) if block.sigmoid_router else None
        self.router.register_buffer("expert_bias", bias)
        self.experts = nn.ModuleDict(
            {  # `allreduce=False` is Megatron's mark for a weight that only the holders of these experts have
                name: unallocated(self._count, *size, module=ExpertLinear(context.kernels), allreduce=False)
                for name, size in (("linear_fc1", (2 * inner, hidden)), ("linear_fc2", (hidden, inner)))
            }
        )
        self.shared_experts = SharedExpertModule(block.shared, context) if block.shared else None
        # For the next call only: the experts to use, and a function of the logits and experts that may give a loss.
        self.replayed: Tensor | None = None
        self.observer: Callable[[Tensor, Tensor], Tensor | None] | None = None

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        tokens = hidden.squeeze(1)
        chosen, weights = self._route(tokens)
        if self._etp_size > 1:
            holders = (chosen // self._count * self._etp_size)[:, :, None]
            holders = holders + torch.arange(self._etp_size, device=chosen.device)
            chosen = (holders * self._count + chosen[:, :, None] % self._count).flatten(1)
            weights = weights.repeat_interleave(self._etp_size, 1)
        places, ends = sort_by_expert(chosen, self._group.size() * self._count)
        rows = self._kernels.dispatch(tokens, places)
        rows = self._run_across_ranks(rows, ends) if self._group.size() > 1 else self._run_experts(rows, ends)
        outputs = self._kernels.combine(rows, places, weights)[:, None]
        return outputs if self.shared_experts is None else outputs + self.shared_experts(hidden)[0], None

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = self._kernels.router_logits(tokens, self.router.weight)
        replayed, observer, self.replayed, self.observer = self.replayed, self.observer, None, None
        if replayed is None:
            chosen = choose_experts(self._block, logits, self.router.expert_bias, self._kernels.top_k)
        else:
            chosen = replayed.long()
        weights, loss = expert_weights(self._block, logits, chosen), observer(logits, chosen) if observer else None
        return chosen, weights if loss is None else WithLoss.apply(weights, loss)

    def _run_across_ranks(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Exchange the rows with the experts' holders. NCCL takes the sizes from the host, which therefore waits."""
        counts = ends.diff(prepend=ends.new_zeros(1))
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self._group)
        sent, received = torch.stack([counts, arriving]).view(2, -1, self._count).sum(2).tolist()
        rows = all_to_all(self._group, rows, received, sent)
        experts = torch.arange(len(arriving), device=rows.device) % self._count
        places, ends = sort_by_expert(experts.repeat_interleave(arriving, output_size=len(rows)), self._count)
        rows = self._run_experts(Permute.apply(rows, inverse(places)), ends)
        return all_to_all(self._group, Permute.apply(rows, places), sent, received)

    def _run_experts(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Run the local experts on `rows`, which are sorted by expert."""
        if not len(rows):
            return rows
        first, second = cast(list[Any], list(self.experts.values()))
        if hasattr(first, "fp8"):
            return first.fp8.mlp(rows, second.fp8, ends)
        return second(self._kernels.swiglu(first(rows, ends)), ends)


class WithLoss(torch.autograd.Function):
    """Passes a tensor on, and adds `loss` to whatever loss it ends up in, on whichever pipeline stage."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor) -> Tensor:
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return grads[0], grads[0].new_ones(())


class _GroupedGemm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, ends: Tensor, kernels: Kernels) -> Tensor:
        ctx.save_for_backward(inputs, ends)
        ctx.weight, ctx.kernels = weight, kernels
        return multiply(inputs, weight.mT, ends)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, ends), gradient = ctx.saved_tensors, grads[0].contiguous()
        if ctx.needs_input_grad[1]:
            ctx.kernels.accumulate_experts(ctx.weight.main_grad, gradient, inputs, ends)
        return multiply(gradient, ctx.weight, ends), None, None, None
