"""Converts a checkpoint in Megatron's torch_dist format to a Hugging Face model. Needs no GPU, and little memory."""

import argparse
from pathlib import Path

from slime.checkpoint.export_folder import check_destination, discard_unfinished_export
from slime.checkpoint.folder import torch_dist_folder
from slime.checkpoint.hf_weights import as_stored
from slime.checkpoint.hub import BESIDE_WEIGHTS, model_folder
from slime.checkpoint.torch_dist_index import TorchDistIndex
from slime.core.errors import UsageError
from slime.layers.embedding import HEAD_WEIGHT
from slime.models import load_spec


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
    check_destination(output, "--output-dir", in_use=[folder, origin])
    if output.exists() and any(output.iterdir()) and not args.force:
        raise UsageError(f"--output-dir {output} is not empty. Add --force to replace the model in it.")
    index = TorchDistIndex(folder)
    if HEAD_WEIGHT in index.tensors:  # else the original's weights are not needed
        spec = as_stored(spec, origin)
    index.check(spec)

    from slime.checkpoint.hf_export import HuggingFaceExport
    from slime.checkpoint.torch_dist import io_threads

    export = HuggingFaceExport(index, spec, origin, output)
    try:
        export.begin()
        export.write(io_threads())
        export.finish(args.force)
    except OSError as error:
        raise UsageError(f"Cannot write {output}: {error}. Make room, or name another folder.") from None
    finally:
        discard_unfinished_export(output)
    print(f"Wrote {folder} to {output}, in {export.dtype}.")
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="slime convert-torch-dist-to-hf", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--input-dir", required=True, type=Path, metavar="DIR", help="One round's folder, or a root for its latest.")
    add("--output-dir", required=True, type=Path, metavar="DIR", help="A new or empty folder for the model.")
    add("--origin-hf-dir", required=True, metavar="HF", help="The folder or hub name with the config and tokenizer.")
    add("--vocab-size", type=int, metavar="N", help="Rows of the embedding to keep. Default: as in the config.")
    add("--force", action="store_true", help="Replace the model in --output-dir. Other files there stay.")
    return parser
