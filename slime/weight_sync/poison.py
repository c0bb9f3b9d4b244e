"""The engine's side of --check-weight-update-equal. It knows nothing of how a sync cuts the weights."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from slime.checkpoint.hf_weights import weight_files
from slime.memory.fingerprint import ordered_fingerprints
from slime.weight_sync.direct_loader import has_untied_copy


def scramble(model: torch.nn.Module, folder: str | None) -> dict[str, int]:
    """Fills the weights with NaN. Before that, loads a Hugging Face folder and takes the fingerprints of it."""
    weights, expected = _unpadded(model), {}
    if folder:
        _load(model, Path(folder))
        expected = dict(zip(weights, ordered_fingerprints(list(weights.values())), strict=True))
    for weight in weights.values():
        weight.fill_(torch.nan)
    return expected


def unrestored(model: torch.nn.Module, expected: dict[str, int]) -> list[str]:
    """The parameters that still hold a NaN, or lack the expected fingerprint."""
    weights = _unpadded(model)
    found = dict(zip(weights, ordered_fingerprints(list(weights.values())), strict=True))
    return [
        name
        for name, weight in weights.items()
        if weight.max().isnan() or expected.get(name) not in (None, found[name])
    ]


def _unpadded(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    weights = {}
    for name, weight in model.named_parameters():
        rows = getattr(model.get_submodule(name.rpartition(".")[0]), "num_org_embeddings_per_partition", len(weight))
        if rows:
            weights[name] = weight.data[:rows]
    return weights


def _load(model: Any, folder: Path) -> None:
    if hasattr(model, "load_weights"):  # SGLang's own loader
        model.load_weights(_stored(folder, with_head=has_untied_copy(model)))
        return
    weights = dict(model.named_parameters())
    for name, tensor in _stored(folder, with_head=False):
        if name in weights:
            weights[name].copy_(tensor)


def _stored(folder: Path, with_head: bool) -> Iterator[tuple[str, torch.Tensor]]:
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                yield name, file.get_tensor(name)
                if with_head and name == "model.embed_tokens.weight":
                    yield "lm_head.weight", file.get_tensor(name)
