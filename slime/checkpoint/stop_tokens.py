"""The tokens at which a trained model ends its turn, so that its export stops there too."""

import json
from pathlib import Path
from typing import Any

from slime.config import Config
from slime.core.durable_files import write_durably
from slime.models.hf_config import read_config_file, read_hf_config

_FILE = "stop_tokens.json"
_GENERATION_CONFIG = "generation_config.json"


def special_tokens(model: Path) -> dict[str, int]:
    """Return the id of each special token of a model's tokenizer."""
    listed = _settings(model / "tokenizer_config.json").get("added_tokens_decoder", {})
    tokens = [token | {"id": int(number)} for number, token in listed.items()]
    tokens += _settings(model / "tokenizer.json").get("added_tokens", [])
    return {token["content"]: token["id"] for token in tokens if token.get("special")}


def engine_stop_ids(config: Config, model: Path, specials: dict[str, int]) -> set[int]:
    """Return the special tokens at which this run's engines stop, beyond those of the generation config."""
    eos = _settings(model / "tokenizer_config.json").get("eos_token")
    texts = [eos["content"] if isinstance(eos, dict) else eos, *(config.rollout.rollout_stop or ())]
    ids = [*(config.rollout.rollout_stop_token_ids or ()), *_end_ids(read_hf_config(model))]
    return {number for text, number in specials.items() if text in texts or number in ids}


def unlisted(ids: set[int], model: Path) -> list[int]:
    """Return those of `ids` at which transformers' `generate` would not stop for this model."""
    return sorted(ids - set(_end_ids(_settings(_generation_file(model)))))


def read_stop_ids(checkpoint: Path) -> set[int]:
    return set(_settings(checkpoint / _FILE).get("token_ids", ()))


def write_stop_ids(checkpoint: Path, ids: list[int]) -> None:
    if ids:
        write_durably(checkpoint / _FILE, json.dumps({"token_ids": ids}).encode())


def add_to_export(checkpoint: Path, export: Path) -> None:
    """Add a checkpoint's stop tokens to the end tokens of its export."""
    if ids := unlisted(read_stop_ids(checkpoint), export):
        settings = _settings(path := _generation_file(export))
        settings["eos_token_id"] = [*_end_ids(settings), *ids]
        write_durably(path, (json.dumps(settings, indent=2) + "\n").encode())


def _generation_file(model: Path) -> Path:
    """Return the file from which transformers takes the defaults of generation."""
    return model / (_GENERATION_CONFIG if (model / _GENERATION_CONFIG).is_file() else "config.json")


def _end_ids(settings: dict[str, Any]) -> list[int]:
    ids = settings.get("eos_token_id", (settings.get("text_config") or {}).get("eos_token_id"))
    return [ids] if isinstance(ids, int) else ids or []


def _settings(path: Path) -> dict[str, Any]:
    return read_config_file(path, f"{path} is gone.") if path.is_file() else {}
