"""Writes a Hugging Face folder with random weights, a tokenizer and a chat template. Needs no network."""

import argparse
from pathlib import Path

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.errors import UsageError
from slime.models.presets import presets


def main(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(prog="slime make-random-checkpoint", description=__doc__, allow_abbrev=False)
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--preset", metavar="NAME", help=f"One of {', '.join(presets())}.")
    model.add_argument("--config", type=Path, metavar="FILE", help="The config.json of any supported model.")
    parser.add_argument("--save", required=True, type=Path, metavar="DIR", help="A new or empty folder for the model.")
    parser.add_argument("--eagle3-draft", type=Path, metavar="DIR", help="Also write an Eagle3 draft, to this folder.")
    parser.add_argument("--seed", type=int, default=0, help="The same seed gives the same weights. Default: 0.")
    args = parser.parse_args(argv)
    try:
        make_random_checkpoint(args.config or args.preset, args.save, args.eagle3_draft, args.seed)
    except OSError as error:
        raise UsageError(f"Cannot write the checkpoint: {error}. Make room, or name another folder.") from None
    print(f"Wrote a random {args.preset or 'model'} to {args.save}")
    if args.eagle3_draft:
        print(f"Wrote its Eagle3 draft to {args.eagle3_draft}")
    return 0
