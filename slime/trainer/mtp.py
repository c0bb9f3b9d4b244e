"""The MTP loss: the cross-entropy of the token after the next, as a mean over a step's trained tokens."""

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from torch import Tensor

from slime.config import Config
from slime.core.batch import Batch
from slime.data.packing import PackedSequence, rows_of_samples
from slime.trainer.process_group import sum_over_ranks
from slime.trainer.steps import Step


class MTPLoss:
    """The targets and the running loss of one step. All ranks make one, and all call `metrics`."""

    def __init__(self, config: Config, step: Step, data: Batch) -> None:
        self._data, self._factor = data, config.training.mtp_loss_scaling_factor
        self._copies = config.parallel.tensor_model_parallel_size
        counts = [self._target_mask(sample).sum() for packed in step.micro_batches for sample in packed.samples]
        [total] = sum_over_ranks(torch.stack(counts or [torch.zeros(())]).sum()[None])
        self._count = max(total / config.parallel.trainers_per_shard, 1)
        self._losses = [torch.zeros((), device=data["tokens"][0].device)]

    def look_ahead(self, packed: PackedSequence) -> tuple[Tensor, Tensor, Tensor]:
        """Return the next token of each of this rank's rows, the rows that have a target, and those targets."""
        ranks, rank = parallel_state.get_context_parallel_world_size(), parallel_state.get_context_parallel_rank()
        length, sample_rows, empty = len(packed.tokens), rows_of_samples(packed), packed.tokens[:0]
        next_tokens, all_rows, all_targets = packed.tokens.new_zeros(ranks * length), [empty], [empty]
        for sample in packed.samples:
            tokens, mask = self._data["tokens"][sample], self._target_mask(sample)
            rows = sample_rows[sample][: len(tokens) - 1].to(tokens.device)
            next_tokens[rows] = tokens[1:]
            all_rows.append(rows[:-1][mask])
            all_targets.append(tokens[2:][mask])
        rows, targets = torch.cat(all_rows) - rank * length, torch.cat(all_targets)
        is_own = (rows >= 0) & (rows < length)
        return next_tokens.chunk(ranks)[rank], rows[is_own], targets[is_own]

    def add(self, log_probs: Tensor) -> Tensor:
        """Return what these log-probs of targets add to the objective."""
        loss = -log_probs.sum() / self._count
        self._losses.append(loss.detach())
        return self._factor * loss

    def metrics(self) -> dict[str, float]:
        [total] = sum_over_ranks(torch.stack(self._losses).sum()[None])
        return dict.fromkeys(["mtp_loss", "mtp_1_loss"], total / self._copies)

    def _target_mask(self, sample: int) -> Tensor:
        """Return which of a sample's tokens from the third on are trained."""
        tokens, mask = self._data["tokens"][sample], self._data["loss_masks"][sample]
        return torch.nn.functional.pad(mask, (len(tokens) - len(mask), 0))[2:] != 0


def embedding_for_last_stage(own: Tensor | None, like: Tensor | None) -> Tensor | None:
    """Send the first pipeline stage's `own` embedding to the last, whose head is `like` it. Return it there."""
    stages = parallel_state.get_pipeline_model_parallel_group()
    if own is not None and like is None:
        dist.send(own, group=stages, group_dst=stages.size() - 1)
    elif own is None and like is not None:
        dist.recv(own := torch.empty_like(like), group=stages, group_src=0)
    return None if like is None else own
