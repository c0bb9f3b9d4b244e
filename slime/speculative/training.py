"""What an Eagle3 draft learns from a forward pass of its target: to guess chains of tokens, as an engine has it do.

A chain starts at an anchor, which is a row of the pass. There the draft reads the row's token and the target's features
of the token before, and should give the target's distribution at that row. It goes on along the true tokens, but from
its own states. It sees the true entries up to the anchor, and its own after it.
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
class Lesson:
    """Each tensor has a row for each token. Rows lie in runs, and a run may continue a prompt in an earlier run."""

    tokens: Tensor
    positions: Tensor
    run_starts: Tensor  # the first row of the token's run
    prompt_starts: Tensor  # the row with the first token of its sequence
    is_label: Tensor  # whether the target's distribution there is to be learnt
    features: Tensor  # the inputs of the tapped layers, side by side
    hidden: Tensor  # what the target's head reads

    @staticmethod
    def joined(lessons: Sequence["Lesson"]) -> "Lesson":
        firsts = itertools.accumulate((len(lesson.tokens) for lesson in lessons), initial=0)
        moved = [
            replace(lesson, run_starts=lesson.run_starts + first, prompt_starts=lesson.prompt_starts + first)
            for lesson, first in zip(lessons, firsts, strict=False)
        ]
        return Lesson(*(torch.cat([getattr(lesson, field.name) for lesson in moved]) for field in fields(Lesson)))

    @functools.cached_property
    def anchors(self) -> Tensor:
        return (self.is_label & (self.positions > 0)).nonzero().squeeze(1)

    @property
    def feature_size(self) -> Tensor:
        """The root of the mean square, of a usual token: those that attention sinks into are far larger."""
        return self.features[self.anchors].float().square().mean(1).sqrt().median()


def default_learning_rate(hidden_size: int, is_new: bool) -> float:
    return (1 if is_new else 0.2) / hidden_size


def parameter_groups(draft: Eagle3Draft) -> list[dict[str, list[Tensor]]]:
    """In the order of `learning_rates`."""
    others: list[Tensor] = [weight for weight in draft.weights.values() if weight is not draft.fc.weight]
    return [{"params": others}, {"params": [draft.fc.weight]}]


def learning_rates(peak: float, steps_taken: int, feature_size: float) -> tuple[float, float]:
    """Of all other weights, and of `fc`, whose inputs no norm has brought to size."""
    rate = peak * min(1, (steps_taken + 1) / _WARM_UP_STEPS)
    return rate, rate / max(feature_size, 1)


def unrolled(
    draft: Eagle3Draft, lesson: Lesson, embeddings: Tensor, anchors: Tensor, depth: int
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """For each depth: the row that each chain has reached, whether that has a label, and what the head reads there."""
    rows, starts, prompts = (
        torch.arange(len(embeddings), device=anchors.device),
        lesson.run_starts,
        lesson.prompt_starts,
    )
    prompt_stops = prompts + lesson.positions[starts]
    before = torch.where(rows > starts, rows, prompt_stops).sub(1).clamp(min=0)
    states, positions = draft.fc(lesson.features)[before], (lesson.positions - 1).clamp(min=0)
    keys, values = draft.keys_and_values(embeddings, states, positions)
    in_run = (rows >= starts[anchors, None]) & (rows < anchors[:, None])
    in_prompt = (rows >= prompts[anchors, None]) & (rows < prompt_stops[anchors, None])
    visible = (in_run | in_prompt) & (lesson.positions > 0)  # a sequence's first token has no entry

    def attend(queries: Tensor, own_keys: Tensor, own_values: Tensor) -> Tensor:
        nonlocal keys, values, visible
        keys, values = torch.cat([keys, own_keys]), torch.cat([values, own_values])
        visible = torch.cat([visible, torch.eye(len(anchors), dtype=torch.bool, device=anchors.device)], 1)
        # On a card, the only kernel that takes a mask and saves memory cannot share heads.
        shared = (tensor.repeat_interleave(queries.shape[1] // tensor.shape[1], 1) for tensor in (keys, values))
        by_head = (tensor.transpose(0, 1)[None] for tensor in (queries, *shared))
        with sdpa_kernel(_KERNELS):
            read = scaled_dot_product_attention(next(by_head), next(by_head), next(by_head), visible)
        return read[0].transpose(0, 1)

    states = states[anchors]
    for ahead in range(depth):
        reached = (anchors + ahead).clamp(max=len(rows) - 1)
        states = draft(embeddings[reached], states, positions[reached], attend)
        is_in_run = (reached == anchors + ahead) & (starts[reached] == starts[anchors])
        yield reached, is_in_run & lesson.is_label[reached], draft.norm(states)


def add_gradients(
    draft: Eagle3Draft,
    lesson: Lesson,
    embeddings: Tensor,
    target_head: Tensor,
    anchors: Tensor,
    depth: int,
    temperature: float,
) -> Tensor:
    """Of the KL from the target, summed over the chains. `target_head` has the rows of the draft's tokens.

    Returns three sums over the chains: that loss, the right first guesses, and 1.
    """
    head = target_head if draft.load_lm_head_from_target else draft.lm_head.weight
    total_weight = sum(_DEPTH_DISCOUNT**ahead for ahead in range(depth))
    outputs, gradients, losses, hits = [], [], [], []
    for ahead, (rows, has_label, output) in enumerate(unrolled(draft, lesson, embeddings, anchors, depth)):
        # Each depth goes back through the head at once, so that only one table of logits exists.
        leaf, weights = output.detach().requires_grad_(), has_label * (_DEPTH_DISCOUNT**ahead / total_weight)
        logits = leaf @ head.T
        with torch.no_grad():
            wanted = (lesson.hidden[rows] @ target_head.T).float().div_(temperature).softmax(1)
            found = logits.log_softmax(1, dtype=torch.float32)
            hits.append((found.argmax(1) == wanted.argmax(1)).sum())
            losses.append(torch.xlogy(wanted, wanted).addcmul_(wanted, found, value=-1).sum(1).mul_(weights).sum())
            by_logit = found.exp_().sub_(wanted).mul_(weights[:, None]).to(logits.dtype)
        logits.backward(by_logit)
        outputs.append(output)
        gradients.append(leaf.grad)
        del logits, wanted, found, by_logit
    torch.autograd.backward(outputs, gradients)
    return torch.stack([torch.stack(losses).sum(), hits[0].float(), torch.full_like(losses[0], len(anchors))])
