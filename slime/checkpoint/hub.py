"""Finds the folder of a model that is named by its path or by its name on the Hugging Face hub."""

import re
from pathlib import Path

from slime.core.errors import UsageError

# Settings, and the tokenizer with its template and its code. Only a flag runs that code.
BESIDE_WEIGHTS = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.jinja", "*.py")
_EVERYTHING = (*BESIDE_WEIGHTS, "*.safetensors")


def model_folder(name: str, flag: str, patterns: tuple[str, ...] = _EVERYTHING) -> Path:
    """Downloads the files that match `patterns`, if `name` is on the hub."""
    path = Path(name).expanduser()
    if path.is_dir():
        return path.absolute()
    if not re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name) or path.parent.is_dir():
        raise UsageError(f"{flag} {name} is not a folder. Name a model's folder, or owner/model on the hub.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    try:
        if len(patterns) == 1:
            disable_progress_bars()
        return Path(snapshot_download(name, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except Exception as error:  # the hub's errors have no common base
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            f"{flag} {name} is not a folder, and the hub does not give it: {cause}\n"
            "Check the name, log in with `hf auth login`, or name a local folder."
        ) from None
