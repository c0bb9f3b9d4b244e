"""The functions that stock SGLang calls as a `--custom-weight-loader`. Each passes over the other's model."""

from typing import Any

import torch

from slime.engines.sglang.compat import draft_token_maps
from slime.weight_sync.worker import visit


def target(model: torch.nn.Module, _named_tensors: Any) -> None:
    if not _is_draft(model):
        visit(model, "target", rank=_rank())


def draft(model: torch.nn.Module, _named_tensors: Any) -> None:
    if _is_draft(model):
        visit(model, "draft", draft_token_maps(model), rank=_rank())


def _is_draft(model: torch.nn.Module) -> bool:
    return "Eagle3" in type(model).__name__


def _rank() -> int:
    return torch.distributed.get_rank()  # an engine has no ranks but those of its tensor parallelism
