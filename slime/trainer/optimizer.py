"""Megatron's distributed optimizer, around an AdamW that keeps no second copy of the weights."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from torch.autograd.graph import get_gradient_edge

from slime.config import sections
from slime.core import heartbeat
from slime.core.errors import RunError
from slime.memory.sizes import OPTIMIZER_PIECE
from slime.trainer.adam_state import AdamState
from slime.trainer.adamw import AdamWStep, Piece, UpdateBound
from slime.trainer.compat import make_no_masters, typed_as_cuda
from slime.trainer.data_parallel import DataParallelPolicy
from slime.trainer.deferred_step import DeferredSteps
from slime.trainer.process_group import sum_over_ranks

_CPU_PIECE = 1 << 18  # stays in the cache, and keeps float32 sums exact enough
_GOLDEN_STRIDE = 40503  # 2^16 over the golden ratio, whose multiples fill 16 bits evenly


def piece_ranges(elements: range, on_gpu: bool) -> Iterator[tuple[int, int]]:
    size = OPTIMIZER_PIECE if on_gpu else _CPU_PIECE
    return ((start, min(start + size, elements.stop)) for start in elements[::size])


class PiecewiseAdamW(torch.optim.AdamW):
    """AdamW that steps one slice at a time, without master weights.

    A bfloat16 weight and its remainder add up, bit for bit, to the float32 master that Megatron would keep.
    """

    pieces: list[Piece]
    adam_state: AdamState
    deferred: DeferredSteps | None = None
    steps = 0
    grad_divisor = 1.0

    def preparing(self, backward_passes: int) -> contextlib.AbstractContextManager[None]:
        """Return a context for the next step and its passes. Only a step within it can be deferred."""
        if not self.deferred:
            return contextlib.nullcontext()
        return self.deferred.selecting(self._bounds(self.steps + 1), backward_passes)

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        if self.deferred:
            self.deferred.complete()
        self.steps += 1
        if not (pieces := self.pieces):  # so little is trained that this rank's shard is all padding
            return
        device = pieces[0].values.device
        steps = [AdamWStep(group, self.steps, self.grad_divisor, device) for group in self.param_groups]
        if self.deferred:
            pieces = self.deferred.step(pieces, steps, self._bounds(self.steps))
        states = self.adam_state.on_device([piece.span for piece in pieces])
        for state, piece in zip(states, pieces, strict=True):
            heartbeat.beat()
            steps[piece.group].apply(piece.values, piece.grad, state)

    def _bounds(self, count: int) -> list[UpdateBound]:
        return [UpdateBound.of(group, count) for group in self.param_groups]


class PolicyOptimizer(DistributedOptimizer):
    """Megatron's distributed optimizer, which shards the elements over the ranks and gathers the new weights."""

    def __init__(
        self,
        policy: DataParallelPolicy,
        options: sections.OptimizerConfig,
        state: AdamState,
        deferred: DeferredSteps | None = None,
    ) -> None:
        parameters = [parameter for parameter in policy.parameters() if parameter.requires_grad]
        groups = [
            {"params": [parameter for parameter in parameters if parameter.dim() > 1], "wd_mult": 1.0},
            {"params": [parameter for parameter in parameters if parameter.dim() == 1], "wd_mult": 0.0},
        ]
        adam = PiecewiseAdamW(groups, options.lr, (options.adam_beta1, options.adam_beta2), options.adam_eps)
        config = OptimizerConfig(
            lr=options.lr,
            clip_grad=options.clip_grad or math.inf,  # the norm is wanted even without clipping
            bf16=policy.config.bf16,
            params_dtype=policy.config.params_dtype,
            use_distributed_optimizer=True,
        )
        make_no_masters(config)
        with typed_as_cuda(parameters):
            super().__init__(
                adam,
                config,
                grad_scaler=None,
                init_state_fn=None,
                model_chunks=[policy],
                per_model_buffers={index: [flat] for index, flat in enumerate(policy.flats)},
                data_parallel_group=policy.dp_cp_group,
                data_parallel_group_gloo=None,
                data_parallel_group_idx=0,
                distributed_optimizer_instance_id=0,
            )
        self.adam = adam
        adam.pieces, adam.adam_state, adam.deferred = list(self._pieces(policy)), state, deferred
        if deferred:
            deferred.adopt(adam.pieces)
            if dist.get_world_size() == 1:  # else a gradient is final only after the ranks have summed it
                self._watch_gradients(policy, deferred)

    def clip_grad_norm(self, clip_grad: float) -> float:
        """Return the gradient's norm, and set the divisor that clips it. The step applies that, saving a pass."""
        grads = [piece.grad for piece in self.adam.pieces if not piece.weight.is_copy] or [torch.zeros(1)]
        [square] = sum_over_ranks(torch.stack(torch._foreach_norm(grads)).double().square().sum()[None])
        norm = math.sqrt(square)
        if not math.isfinite(norm):
            raise RunError(f"The gradient's norm is {norm}, so no step was taken. Lower --lr, or check the rewards.")
        self.adam.grad_divisor = (norm + 1e-6) / clip_grad
        return norm

    def _watch_gradients(self, policy: DataParallelPolicy, deferred: DeferredSteps) -> None:
        """Tell `deferred` of each backward pass through a layer's weight. Others get gradients outside autograd too."""
        for weight, group in itertools.groupby(self.adam.pieces, key=lambda piece: piece.weight):
            if weight.name.startswith("decoder.layers."):
                node, pieces = get_gradient_edge(policy.module.weights[weight]).node, list(group)
                # This runs after Megatron's hook on the same node, which adds into `main_grad`.
                node.register_hook(lambda *_, pieces=pieces: deferred.count_backward_pass(pieces))

    def dither_masters(self) -> None:
        """Spread the masters evenly over the values that round to their weights, which stay as they are.

        A master that starts on its weight must move half a bfloat16 step before the weight follows, so a run's first
        updates are mostly invisible. With offsets, each weight follows its master on average, from the first step.
        """
        for piece in self.adam.pieces:
            heartbeat.beat()
            # Only the place and the value count, so that all copies of a weight agree without a message.
            places = torch.arange(piece.start, piece.start + len(piece.values), device=piece.values.device)
            offsets = places.add_(piece.values.view(torch.int16)).mul_(_GOLDEN_STRIDE).short()
            offsets.masked_fill_(piece.values == 0, 0)  # the bits below those of zero are NaN
            self.adam.adam_state.of(piece.span)["remainder"].copy_(offsets)

    def _pieces(self, policy: DataParallelPolicy) -> Iterator[Piece]:
        used = 0
        for weight, parameter in sorted(policy.module.weights.items(), key=lambda item: -item[0].numel):
            if parameter not in self.model_param_gbuf_map:
                continue  # it is frozen, or other ranks have all of it
            mine, group = self._get_model_param_range_map(parameter)["param"], int(parameter.dim() == 1)
            for start, end in piece_ranges(range(mine.start, mine.end), parameter.is_cuda):
                values, grad = (tensor.view(-1)[start:end] for tensor in (parameter.data, parameter.main_grad))
                yield Piece(weight, start, values, grad, group, slice(used, used + end - start))
                used += end - start


def make_schedule(optimizer: PolicyOptimizer, options: sections.OptimizerConfig, total_steps: int) -> Any:
    decay_steps = options.lr_decay_iters or total_steps
    warmup_steps = options.lr_warmup_iters or (options.lr_warmup_fraction or 0) * decay_steps
    return OptimizerParamScheduler(
        optimizer,
        init_lr=0.0,
        max_lr=options.lr,
        min_lr=options.min_lr,
        lr_warmup_steps=warmup_steps,
        lr_decay_steps=max(decay_steps, int(warmup_steps) + 1),  # a run may end within its warm-up
        lr_decay_style=options.lr_decay_style,
        start_wd=options.weight_decay,
        end_wd=options.weight_decay,
        wd_incr_steps=1,
        wd_incr_style="constant",
    )
