"""The functions that stock SGLang calls as a `--custom-weight-loader`. Each ignores the other's model."""

import re

import torch

from slime.engines.sglang.compat import draft_token_maps, refresh_router_copies
from slime.weight_sync.general_loader import NamedTensors
from slime.weight_sync.worker import serve_session


def target(model: torch.nn.Module, tensors: NamedTensors) -> None:
    if not _is_draft(model):
        serve_session(model, "target", rank=_rank(), load_weights=_load_weights, contact=_contact(tensors))


def draft(model: torch.nn.Module, tensors: NamedTensors) -> None:
    if _is_draft(model):
        refresh_router_copies(model, only_missing=True)  # or the guard would see the draft grow
        maps, contact = draft_token_maps(model), _contact(tensors)
        serve_session(model, "draft", maps, rank=_rank(), load_weights=_load_weights, contact=contact)


def _contact(tensors: NamedTensors) -> str:
    """Return where a caller on another node listens. It sends that as the name of an empty tensor."""
    return next((name for name, _ in tensors), "")


def _load_weights(model: torch.nn.Module, tensors: NamedTensors) -> None:
    """Load as SGLang does at its start: `model.load_weights`, then each layer's `process_weights_after_loading`."""
    from sglang.srt.model_loader.loader import DefaultModelLoader

    DefaultModelLoader.load_weights_and_postprocess(model, tensors, next(model.parameters()).device)
    refresh_router_copies(model)


def _is_draft(model: torch.nn.Module) -> bool:
    return bool(re.search("Eagle3|NextN$|MTP$", type(model).__name__))


def _rank() -> int:
    return torch.distributed.get_rank()  # an engine has no ranks but those of its tensor parallelism
