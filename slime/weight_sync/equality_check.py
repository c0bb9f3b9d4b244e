"""The engine's side of --check-weight-update-equal. It knows nothing of how a sync shards the weights."""

from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors import safe_open

from slime.checkpoint.hf_weights import weight_files
from slime.memory.fingerprint import ordered_fingerprints
from slime.weight_sync.direct_loader import unpadded_parameters
from slime.weight_sync.general_loader import LoadWeights, NamedTensors, load_in_place


def poison(model: torch.nn.Module, load_weights: LoadWeights | None, folder: str | None) -> dict[str, int]:
    """Fill the parameters with NaN. Before that, load the Hugging Face `folder`, and return their fingerprints."""
    weights, expected = unpadded_parameters(model), {}
    if folder:
        load_in_place(model, load_weights or _load_by_name, _stored_tensors(Path(folder)))
        expected = _fingerprints(weights)
    for weight in weights.values():
        weight.fill_(torch.nan)
    return expected


def unrestored(model: torch.nn.Module, expected: dict[str, int]) -> list[str]:
    """Return the parameters that still hold a NaN, or lack the expected fingerprint."""
    weights = unpadded_parameters(model)
    found = _fingerprints(weights)
    return [
        name for name, weight in weights.items() if _has_nan(weight) or expected.get(name) not in (None, found[name])
    ]


def _has_nan(weight: torch.Tensor) -> bool:
    return bool((weight.half() if weight.itemsize == 1 else weight).max().isnan())  # FP8 has no reductions


def _fingerprints(weights: dict[str, torch.Tensor]) -> dict[str, int]:
    """Fingerprint in the model's dtype. Files and engine may hold a tensor in float32 that the trainer has rounded."""
    dtype = next(iter(weights.values())).dtype
    return dict(zip(weights, ordered_fingerprints([weight.to(dtype) for weight in weights.values()]), strict=True))


def _load_by_name(model: torch.nn.Module, tensors: NamedTensors) -> None:
    weights = dict(model.named_parameters())
    for name, tensor in tensors:
        if name in weights:
            weights[name].copy_(tensor)


def _stored_tensors(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    for path in weight_files(folder):
        with safe_open(path, "pt") as file:
            for name in file.offset_keys():
                yield name, file.get_tensor(name)
