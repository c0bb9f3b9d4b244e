"""The trainer's Gated DeltaNet over packed sequences, which Megatron's refuses."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core import parallel_state
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    all_to_all,
    copy_to_tensor_model_parallel_region,
)
from torch import Tensor, nn

from slime.data.packing import PackedSequence
from slime.layers.gated_delta_net import GatedDeltaNet
from slime.layers.kernels.delta_rule import log_decay, split_projections
from slime.layers.kernels.plain import Lengths
from slime.layers.megatron.attention import AttentionMetadata
from slime.layers.megatron.decoder import BuildContext


@dataclass(frozen=True)
class RecurrentOrder:
    """The tokens of all context-parallel ranks as whole sequences, with the responses to shared prompts last.

    Such a response starts from its prompt's last state. It is led by copies of the prompt's last tokens, which only
    its convolution reads.
    """

    sequences: Lengths
    roots: Lengths  # the sequences that start from nothing
    responses: Lengths | None = None
    prompts: Tensor | None = None  # for each response, the index of its prompt among the roots
    is_own: Tensor | None = None  # for each token of the responses, whether it is no such copy
    rows: Tensor | None = None  # the packed row of each token; None if the packed order is this one
    places: Tensor | None = None  # the token of each packed row

    @classmethod
    def of(cls, packed: PackedSequence, ranks: int, lead: int) -> "RecurrentOrder":
        device = packed.tokens.device
        if packed.key_rows is None:
            whole = Lengths.of(packed.query_lengths, device)
            return cls(whole, whole)
        roots = [segment.rows for segment in packed.segments if not segment.context]
        responses = [segment for segment in packed.segments if segment.context]
        leads = [range(0)] * len(roots) + [item.context[max(0, len(item.context) - lead) :] for item in responses]
        runs = list(zip(leads, roots + [item.rows for item in responses], strict=True))
        lengths = [len(copies) + len(own) for copies, own in runs]
        rows = packed.places[torch.cat([torch.arange(span.start, span.stop) for run in runs for span in run])]
        is_own = torch.cat([torch.arange(-len(copies), len(own)) >= 0 for copies, own in runs])
        places = torch.zeros(ranks * len(packed.tokens), dtype=torch.int64)  # no token reads the padding
        places[rows[is_own]] = is_own.nonzero()[:, 0]
        prompts = torch.tensor([roots.index(item.context) for item in responses], dtype=torch.int64)
        tensors = prompts, is_own[sum(map(len, roots)) :, None], rows, places
        return cls(
            Lengths.of(lengths, device),
            Lengths.of(lengths[: len(roots)], device),
            Lengths.of(lengths[len(roots) :], device) if responses else None,
            *(tensor.to(device, non_blocking=True) for tensor in tensors),
        )


class GatedDeltaNetModule(nn.Module):
    def __init__(self, block: GatedDeltaNet, context: BuildContext) -> None:
        super().__init__()
        self._block, self._kernels, self._tp_size = block, context.kernels, context.shard.tensor.count
        self._context = parallel_state.get_context_parallel_group()
        options = {"config": context.config, "init_method": context.config.init_method, "bias": False}
        self.in_proj = ColumnParallelLinear(block.hidden_size, sum(block.projection_sizes), **options)
        self.conv1d = nn.ParameterDict({"weight": _unset(sum(block.qkv_sizes) // self._tp_size, block.conv_size)})
        self.A_log, self.dt_bias = (_unset(block.num_value_heads // self._tp_size) for _ in range(2))
        self.out_norm = nn.ParameterDict({"weight": _unset(block.value_dim)})
        self.out_proj = RowParallelLinear(
            block.value_size, block.hidden_size, input_is_parallel=True, skip_bias_add=True, **options
        )

    def forward(self, hidden: Tensor, *, packed_seq_params: AttentionMetadata, **_: Any) -> tuple[Any, None]:
        block, ranks, orders = self._block, self._context.size(), packed_seq_params.recurrent_orders
        if block not in orders:
            orders[block] = RecurrentOrder.of(packed_seq_params.packed, ranks, block.conv_size - 1)
        qkv, gate, strength, steps = split_projections(block, self.in_proj(hidden)[0].squeeze(1), self._tp_size)
        inputs = qkv, log_decay(steps, self.A_log, self.dt_bias), strength.sigmoid()
        if ranks > 1:
            outputs = self._run_across_ranks(*inputs, orders[block])
        else:
            outputs = self._run(*inputs, self.conv1d["weight"], orders[block])
        # Each tensor-parallel rank has the norm's gradient from its own heads.
        weight = copy_to_tensor_model_parallel_region(self.out_norm["weight"])
        outputs = self._kernels.gated_norm(outputs, gate.unflatten(1, (-1, block.value_dim)), weight, block.eps)
        return self.out_proj(outputs.flatten(1)[:, None])

    def _run_across_ranks(self, qkv: Tensor, decay: Tensor, strength: Tensor, order: RecurrentOrder) -> Tensor:
        """Exchange all heads of this rank's tokens for some heads of all tokens, run those, and exchange back."""
        group, ranks = self._context, self._context.size()
        sizes, heads = [size // self._tp_size for size in self._block.qkv_sizes], [decay.shape[1]]
        qkv, decay, strength = (
            all_to_all(group, _by_rank(tensor, parts, ranks).flatten(0, 1))
            for tensor, parts in ((qkv, sizes), (decay, heads), (strength, heads))
        )
        conv_weight = _by_rank(self.conv1d["weight"].T, sizes, ranks)[group.rank()].T
        outputs = all_to_all(group, self._run(qkv, decay, strength, conv_weight, order))
        return outputs.unflatten(0, (ranks, -1)).transpose(0, 1).flatten(1, 2)

    def _run(self, qkv: Tensor, decay: Tensor, strength: Tensor, conv_weight: Tensor, order: RecurrentOrder) -> Tensor:
        if order.rows is not None:
            qkv, decay, strength = qkv[order.rows], decay[order.rows], strength[order.rows]
        inputs = *self._kernels.convolved_heads(self._block, qkv, conv_weight, order.sequences), decay, strength
        if order.responses is None:
            outputs, _ = self._kernels.delta_rule(inputs, order.roots)
        else:
            counts = [sum(order.roots.lengths), sum(order.responses.lengths)]
            roots, (*heads, decay, strength) = zip(*(tensor.split(counts) for tensor in inputs), strict=True)
            first, states = self._kernels.delta_rule(roots, order.roots)
            # With no decay and no write, the copied tokens leave the state as it is.
            responses = *heads, decay * order.is_own, strength * order.is_own
            outputs = torch.cat([first, self._kernels.delta_rule(responses, order.responses, states[order.prompts])[0]])
        return outputs if order.places is None else outputs[order.places]


def _by_rank(tensor: Tensor, sizes: Sequence[int], ranks: int) -> Tensor:
    """Return [ranks, rows, columns], where each rank has its share of each of these runs of columns."""
    return torch.cat([part.unflatten(1, (ranks, -1)).transpose(0, 1) for part in tensor.split(list(sizes), 1)], 2)


def _unset(*size: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(size))
