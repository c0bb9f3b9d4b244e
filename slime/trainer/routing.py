"""What training does with a model's routers: replay of their choices, the load-balancing loss, and the bias update."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from slime.config import Config
from slime.config.layout import ModelShard
from slime.data.packing import PackedSequence, rows_of_samples
from slime.layers import MoE
from slime.layers.kernels.routing import expert_probabilities
from slime.models import ModelSpec
from slime.trainer.process_group import sum_over_ranks
from slime.trainer.steps import Step


class Routing:
    """Steers and observes the MoE layers of one rank.

    Loads count a shared prompt once for each sample, and padding not at all, so they do not depend on the layout.
    """

    def __init__(self, config: Config, spec: ModelSpec, shard: ModelShard, layers: Sequence[Any]) -> None:
        self._options, self._bias_rate, self._tensor = config.training, config.bias_update_rate, shard.tensor
        self._replays_engine = self._options.use_rollout_routing_replay and not spec.is_critic
        self._layer_count = sum(isinstance(layer.mlp, MoE) for layer in spec.layers)
        self._pass = ""  # the prefix of its log-probs
        self._is_recording = False
        self._recorded: dict[int, tuple[PackedSequence, dict[int, Tensor]]] = {}  # by id, which the entry keeps in use
        self._members: tuple[PackedSequence, Tensor] | None = None
        self._loads: dict[Any, Tensor] = {}
        self._losses: list[Tensor] = []
        if self._replays_engine or self._options.use_routing_replay or config.balances_experts:
            for number, layer in zip(shard.layers, layers, strict=True):
                if isinstance(block := spec.layers[number].mlp, MoE):
                    layer.register_forward_pre_hook(functools.partial(self._prepare, number, block), with_kwargs=True)

    @contextlib.contextmanager
    def log_prob_pass(self, prefix: str, steps: Sequence[Step]) -> Iterator[None]:
        """Route as the model with this prefix does. The old policy, which has none, records its choices."""
        self._pass = prefix
        self._is_recording = not prefix and self._options.use_routing_replay and not self._replays_engine
        if self._is_recording:  # also on a pipeline stage without experts, since all must agree on `needs_recording`
            self._recorded |= {id(packed): (packed, {}) for step in steps for packed in step.micro_batches}
        try:
            yield
        finally:
            self._pass, self._is_recording = "", False

    def needs_recording(self, steps: Sequence[Step]) -> bool:
        """Return whether --use-routing-replay still lacks the old policy's choices for these steps."""
        is_wanted = self._options.use_routing_replay and not self._replays_engine
        return is_wanted and any(id(packed) not in self._recorded for step in steps for packed in step.micro_batches)

    def begin_step(self, step: Step) -> None:
        self._step = step

    def finish_step(self) -> dict[str, float]:
        """Update the selection biases, and return the step's metrics. All ranks call this."""
        group = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
        for router, load in self._loads.items():
            if group.size() > 1:
                dist.all_reduce(load, group=group)
            router.expert_bias += self._bias_rate * (load.mean() - load).sign()
        losses, self._losses, self._loads, self._members = self._losses, [], {}, None
        if not self._options.moe_aux_loss_coeff:
            return {}
        [total] = sum_over_ranks(torch.stack(losses or [torch.zeros(())]).sum()[None])
        return {"load_balancing_loss": total / self._layer_count}

    def finish_round(self) -> None:
        self._recorded.clear()

    def _prepare(self, number: int, block: MoE, layer: Any, _: Any, keywords: dict[str, Any]) -> None:
        """Set up an MoE layer's next call. Megatron hands the micro-batch to a layer, but not on to its MLP."""
        packed = keywords["packed_seq_params"].packed
        if self._replays_engine:
            if self._pass != "teacher_":  # a teacher's own routing is a part of what it knows
                layer.mlp.replayed = self._own(packed.experts[:, number])
        elif id(packed) in self._recorded and not (self._pass or self._is_recording):
            layer.mlp.replayed = self._recorded[id(packed)][1][number]
        layer.mlp.observer = functools.partial(self._observe, number, block, layer.mlp.router, packed)

    def _observe(
        self, number: int, block: MoE, router: Any, packed: PackedSequence, logits: Tensor, chosen: Tensor
    ) -> Tensor | None:
        """Take note of a layer's routing, and return its loss if it has one."""
        if self._is_recording:
            self._recorded[id(packed)][1][number] = chosen.short()
        if not torch.is_grad_enabled():  # so a recomputed layer counts once
            return None
        if self._bias_rate:
            load = self._loads.setdefault(router, logits.new_zeros(block.num_experts, dtype=torch.float64))
            load.index_add_(
                0, chosen.flatten(), self._membership(packed).sum(0).double().repeat_interleave(block.top_k)
            )
        if not self._options.moe_aux_loss_coeff or not packed.samples:
            return None
        loss = self._balancing_loss(block, packed, expert_probabilities(block, logits))
        self._losses.append(loss.detach())
        return self._options.moe_aux_loss_coeff * loss

    def _balancing_loss(self, block: MoE, packed: PackedSequence, probabilities: Tensor) -> Tensor:
        """Return this rank's part of experts x sum(share of the choices x mean probability), which is 1 when even."""
        members = self._membership(packed)
        weights = members.new_tensor([self._step.sample_weights[sample] for sample in packed.samples])
        if self._options.moe_router_load_balancing_type == "aux_loss":  # the micro-batch is one long sample
            members, weights = members.sum(0, keepdim=True), weights.sum()[None]
        best = torch.zeros_like(probabilities).scatter_(1, probabilities.topk(block.top_k).indices, 1)
        counts = members @ best
        if (group := parallel_state.get_tensor_and_context_parallel_group()).size() > 1:
            dist.all_reduce(counts, group=group)
        lengths = (counts.sum(1) / block.top_k).clamp(min=1)
        losses = block.num_experts / block.top_k * (counts * (members @ probabilities)).sum(1) / lengths.square()
        return weights @ losses / self._step.divisor

    def _membership(self, packed: PackedSequence) -> Tensor:
        """Return [samples, this rank's tokens], with a 1 where a token belongs to a sample that is trained."""
        if self._members is None or self._members[0] is not packed:
            ranks, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
            members, rows = torch.zeros(ranks * len(packed.tokens), len(packed.samples)), rows_of_samples(packed)
            for column, sample in enumerate(packed.samples):
                members[rows[sample], column] = float(self._step.sample_weights[sample] > 0)
            self._members = packed, self._own(members.chunk(ranks)[rank]).T.to(packed.tokens.device)
        return self._members[1]

    def _own(self, rows: Tensor) -> Tensor:
        """Return this rank's rows under sequence parallelism, which is on wherever experts meet tensor parallelism."""
        return rows.chunk(self._tensor.count)[self._tensor.index]
