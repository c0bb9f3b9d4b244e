"""Converts a checkpoint in Megatron's torch_dist format to a Hugging Face model. Needs no GPU, and little memory."""

import argparse
from pathlib import Path

from slime.checkpoint.export_folder import check_destination, discard_unfinished_export
from slime.checkpoint.folder import torch_dist_folder
from slime.checkpoint.hf_weights import as_stored
from slime.checkpoint.hub import BESIDE_WEIGHTS, model_folder
from slime.checkpoint.lora_source import Base, check_adapters, holds_adapters, read_record
from slime.checkpoint.torch_dist_index import TorchDistIndex
from slime.core.errors import UsageError
from slime.layers import VisionTower
from slime.layers.embedding import HEAD_WEIGHT
from slime.models import ModelSpec, load_spec
from slime.models.tuning import with_lora


def main(argv: list[str]) -> int:
    args = _parser().parse_args(argv)
    if not (folder := torch_dist_folder(args.input_dir.expanduser())):
        raise UsageError(f"--input-dir {args.input_dir} holds no checkpoint. Name a --save folder, or an iter_ in one.")
    origin = model_folder(args.origin_hf_dir, "--origin-hf-dir", BESIDE_WEIGHTS)
    spec, output = load_spec(origin), args.output_dir.expanduser().resolve()
    if spec.vision or spec.untrained_prefixes:  # the export copies tensors that no checkpoint holds
        origin = model_folder(args.origin_hf_dir, "--origin-hf-dir")
    if args.vocab_size is not None:
        if args.vocab_size < 1:
            raise UsageError(f"--vocab-size {args.vocab_size} leaves no token. Leave it out, or use 1 or more.")
        spec = spec.with_vocab_size(args.vocab_size)
    base = _base(folder, args.base_dir)
    check_destination(output, "--output-dir", in_use=[folder, origin, base or folder])
    if output.exists() and any(output.iterdir()) and not args.force:
        raise UsageError(f"--output-dir {output} is not empty. Add --force to replace the model in it.")
    index = TorchDistIndex(folder)
    if _has_tower(index, base):
        spec = spec.with_images(origin)
    if base:
        spec = _with_adapters(spec, folder, base, origin)
    else:
        if HEAD_WEIGHT in index.tensors:  # else the original's weights are not needed
            spec = as_stored(spec, origin)
        index.check(spec)

    from slime.checkpoint.hf_export import HuggingFaceExport
    from slime.checkpoint.lora_weights import MergedExport
    from slime.checkpoint.torch_dist import io_threads

    arguments = index, spec, origin, output
    export = MergedExport(*arguments, base, args.fp8) if base else HuggingFaceExport(*arguments, args.fp8)
    try:
        export.begin()
        export.write(io_threads())
        export.finish(args.force)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error}. Make room, or name another folder.") from None
    finally:
        discard_unfinished_export(output)
    print(f"Wrote {folder} to {output}, in {'FP8' if args.fp8 else export.dtype}.")
    return 0


def _base(folder: Path, given: str | None) -> Path | None:
    """Return the weights into which a checkpoint of adapters is merged, or None for a checkpoint of a whole model."""
    if not holds_adapters(folder):
        if given:
            raise UsageError(f"--base-dir is for LoRA adapters, and {folder} holds a whole model. Leave it out.")
        return None
    base = model_folder(given, "--base-dir") if given else read_record(folder)[1].path
    if not base.is_dir():
        raise UsageError(f"The adapters in {folder} were trained on {base}, which is gone. Name it with --base-dir.")
    return torch_dist_folder(base) or base


def _has_tower(index: TorchDistIndex, base: Path | None) -> bool:
    """Return whether a vision tower has been trained: in the checkpoint, by its adapters, or in their base."""
    has_adapters = any(key.startswith(f"{VisionTower.hf_name}.") for key in index.tensors)
    stored_base = base and torch_dist_folder(base)
    return index.has_tower or has_adapters or bool(stored_base and TorchDistIndex(stored_base).has_tower)


def _with_adapters(spec: ModelSpec, folder: Path, base: Path, origin: Path) -> ModelSpec:
    if not torch_dist_folder(base):
        spec = as_stored(spec, base)
    elif HEAD_WEIGHT in TorchDistIndex(base).tensors:
        spec = as_stored(spec, origin)
    spec = with_lora(spec, read_record(folder)[0])
    check_adapters(folder, spec, Base.at(base), "--base-dir")
    return spec


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="slime convert-torch-dist-to-hf", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--input-dir", required=True, type=Path, metavar="DIR", help="One round's folder, or a root for its latest.")
    add("--output-dir", required=True, type=Path, metavar="DIR", help="A new or empty folder for the model.")
    add("--origin-hf-dir", required=True, metavar="HF", help="The folder or hub name with the config and tokenizer.")
    add("--base-dir", metavar="DIR", help="For LoRA adapters, their base. Default: where the checkpoint says it is.")
    add("--vocab-size", type=int, metavar="N", help="Rows of the embedding to keep. Default: as in the config.")
    add("--fp8", action="store_true", help="Quantize the projections to block-wise FP8, as --rollout-fp8 does.")
    add("--force", action="store_true", help="Replace the model in --output-dir. Other files there stay.")
    return parser
