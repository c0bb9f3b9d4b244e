"""Where a run's MTP layer comes from: one of its own checkpoints, or the Hugging Face files. Needs no torch."""

from pathlib import Path

from slime.checkpoint.folder import read_manifest, torch_dist_folder
from slime.checkpoint.hf_weights import HuggingFaceWeights
from slime.checkpoint.torch_dist_index import TorchDistIndex
from slime.config import Config
from slime.core.errors import UsageError
from slime.layers.weights import hf_shapes
from slime.models import ModelSpec


def holds_mtp(index: TorchDistIndex, spec: ModelSpec) -> bool:
    """Return whether slime has saved a trained MTP layer here. Other programs lay that layer out otherwise."""
    weights = spec.mtp_weights()
    return bool(weights) and weights[0].key in index.tensors and read_manifest(index.folder) is not None


def find_mtp(config: Config, spec: ModelSpec, hf_folder: Path, policy: Path, resumes: bool) -> Path | None:
    """Check the MTP layer that the run uses, and return the folder from which the trainer loads it, if it does."""
    trains, folder = config.training.enable_mtp_training, torch_dist_folder(policy)
    is_saved = bool(spec.mtp and folder and holds_mtp(TorchDistIndex(folder), spec))
    if resumes and is_saved and not trains:
        raise UsageError(f"{policy} holds a trained MTP layer, which this run would lose. Add --enable-mtp-training.")
    if resumes and trains and not is_saved and not config.checkpoint.no_load_optim:
        raise UsageError(
            f"{policy} has no optimizer state for an MTP layer. Add --no-load-optim for a fresh optimizer."
        )
    shapes = hf_shapes(spec.mtp_weights())
    if config.drafts_with_mtp:
        HuggingFaceWeights(hf_folder, spec).check(shapes)  # the engines boot from it
    if not trains:
        return None
    if is_saved:
        return policy
    source = hf_folder if folder else policy
    HuggingFaceWeights(source, spec).check(shapes)
    return source
