"""The function that stock SGLang calls as a `--custom-weight-loader`."""

from typing import Any

import torch

from slime.backends.door.inside import visit
from slime.backends.sglang_utils.compat import draft_token_maps


def enter(model: torch.nn.Module, _named_tensors: Any) -> None:
    rank = torch.distributed.get_rank()  # an engine has no ranks but those of its tensor parallelism
    if "Eagle3" in type(model).__name__:
        visit(model, "draft", draft_token_maps(model), rank=rank)
    else:
        visit(model, "target", rank=rank)
