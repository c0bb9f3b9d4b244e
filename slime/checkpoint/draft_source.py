"""Where a run's Eagle3 draft comes from: a checkpoint, the user, or nothing. Needs no torch."""

from pathlib import Path

from slime.checkpoint.draft_check import check_draft, check_plain
from slime.checkpoint.draft_folder import DRAFT_FOLDER
from slime.checkpoint.hub import model_folder
from slime.config import Config
from slime.core.errors import UsageError
from slime.models import ModelSpec
from slime.models.eagle3 import DraftSpec, draft_spec, new_draft_config

_FILES = ("*.json", "*.safetensors", "pytorch_model.bin")


def named_draft_folder(name: str, flag: str) -> Path:
    return model_folder(name, flag, _FILES)


def new_draft_spec(config: Config, target: ModelSpec) -> DraftSpec | None:
    """Return the spec of the draft that a run makes if none is named."""
    return draft_spec(new_draft_config(target, config.draft.draft_vocab_size)) if config.draft.train_draft else None


def find_draft(config: Config, target: ModelSpec, resumed: Path | None) -> tuple[Path | None, DraftSpec | None]:
    """Return the draft's folder and spec, preferring the `resumed` checkpoint. A draft yet to be made has no folder."""
    options, name = config.draft, config.engine.sglang_speculative_draft_model_path
    if options.train_draft and resumed and (resumed / DRAFT_FOLDER).is_dir():
        folder = resumed / DRAFT_FOLDER
    elif name:
        folder = named_draft_folder(name, "--sglang-speculative-draft-model-path")
    else:
        return None, new_draft_spec(config, target)
    spec = check_draft(folder, target)
    if options.train_draft:
        check_plain(folder, target, "--train-draft", "Leave that flag out, or use a plain Eagle3 draft.")
    if options.draft_vocab_size not in (None, spec.draft_vocab_size):
        raise UsageError(
            f"The draft in {folder} knows {spec.draft_vocab_size} tokens, and --draft-vocab-size cannot change that. "
            "Leave the flag out."
        )
    return folder, spec
