"""Forward and backward passes over packed micro-batches, under Megatron's schedule."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.pipeline_parallel import get_forward_backward_func

from slime.algorithms.objectives import ZERO_WITHOUT_ADVANTAGE, Terms
from slime.core import heartbeat
from slime.core.batch import Batch
from slime.core.collectives import from_all_ranks
from slime.data.packing import PackedSequence
from slime.trainer.compat import drop_gather_buffers
from slime.trainer.data_parallel import DataParallelPolicy
from slime.trainer.shard import columns_of
from slime.trainer.steps import Step

# Gets the columns of a micro-batch's samples, and the model's outputs for them.
Objective = Callable[..., Terms]


def accumulate_gradients(
    policy: DataParallelPolicy, step: Step, data: Batch, objective: Objective, as_logits: bool = False
) -> dict[str, float]:
    """Leave the step's gradient, summed over the ranks, in the flat buffers, and return the means of the terms."""
    logged: defaultdict[str, list[torch.Tensor]] = defaultdict(list)

    def loss_of(packed: PackedSequence, *outputs: torch.Tensor) -> torch.Tensor:
        nothing = 0 * outputs[0].flatten()[:1].sum()  # peers wait in the backward pass, whatever the loss depends on
        if not packed.samples:
            return nothing
        terms = objective(columns_of(data, packed.samples), *outputs)
        for name, value in terms.items():
            logged[name].append(value.detach())
        return terms["loss"] / step.divisor + nothing

    policy.zero_grad_buffer()
    _run(policy, step.micro_batches, loss_of, forward_only=False, as_logits=as_logits)
    sums = {name: float(torch.stack(values).double().sum()) / step.divisor for name, values in logged.items()}
    # Only the last stage has terms, and all its ranks that read one shard have the same.
    reports = policy.module.post_process and parallel_state.get_tensor_and_context_parallel_rank() == 0
    shards = list(filter(None, from_all_ranks((sums, step.total_weight, step.kept_weight) if reports else None)))
    totals = Counter[str]()
    for own, _, _ in shards:
        totals.update(own)
    coverage = sum(kept for _, _, kept in shards) / (sum(total for _, total, _ in shards) or 1) or 1
    return {"loss": 0.0} | {
        name: total if name in ZERO_WITHOUT_ADVANTAGE else total / coverage for name, total in totals.items()
    }


@torch.no_grad()
def first_outputs(policy: DataParallelPolicy, steps: Sequence[Step], data: Batch) -> list[torch.Tensor]:
    """Return each sample's log-probs, or a critic's values, on every stage. They are 0 where nothing was computed."""
    lengths = [len(mask) for mask in data["loss_masks"]]
    flat = data["loss_masks"][0].new_zeros(sum(lengths), dtype=torch.float32)
    outputs = list(flat.split(lengths))

    def record(packed: PackedSequence, output: torch.Tensor, *_: torch.Tensor) -> torch.Tensor:
        if packed.samples:
            own = [outputs[sample] for sample in packed.samples]
            torch._foreach_copy_(own, output.split(list(map(len, own))))
        return output

    _run(policy, [packed for step in steps for packed in step.micro_batches], record, forward_only=True)
    if (stages := policy.pp_group).size() > 1:
        dist.broadcast(flat, group=stages, group_src=stages.size() - 1)
    return outputs


def _run(
    policy: DataParallelPolicy,
    micro_batches: Sequence[PackedSequence],
    finish: Callable[..., torch.Tensor],
    forward_only: bool,
    as_logits: bool = False,
) -> None:
    def forward(waiting: Iterator[PackedSequence], model: DataParallelPolicy) -> tuple[torch.Tensor, Callable]:
        heartbeat.beat()
        packed = next(waiting)
        output = model(packed, as_logits)
        return finish(packed, *output) if policy.module.post_process else output, _as_megatron_loss

    images = policy.module.image_features
    if images:
        images.begin(micro_batches)
    with policy.module.fp8.quantizing_once(trains=not forward_only):
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter(micro_batches),
            model=policy,
            num_microbatches=len(micro_batches),
            seq_length=1,  # unused: stages tell each other the length of each sequence
            micro_batch_size=1,
            forward_only=forward_only,
        )
    if images:
        images.begin([])
    drop_gather_buffers()


def _as_megatron_loss(loss: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, dict[str, Any]]:
    return loss, loss.new_ones((), dtype=torch.int), {}
