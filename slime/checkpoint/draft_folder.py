"""Writes an Eagle3 draft in the format that SGLang loads. Needs no torch."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from slime.checkpoint.safetensors_writer import StreamedTensor, Tensors, whole_array, write_config, write_safetensors
from slime.core.durable_files import make_folder, sync_folder
from slime.core.errors import UsageError
from slime.models.eagle3 import draft_spec
from slime.models.hf_config import read_hf_config, text_config

DRAFT_FOLDER = "draft"  # in a checkpoint, and in an export


def write_draft(folder: Path, config: dict[str, Any], weights: Tensors, token_ids: np.ndarray | None) -> None:
    """Write a draft. `weights` are named as in `DraftSpec.hf_shapes`, and `token_ids` are the target's ids."""
    tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in weights.items()}
    if token_ids is not None:  # the widest type goes first, so that every tensor is aligned
        offsets, known = token_ids - np.arange(len(token_ids)), np.isin(np.arange(config["vocab_size"]), token_ids)
        tensors = {"d2t": whole_array(offsets), **tensors, "t2d": whole_array(known)}
    make_folder(folder)
    write_safetensors(folder / "model.safetensors", tensors)
    write_config(folder, config, weights["fc.weight"].dtype)
    sync_folder(folder)


def write_blank_draft(folder: Path, config: dict[str, Any], token_ids: np.ndarray | None) -> None:
    """Write a draft of zeros, for an engine to start with. Whoever trains it calls `Eagle3Draft.initialize`."""

    def zeros(shape: tuple[int, ...]) -> StreamedTensor:
        return StreamedTensor("bfloat16", shape, lambda: [np.zeros(shape, np.uint16)])

    write_draft(
        folder, config, {name: zeros(shape) for name, shape in draft_spec(config).hf_shapes().items()}, token_ids
    )


def common_tokens(model: Path, size: int, counts: np.ndarray | None = None) -> np.ndarray:
    """Choose a draft's vocabulary: special tokens, then the highest `counts`, then the lowest ids (BPE's commonest)."""
    vocabulary = text_config(read_hf_config(model))["vocab_size"]
    ranks = np.zeros(vocabulary) if counts is None else counts.astype(float)
    ranks[[token for token in _special_tokens(model) if token < vocabulary][: size // 2]] = np.inf
    return np.sort(np.argsort(-ranks, kind="stable")[:size])


def _special_tokens(model: Path) -> Iterable[int]:
    ends, path = text_config(read_hf_config(model)).get("eos_token_id"), model / "tokenizer.json"
    try:
        added = [token["id"] for token in json.loads(path.read_bytes())["added_tokens"]] if path.is_file() else []
    except (ValueError, KeyError) as error:
        raise UsageError(f"Cannot read {path}: {error!r}. Download the model again.") from None
    return dict.fromkeys([*([ends] if isinstance(ends, int) else ends or []), *added])
