"""Loads a model's tokenizer or processor, and encodes prompts.

The model's own code runs only with `trust_remote_code=True`.
"""

import json
import os
from pathlib import Path
from typing import Any

from slime.core.errors import UsageError


def load_tokenizer(name_or_path: str | Path, **kwargs: Any) -> Any:
    from transformers import AutoTokenizer

    tokenizer = _load(AutoTokenizer, "tokenizer", name_or_path, kwargs)
    # Without its files, transformers makes up a tokenizer that drops all text.
    if not tokenizer("a", add_special_tokens=False)["input_ids"]:
        raise UsageError(f"{name_or_path} holds no tokenizer. Add the model's tokenizer.json.")
    return tokenizer


def load_processor(name_or_path: str | Path, **kwargs: Any) -> Any:
    """Return the model's multimodal processor, or None for a model that reads only text."""
    folder = Path(name_or_path).expanduser()
    if folder.is_dir() and not any(folder.glob("*processor_config.json")):
        return None
    from transformers import AutoProcessor, ProcessorMixin

    processor = _load(AutoProcessor, "processor", name_or_path, kwargs)
    return processor if isinstance(processor, ProcessorMixin) else None


def end_token_ids(tokenizer: Any) -> set[int]:
    """Return the ids at which an engine stops: the tokenizer's EOS, and those that the model's configs name."""
    ids = {tokenizer.eos_token_id}
    for path in (Path(tokenizer.name_or_path) / name for name in ("config.json", "generation_config.json")):
        config = json.loads(path.read_bytes()) if path.is_file() else {}
        for named in config.get("eos_token_id"), config.get("text_config", {}).get("eos_token_id"):
            ids.update(named if isinstance(named, list) else [named])
    return ids - {None}


def encode_prompts(tokenizer: Any, texts: list[str]) -> list[list[int]]:
    """Tokenize texts without special tokens: a chat template has already written the model's BOS."""
    return tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]


def _load(auto_class: Any, what: str, name_or_path: str | Path, options: dict[str, Any]) -> Any:
    try:
        # Left unset, transformers would ask on a terminal that an actor does not have.
        return auto_class.from_pretrained(os.path.expanduser(name_or_path), **{"trust_remote_code": False} | options)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise UsageError(
                f"The {what} of {name_or_path} is code that comes with the model. If you trust it, add "
                "--trust-remote-code, or in a plugin pass trust_remote_code=True."
            ) from None
        raise UsageError(
            f"Cannot load the {what} of {name_or_path}: {error} Check the name, or download the model again."
        ) from None
