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

from slime.layers.kernels.routing import choose_experts, expert_weights
from slime.layers.megatron.decoder import BuildContext, unallocated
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


class MoEModule(nn.Module):
    """Routes tokens, exchanges them between ranks, and runs the local experts.

    Under tensor parallelism an expert is several narrower ones whose outputs add up, so a token goes to each.
    """

    def __init__(self, block: MoE, context: BuildContext) -> None:
        super().__init__()
        self._block, self._etp_size, self._swiglu = block, context.shard.expert_tensor.count, context.kernels.swiglu
        self._count = len(context.shard.experts.of(block.num_experts))
        self._group = parallel_state.get_expert_tensor_and_model_parallel_group()
        hidden, inner = block.expert.hidden_size, block.expert.ffn_size // self._etp_size
        self.router = unallocated(block.num_experts, hidden, sequence_parallel=context.config.sequence_parallel)
        bias = torch.zeros(block.num_experts, device=context.device) if block.sigmoid_router else None
        self.router.register_buffer("expert_bias", bias)
        self.experts = nn.ModuleDict(
            {  # `allreduce=False` is Megatron's mark for a weight that only the holders of these experts have
                "linear_fc1": unallocated(self._count, 2 * inner, hidden, allreduce=False),
                "linear_fc2": unallocated(self._count, hidden, inner, allreduce=False),
            }
        )
        self.shared_experts = SharedExpertModule(block.shared, context) if block.shared else None
        # For the next call only: the experts to use, and a function of the logits and experts that may give a loss.
        self.replayed: Tensor | None = None
        self.observer: Callable[[Tensor, Tensor], Tensor | None] | None = None

    def forward(self, hidden: Tensor, **_: Any) -> tuple[Tensor, None]:
        tokens = hidden.squeeze(1)
        chosen, weights = self._route(tokens)
        holders = (chosen // self._count * self._etp_size)[:, :, None] + torch.arange(
            self._etp_size, device=chosen.device
        )
        destinations = (holders * self._count + chosen[:, :, None] % self._count).flatten()
        counts = destinations.new_zeros(self._group.size() * self._count)
        counts.index_add_(0, destinations, torch.ones_like(destinations))
        order = destinations.argsort(stable=True)
        rows = _Permute.apply(tokens.repeat_interleave(len(order) // len(tokens), 0), order)
        rows = self._run_across_ranks(rows, counts) if self._group.size() > 1 else self._run_experts(rows, counts)
        outputs = _Permute.apply(rows, order.argsort()).view(len(tokens), -1, tokens.shape[1])
        outputs = weights.repeat_interleave(self._etp_size, 1)[:, None].to(outputs.dtype) @ outputs
        return outputs if self.shared_experts is None else outputs + self.shared_experts(hidden)[0], None

    def _route(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        logits = functional.linear(tokens.float(), self.router.weight.float())
        replayed, observer, self.replayed, self.observer = self.replayed, self.observer, None, None
        chosen = choose_experts(self._block, logits, self.router.expert_bias) if replayed is None else replayed.long()
        weights, loss = expert_weights(self._block, logits, chosen), observer(logits, chosen) if observer else None
        return chosen, weights if loss is None else WithLoss.apply(weights, loss)

    def _run_across_ranks(self, rows: Tensor, counts: Tensor) -> Tensor:
        arriving = torch.empty_like(counts)
        dist.all_to_all_single(arriving, counts, group=self._group)
        sent, received = torch.stack([counts, arriving]).view(2, -1, self._count).sum(2).tolist()
        rows = all_to_all(self._group, rows, received, sent)
        experts = torch.arange(len(arriving), device=rows.device) % self._count
        order = experts.repeat_interleave(arriving, output_size=len(rows)).argsort(stable=True)
        rows = self._run_experts(_Permute.apply(rows, order), arriving.view(-1, self._count).sum(0))
        return all_to_all(self._group, _Permute.apply(rows, order.argsort()), sent, received)

    def _run_experts(self, rows: Tensor, counts: Tensor) -> Tensor:
        """Run the local experts on `rows`, which are sorted by expert."""
        if not len(rows):
            return rows
        ends = counts.cumsum(0, dtype=torch.int32)
        first, second = cast(list[Any], list(self.experts.values()))
        if hasattr(first, "fp8"):
            return first.fp8.mlp(rows, second.fp8, ends)
        return second(self._swiglu(first(rows, ends)), ends)


class WithLoss(torch.autograd.Function):
    """Passes a tensor on, and adds `loss` to whatever loss it ends up in, on whichever pipeline stage."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, loss: Tensor) -> Tensor:
        return tensor

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor]:
        return grads[0], grads[0].new_ones(())


class _Permute(torch.autograd.Function):
    """Permutes rows. Unlike that of indexing, its backward pass need not accumulate."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor) -> Tensor:
        ctx.save_for_backward(order)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        [grad], [order] = grads, ctx.saved_tensors
        return grad.new_empty(grad.shape).index_copy_(0, order, grad), None
