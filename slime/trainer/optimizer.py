"""Megatron's distributed optimizer, around an AdamW that keeps no second copy of the weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.optimizer import DistributedOptimizer, OptimizerConfig
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

from slime.config import sections
from slime.core import heartbeat
from slime.core.errors import RunError
from slime.layers.weights import Weight
from slime.memory.sizes import OPTIMIZER_PIECE
from slime.trainer.adam_state import AdamState, State
from slime.trainer.compat import make_no_masters, typed_as_cuda
from slime.trainer.data_parallel import DataParallelPolicy
from slime.trainer.process_group import sum_over_ranks

_CPU_PIECE = 1 << 20  # stays in the cache, and keeps float32 sums exact enough


@dataclass(frozen=True)
class Piece:
    """A slice of one parameter that this rank steps at once."""

    weight: Weight
    start: int
    values: torch.Tensor
    grad: torch.Tensor
    group: int
    span: slice  # in the flat state


def piece_ranges(elements: range, on_gpu: bool) -> Iterator[tuple[int, int]]:
    size = OPTIMIZER_PIECE if on_gpu else _CPU_PIECE
    return ((start, min(start + size, elements.stop)) for start in elements[::size])


class PiecewiseAdamW(torch.optim.AdamW):
    """AdamW that steps one slice at a time, without master weights.

    A bfloat16 weight and its remainder add up, bit for bit, to the float32 master that Megatron would keep.
    """

    pieces: list[Piece]
    adam_state: AdamState
    steps = 0
    grad_divisor = 1.0

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        self.steps += 1
        if not self.pieces:  # so little is trained that this rank's shard is all padding
            return
        device = self.pieces[0].values.device
        step = torch.tensor(float(self.steps), device=device)
        divisor = torch.tensor(self.grad_divisor, device=device) if self.grad_divisor > 1 else None
        states = self.adam_state.on_device([piece.span for piece in self.pieces])
        for state, piece in zip(states, self.pieces, strict=True):
            heartbeat.beat()
            self._step_piece(piece, state, step, divisor)

    def _step_piece(self, piece: Piece, state: State, step: torch.Tensor, divisor: torch.Tensor | None) -> None:
        group, remainder = self.param_groups[piece.group], state.get("remainder")
        master, mean, square = piece.values.float(), state["exp_avg"].float(), state["exp_avg_sq"].float()
        if remainder is not None:
            master.view(torch.int32).add_(remainder)
        torch._fused_adamw_(
            [master],
            [piece.grad],
            [mean],
            [square],
            [],
            [step],
            lr=group["lr"],
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=False,
            maximize=False,
            grad_scale=divisor,
        )
        if remainder is not None:
            remainder.copy_(master.view(torch.int32))  # the low half, with a sign: the high half is then the nearest
            master.view(torch.int32).sub_(remainder)
        for stored, stepped in (piece.values, master), (state["exp_avg"], mean), (state["exp_avg_sq"], square):
            if stored is not stepped:
                stored.copy_(stepped)


class PolicyOptimizer(DistributedOptimizer):
    """Megatron's distributed optimizer, which shards the elements over the ranks and gathers the new weights."""

    def __init__(self, policy: DataParallelPolicy, options: sections.OptimizerConfig, state: AdamState) -> None:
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
        adam.pieces, adam.adam_state = list(self._pieces(policy)), state

    def clip_grad_norm(self, clip_grad: float) -> float:
        """Return the gradient's norm, and set the divisor that clips it. The step applies that, saving a pass."""
        grads = [piece.grad for piece in self.adam.pieces if not piece.weight.is_copy] or [torch.zeros(1)]
        [square] = sum_over_ranks(torch.stack(torch._foreach_norm(grads)).double().square().sum()[None])
        norm = math.sqrt(square)
        if not math.isfinite(norm):
            raise RunError(f"The gradient's norm is {norm}, so no step was taken. Lower --lr, or check the rewards.")
        self.adam.grad_divisor = (norm + 1e-6) / clip_grad
        return norm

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
