"""Keeps, of a few of the policy's training passes, what its draft learns from."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from slime.data.packing import PackedRow
from slime.speculative.training import Lesson
from slime.trainer.model import PolicyModel


@contextlib.contextmanager
def kept_lessons(model: PolicyModel, taps: Sequence[int], rows: Sequence[PackedRow]) -> Iterator[list[Lesson]]:
    """The list gets a lesson when one of `rows` passes. A layer that is recomputed later adds nothing."""
    lessons: list[Lesson] = []
    wanted, tapped = {id(row) for row in rows}, list[torch.Tensor]()
    passing: PackedRow | None = None

    def whole(hidden: torch.Tensor) -> torch.Tensor:
        return model.of_all_tokens(hidden.detach()).squeeze(1)

    def begin(_decoder: Any, _arguments: Any, keywords: dict[str, Any]) -> None:
        nonlocal passing
        row = keywords["packed_seq_params"].row
        passing = row if id(row) in wanted else None

    def tap(_layer: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        if passing:  # by position in megatron-core 0.21
            tapped.append((arguments[0] if arguments else keywords["hidden_states"]).detach())

    def end(_decoder: Any, _arguments: Any, hidden: torch.Tensor) -> None:
        nonlocal passing
        if passing:
            lessons.append(_lesson(passing, whole(torch.cat(tapped, -1)), whole(hidden)))
        passing = None
        tapped.clear()

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(model.decoder.register_forward_pre_hook(begin, with_kwargs=True))
        hooks.enter_context(model.decoder.register_forward_hook(end))
        for number in taps:
            hooks.enter_context(model.decoder.layers[number].register_forward_pre_hook(tap, with_kwargs=True))
        yield lessons


def _lesson(row: PackedRow, features: torch.Tensor, hidden: torch.Tensor) -> Lesson:
    device, queries, keys = hidden.device, torch.tensor(row.query_lengths), torch.tensor(row.key_lengths)
    run_starts, first_keys = (
        (lengths.cumsum(0) - lengths).repeat_interleave(queries).to(device, non_blocking=True)
        for lengths in (queries, keys)
    )
    prompt_starts = run_starts if row.key_rows is None else row.key_rows[first_keys]
    is_label = torch.zeros_like(row.tokens, dtype=torch.bool).index_fill_(0, row.trained_rows, True)
    return Lesson(row.tokens, row.positions, run_starts, prompt_starts, is_label, features, hidden)
