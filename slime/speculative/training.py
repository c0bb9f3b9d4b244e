"""The loss of an Eagle3 draft: it learns to guess chains of tokens from a forward pass of its target.

A chain begins at a start position of the packed sequence. There the draft reads the token and the target's auxiliary
hidden states of the token before, and should give the target's distribution. It goes on along the true tokens, but from
its own states. It attends to the true entries up to the start position, and to its own after it.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from slime.speculative.eagle3 import Eagle3Draft

_DEPTH_DISCOUNT = 0.8  # a later guess counts only if the earlier ones were right
_WARM_UP_STEPS = 8
# Not cuDNN, which makes and keeps a plan for each new shape.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
ADAM_BETAS, LARGEST_GRADIENT_NORM = (0.9, 0.95), 1.0


@dataclass(frozen=True)
class DraftBatch:
    """What a draft trains on, with a row for each token. Rows lie in runs, and a run may continue an earlier prompt."""

    tokens: Tensor
    positions: Tensor
    run_starts: Tensor  # the first row of the token's run
    prompt_starts: Tensor  # the row with the first token of its sequence
    is_label: Tensor  # whether the target's distribution there is to be learnt
    aux_hidden: Tensor  # the inputs of the aux layers, concatenated
    hidden: Tensor  # what the target's head reads

    @staticmethod
    def joined(draft_batches: Sequence["DraftBatch"]) -> "DraftBatch":
        firsts = itertools.accumulate((len(draft_batch.tokens) for draft_batch in draft_batches), initial=0)
        moved = [
            replace(
                draft_batch, run_starts=draft_batch.run_starts + first, prompt_starts=draft_batch.prompt_starts + first
            )
            for draft_batch, first in zip(draft_batches, firsts, strict=False)
        ]
        return DraftBatch(
            *(torch.cat([getattr(draft_batch, field.name) for draft_batch in moved]) for field in fields(DraftBatch))
        )

    @functools.cached_property
    def start_positions(self) -> Tensor:
        return (self.is_label & (self.positions > 0)).nonzero().squeeze(1)

    @property
    def aux_rms(self) -> Tensor:
        """The median RMS of a token's auxiliary hidden states. Attention sinks would dominate a mean."""
        return self.aux_hidden[self.start_positions].float().square().mean(1).sqrt().median()


def default_learning_rate(hidden_size: int, is_new: bool) -> float:
    return (1 if is_new else 0.2) / hidden_size


def parameter_groups(draft: Eagle3Draft) -> list[dict[str, list[Tensor]]]:
    """Return the optimizer's parameter groups, in the order of `learning_rates`."""
    others: list[Tensor] = [weight for weight in draft.weights.values() if weight is not draft.fc.weight]
    return [{"params": others}, {"params": [draft.fc.weight]}]


def learning_rates(peak: float, steps_taken: int, aux_rms: float) -> tuple[float, float]:
    """Return the learning rates of all other weights and of `fc`, whose inputs are not normalized."""
    rate = peak * min(1, (steps_taken + 1) / _WARM_UP_STEPS)
    return rate, rate / max(aux_rms, 1)


def unrolled(
    draft: Eagle3Draft, draft_batch: DraftBatch, embeddings: Tensor, start_positions: Tensor, depth: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield for each depth the row that each chain has reached, whether that has a label, and the head's input."""
    rows, starts, prompts = (
        torch.arange(len(embeddings), device=start_positions.device),
        draft_batch.run_starts,
        draft_batch.prompt_starts,
    )
    prompt_stops = prompts + draft_batch.positions[starts]
    before = torch.where(rows > starts, rows, prompt_stops).sub(1).clamp(min=0)
    states, positions = draft.fc(draft_batch.aux_hidden)[before], (draft_batch.positions - 1).clamp(min=0)
    keys, values = draft.keys_and_values(embeddings, states, positions)
    in_run = (rows >= starts[start_positions, None]) & (rows < start_positions[:, None])
    in_prompt = (rows >= prompts[start_positions, None]) & (rows < prompt_stops[start_positions, None])
    visible = (in_run | in_prompt) & (draft_batch.positions > 0)  # a sequence's first token has no entry

    def attend(queries: Tensor, own_keys: Tensor, own_values: Tensor) -> Tensor:
        nonlocal keys, values, visible
        keys, values = torch.cat([keys, own_keys]), torch.cat([values, own_values])
        visible = torch.cat(
            [visible, torch.eye(len(start_positions), dtype=torch.bool, device=start_positions.device)], 1
        )
        # On a GPU, the only kernel that takes a mask and saves memory cannot share heads.
        shared = (tensor.repeat_interleave(queries.shape[1] // tensor.shape[1], 1) for tensor in (keys, values))
        by_head = (tensor.transpose(0, 1)[None] for tensor in (queries, *shared))
        with sdpa_kernel(_KERNELS):
            read = scaled_dot_product_attention(next(by_head), next(by_head), next(by_head), visible)
        return read[0].transpose(0, 1)

    states = states[start_positions]
    for ahead in range(depth):
        reached = (start_positions + ahead).clamp(max=len(rows) - 1)
        states = draft(embeddings[reached], states, positions[reached], attend)
        is_in_run = (reached == start_positions + ahead) & (starts[reached] == starts[start_positions])
        yield reached, is_in_run & draft_batch.is_label[reached], draft.norm(states)


def add_gradients(
    draft: Eagle3Draft,
    draft_batch: DraftBatch,
    embeddings: Tensor,
    target_head: Tensor,
    start_positions: Tensor,
    depth: int,
    temperature: float,
) -> Tensor:
    """Accumulate the gradient of the KL from the target, summed over the chains.

    `target_head` has the rows of the draft's tokens. Returns three sums over the chains: that loss, the right first
    guesses, and 1.
    """
    head = target_head if draft.load_lm_head_from_target else draft.lm_head.weight
    total_weight = sum(_DEPTH_DISCOUNT**ahead for ahead in range(depth))
    outputs, gradients, losses, hits = [], [], [], []
    for ahead, (rows, has_label, output) in enumerate(unrolled(draft, draft_batch, embeddings, start_positions, depth)):
        # Each depth goes back through the head at once, so that only one tensor of logits exists.
        leaf, weights = output.detach().requires_grad_(), has_label * (_DEPTH_DISCOUNT**ahead / total_weight)
        logits = leaf @ head.T
        with torch.no_grad():
            wanted = (draft_batch.hidden[rows] @ target_head.T).float().div_(temperature).softmax(1)
            found = logits.log_softmax(1, dtype=torch.float32)
            hits.append((found.argmax(1) == wanted.argmax(1)).sum())
            losses.append(torch.xlogy(wanted, wanted).addcmul_(wanted, found, value=-1).sum(1).mul_(weights).sum())
            by_logit = found.exp_().sub_(wanted).mul_(weights[:, None]).to(logits.dtype)
        logits.backward(by_logit)
        outputs.append(output)
        gradients.append(leaf.grad)
        del logits, wanted, found, by_logit
    torch.autograd.backward(outputs, gradients)
    return torch.stack([torch.stack(losses).sum(), hits[0].float(), torch.full_like(losses[0], len(start_positions))])
