"""A model's tokenizer and end tokens, without the seconds that importing transformers takes."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from slime.core.errors import UsageError
from slime.models.hf_config import text_config


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not (path := folder / "tokenizer.json").is_file():
            raise UsageError(f"{folder} has no tokenizer.json. Save one there with the tokenizer's save_pretrained.")
        self._backend = tokenizers.Tokenizer.from_file(str(path))
        self._backend.no_truncation()
        self._backend.no_padding()
        self.end_ids: set[int] = set()
        for name in "config.json", "generation_config.json":
            ids = _setting(folder / name, "eos_token_id")
            self.end_ids.update([ids] if isinstance(ids, int) else ids or [])
        if token := _setting(folder / "tokenizer_config.json", "eos_token"):
            self.end_ids.add(self._backend.token_to_id(token if isinstance(token, str) else token["content"]))

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text).ids

    def decode(self, ids: list[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(ids, skip_special_tokens=skip_special_tokens)


def _setting(path: Path, key: str) -> Any:
    settings = json.loads(path.read_text(encoding="utf-8-sig")) if path.is_file() else {}
    return settings.get(key, text_config(settings).get(key))
