"""What a custom loss is given, and the functions that it may call, under THUDM/slime's names."""

import itertools
from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from megatron.core import parallel_state, tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams

from slime.algorithms.policy_loss import icepop_function
from slime.core.batch import Batch

__all__ = ["get_log_probs_and_entropy", "icepop_function"]

_MAY_BE_ABSENT = ("log_probs", "ref_log_probs", "values", "advantages", "returns", "rollout_log_probs")


def get_log_probs_and_entropy(
    logits: torch.Tensor,
    *,
    args: Namespace,
    unconcat_tokens: Sequence[torch.Tensor],
    total_lengths: Sequence[int],
    response_lengths: Sequence[int],
    with_entropy: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, dict[str, list[torch.Tensor]]]:
    """Return an empty tensor, and `log_probs` (and `entropy`) of each response at the rollout's temperature."""
    ends = itertools.accumulate(total_lengths)
    rows = [logits[0, end - length - 1 : end - 1] for end, length in zip(ends, response_lengths, strict=True)]
    samples = zip(unconcat_tokens, response_lengths, strict=True)
    targets = torch.cat([tokens[len(tokens) - length :] for tokens, length in samples])
    scaled, width = torch.cat(rows) / args.rollout_temperature, logits.shape[-1]
    logsumexp = tensor_parallel.gather_from_tensor_model_parallel_region(scaled.logsumexp(1, keepdim=True))
    log_probs = scaled - tensor_parallel.copy_to_tensor_model_parallel_region(logsumexp.logsumexp(1, keepdim=True))
    columns = targets - parallel_state.get_tensor_model_parallel_rank() * width
    own = columns.clamp(0, width - 1)
    parts = {"log_probs": log_probs.gather(1, own[:, None]).squeeze(1) * (own == columns)}
    if with_entropy:
        parts["entropy"] = -(log_probs.exp() * log_probs).sum(1)
    return logits.new_empty(0), {
        name: list(tensor_parallel.reduce_from_tensor_model_parallel_region(part).split(list(response_lengths)))
        for name, part in parts.items()
    }


def with_packed_columns(batch: Batch) -> Batch:
    """Add the packed tokens and masks that a custom loss reads. A mask is on the position that predicts its token."""
    tokens, lengths = torch.cat(batch["tokens"]), batch["total_lengths"]
    pairs = zip(batch["loss_masks"], lengths, strict=True)
    masks = [torch.nn.functional.pad(mask, (length - len(mask) - 1, 1)) for mask, length in pairs]
    cu_seqlens = tokens.new_tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    layout = PackedSeqParams("thd", cu_seqlens, cu_seqlens, max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths))
    packed = {"tokens": tokens[None], "full_loss_masks": torch.cat(masks)[None], "packed_seq_params": layout}
    return dict.fromkeys(_MAY_BE_ABSENT) | batch | {"unconcat_tokens": batch["tokens"]} | packed
