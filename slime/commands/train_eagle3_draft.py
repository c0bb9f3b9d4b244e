"""Warms up an Eagle3 draft for a model, on dumped rollouts or on a text. Takes one GPU if there is one."""

import argparse
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING

import numpy as np

from slime.checkpoint.draft_check import check_draft, check_plain
from slime.checkpoint.draft_folder import common_tokens, write_blank_draft
from slime.checkpoint.draft_source import named_draft_folder
from slime.checkpoint.hf_weights import as_stored
from slime.checkpoint.hub import model_folder
from slime.core.durable_files import check_writable
from slime.core.errors import UsageError
from slime.data.tokenizer import load_tokenizer
from slime.models import ModelSpec, load_spec
from slime.models.eagle3 import new_draft_config

if TYPE_CHECKING:
    from slime.speculative.warm_up import Passage

_LINES = 20  # of progress


def main(argv: list[str]) -> int:
    args = _parse(argv)
    check_writable(args.save, "--save")
    if args.save.exists() and any(args.save.iterdir()):
        raise UsageError(f"--save {args.save} holds files. Name a new or empty folder.")
    model = model_folder(args.hf_checkpoint, "--hf-checkpoint")
    spec, start = as_stored(load_spec(model), model), args.draft and named_draft_folder(args.draft, "--draft")
    if start:
        check_draft(start, spec)
        check_plain(start, spec, "training", "Name a plain Eagle3 draft.")
    config = None if start else new_draft_config(spec, args.draft_vocab_size)
    length = min(args.max_length, spec.max_position_embeddings)
    passages = _passages(args, model, spec, length)

    import torch

    from slime.speculative.eagle3 import Eagle3Draft
    from slime.speculative.training import default_learning_rate
    from slime.speculative.warm_up import WarmUp

    with tempfile.TemporaryDirectory() as blank:
        if config:
            counts = np.bincount(np.concatenate([item.tokens for item in passages]), minlength=spec.vocab_size)
            kept = common_tokens(model, args.draft_vocab_size, counts) if args.draft_vocab_size else None
            write_blank_draft(Path(blank), config, kept)
        draft = Eagle3Draft(start or Path(blank), spec, torch.float32, length)
    rate, results = args.lr or default_learning_rate(spec.hidden_size, is_new=not start), []
    steps = WarmUp(model, draft, not start, args.seed).steps(passages, args.steps, args.batch_tokens, rate, args.depth)
    for number, result in enumerate(steps, 1):
        results.append(result)
        if number % -(-args.steps // _LINES) == 0 or number == args.steps:
            loss, accuracy = map(fmean, zip(*results, strict=True))
            print(f"step {number:>6} | loss {loss:.3f} | first guess right {accuracy:.1%}", flush=True)
            results.clear()
    try:
        draft.save(args.save)
    except OSError as error:
        raise UsageError(f"Cannot write {args.save}: {error}. Make room, or name another folder.") from None
    print(
        f"Wrote the draft. Use --sglang-speculative-algorithm EAGLE3 --sglang-speculative-draft-model-path {args.save}"
    )
    return 0


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="slime train-eagle3-draft", description=__doc__, allow_abbrev=False)
    parser.add_argument("--hf-checkpoint", required=True, metavar="MODEL", help="The target: a folder or a hub name.")
    parser.add_argument("--save", required=True, type=Path, metavar="DIR", help="A new or empty folder for the draft.")
    data, origin = parser.add_mutually_exclusive_group(required=True), parser.add_mutually_exclusive_group()
    data.add_argument("--rollouts", nargs="+", type=Path, metavar="DUMP", help="Files of --save-debug-rollout-data.")
    data.add_argument("--text", type=Path, metavar="FILE", help="Plain text, in UTF-8.")
    origin.add_argument("--draft", metavar="DRAFT", help="Go on from this draft. Default: make one.")
    origin.add_argument("--draft-vocab-size", type=int, metavar="N", help="Give it a head for the N commonest tokens.")
    parser.add_argument("--steps", type=int, default=1000, help="Optimizer steps. Default: 1000.")
    parser.add_argument("--batch-tokens", type=int, default=1024, help="Tokens that a step learns. Default: 1024.")
    parser.add_argument("--max-length", type=int, default=4096, help="Longer sequences are cut up. Default: 4096.")
    parser.add_argument("--depth", type=int, default=3, help="Guesses in a chain. Default: 3.")
    parser.add_argument("--lr", type=float, help="Default: as that of --draft-lr in `slime train`.")
    parser.add_argument("--seed", type=int, default=0, help="Default: 0.")
    args = parser.parse_args(argv)
    for name in "draft_vocab_size", "steps", "batch_tokens", "max_length", "depth", "lr":
        if (value := getattr(args, name)) is not None and not value > 0:
            parser.error(f"--{name.replace('_', '-')} is {value}. Make it positive.")
    args.save = args.save.expanduser()
    return args


def _passages(args: argparse.Namespace, model: Path, spec: ModelSpec, length: int) -> list["Passage"]:
    from slime.speculative.warm_up import Passage

    pieces = (
        Passage(tokens[start : start + length], is_label[start : start + length])
        for tokens, is_label in (_text(args.text, model) if args.text else _responses(args.rollouts, spec))
        for start in range(0, len(tokens), length)
    )
    if not (passages := [piece for piece in pieces if any(piece.is_label[1:])]):
        raise UsageError(f"{args.text or args.rollouts[0]} has too few tokens to learn from. Name a longer file.")
    return passages


def _text(path: Path, model: Path) -> Iterator[tuple[list[int], list[bool]]]:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise UsageError(f"Cannot read --text {path}: {error.strerror}. Name a text file.") from None
    except UnicodeDecodeError as error:
        raise UsageError(f"--text {path} is not UTF-8 (byte {error.start}). Save it in that encoding.") from None
    if "\0" in text:
        raise UsageError(f"--text {path} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    tokens = load_tokenizer(model)(text, add_special_tokens=False, verbose=False)["input_ids"]
    yield tokens, [True] * len(tokens)


def _responses(paths: list[Path], spec: ModelSpec) -> Iterator[tuple[list[int], list[bool]]]:
    from slime.rollout.dumps import load_dump

    for path in paths:
        for sample in load_dump(path.expanduser()):
            if not 0 <= min(sample.tokens) <= max(sample.tokens) < spec.vocab_size:
                raise UsageError(f"{path} has tokens that {spec.vocab_size} ids do not cover. Use this model's dumps.")
            mask = [1] * sample.response_length if sample.loss_mask is None else sample.loss_mask
            yield list(sample.tokens[:-1]), [False] * (len(sample.tokens) - len(mask) - 1) + list(map(bool, mask))
