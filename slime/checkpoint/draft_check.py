"""Checks before launch that an Eagle3 draft fits its target. SGLang would skip a missing weight in silence."""

from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

from slime.core.errors import UsageError
from slime.models import ModelSpec
from slime.models.eagle3 import DraftSpec, aux_layers, draft_weight_name, load_draft_spec
from slime.models.hf_config import read_hf_config

_VARIANTS = ("bias", "fc_norm", "use_aux_norm", "norm_before_fc", "norm_output")
_OTHER_DRAFT = "Use a draft that was trained for this model."
_DOWNLOAD_AGAIN = "Download the draft again."


def check_draft(folder: Path, target: ModelSpec) -> DraftSpec:
    config = read_hf_config(folder)
    if "LlamaForCausalLMEagle3" not in (config.get("architectures") or []):  # SGLang knows no other spelling
        raise UsageError(
            f"{folder} is no Eagle3 draft: its architectures are {config.get('architectures')}. "
            "Name a draft whose config.json says LlamaForCausalLMEagle3."
        )
    spec = load_draft_spec(folder)
    _check_config(folder, config, target)
    stored, offsets = _read_index(folder)
    for name, expected in spec.hf_shapes().items():
        if name not in stored:
            raise UsageError(f"The draft in {folder} lacks the weight {name}. {_DOWNLOAD_AGAIN}")
        if stored[name] != expected:
            raise UsageError(
                f"In the draft in {folder}, {name} is {list(stored[name])}, but its config.json implies "
                f"{list(expected)}. {_DOWNLOAD_AGAIN}"
            )
    _check_token_map(folder, offsets, spec.draft_vocab_size, target.vocab_size)
    return spec


def check_plain(folder: Path, target: ModelSpec, user: str, fix: str) -> None:
    """Refuse the later variants of Eagle3 that SGLang has. `Eagle3Draft` is the published architecture."""
    config = read_hf_config(folder)
    variants = [key for key in _VARIANTS if config.get(key) or (config.get("eagle_config") or {}).get(key)]
    if config.get("tie_word_embeddings") and not target.head.is_tied:
        variants.append("the embedding as its head")
    if variants or config["num_hidden_layers"] != 1:
        raise UsageError(
            f"The draft in {folder} has {', '.join(variants) or 'several layers'}, which {user} does not support. "
            + fix
        )


def draft_files(folder: Path) -> list[Path]:
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not files:
        raise UsageError(f"{folder} has no model.safetensors and no pytorch_model.bin. {_DOWNLOAD_AGAIN}")
    return files


def _check_config(folder: Path, config: dict[str, Any], target: ModelSpec) -> None:
    for key, wanted in {
        "hidden_size": target.hidden_size,
        "target_hidden_size": target.hidden_size,
        "vocab_size": target.vocab_size,
    }.items():
        if config.get(key, wanted) != wanted:
            raise UsageError(f"The draft in {folder} has {key} {config[key]}, the model {wanted}. {_OTHER_DRAFT}")
    layers = aux_layers(config, target.num_layers)
    if len(set(layers) & set(range(target.num_layers))) < len(layers):
        raise UsageError(
            f"The draft in {folder} reads the inputs of layers {layers}, which are not {len(layers)} different ones "
            f"among the model's {target.num_layers}. {_OTHER_DRAFT}"
        )
    if config.get("tie_word_embeddings") and config.get("draft_vocab_size") not in (None, target.vocab_size):
        raise UsageError(
            f"The draft in {folder} has a vocabulary of its own, so its head cannot be the embedding. "
            "Set tie_word_embeddings to false in its config.json."
        )


def _check_token_map(folder: Path, offsets: np.ndarray | None, size: int, vocabulary: int) -> None:
    """Check d2t, by which draft id i is the target's id i + d2t[i]. A draft with the whole vocabulary needs none."""
    if offsets is None:
        if size != vocabulary:
            raise UsageError(
                f"The draft in {folder} knows {size} of the {vocabulary} tokens, but has no d2t to say which. "
                + _DOWNLOAD_AGAIN
            )
        return
    if offsets.shape != (size,) or offsets.dtype.kind != "i":
        raise UsageError(
            f"The d2t in {folder} is {list(offsets.shape)} in {offsets.dtype}, not {size} integers. {_DOWNLOAD_AGAIN}"
        )
    ids = offsets + np.arange(size)
    if len(outside := np.flatnonzero((ids < 0) | (ids >= vocabulary))):
        raise UsageError(
            f"The d2t in {folder} maps draft token {outside[0]} to {ids[outside[0]]}, outside the model's "
            f"{vocabulary} tokens. {_OTHER_DRAFT}"
        )
    if len(np.unique(ids)) < size:
        raise UsageError(f"The d2t in {folder} maps several draft tokens to one token. {_DOWNLOAD_AGAIN}")


def _read_index(folder: Path) -> tuple[dict[str, tuple[int, ...]], np.ndarray | None]:
    """Return the shape of each tensor, and d2t, without reading a weight."""
    shapes: dict[str, tuple[int, ...]] = {}
    offsets = None
    for path in draft_files(folder):
        read = _index_safetensors if path.suffix == ".safetensors" else _index_pickle
        try:
            stored, found = read(path)
        except Exception as error:  # a damaged file fails in many ways
            raise UsageError(f"Cannot read {path}: {str(error)[:300]}. {_DOWNLOAD_AGAIN}") from None
        shapes |= {draft_weight_name(name): tuple(shape) for name, shape in stored.items()}
        offsets = offsets if found is None else found
    return shapes, offsets


def _index_safetensors(path: Path) -> tuple[dict[str, Any], np.ndarray | None]:
    with safe_open(path, "numpy") as file:
        names = file.keys()
        maps = (file.get_tensor(name) for name in names if draft_weight_name(name) == "d2t")
        return {name: file.get_slice(name).get_shape() for name in names}, next(maps, None)


def _index_pickle(path: Path) -> tuple[dict[str, Any], np.ndarray | None]:
    import torch  # takes seconds

    tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    maps = (tensor.numpy() for name, tensor in tensors.items() if draft_weight_name(name) == "d2t")
    return {name: tensor.shape for name, tensor in tensors.items()}, next(maps, None)
