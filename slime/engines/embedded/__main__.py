"""`python -m slime.engines.embedded`. The options are SGLang's, except --speculative-max-batch-size."""

import argparse
import asyncio
import sys
from pathlib import Path

from slime.core.errors import UsageError
from slime.engines.lifeline import exit_with_parent


def positive(word: str) -> int:
    if int(word) < 1:
        raise argparse.ArgumentTypeError(f"{word} is less than 1")
    return int(word)


def main() -> None:
    exit_with_parent()
    parser = argparse.ArgumentParser("python -m slime.engines.embedded", allow_abbrev=False)
    parser.add_argument("--model-path", type=Path, required=True)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=positive, default=30000)
    parser.add_argument("--dtype", choices=["float32", "bfloat16"], default="float32")
    parser.add_argument("--quantization", choices=["fp8"], help="Hold block-wise FP8 weights, and emulate FP8 GEMMs.")
    parser.add_argument("--random-seed", type=int, default=0)
    parser.add_argument("--max-total-tokens", type=positive, default=8192)
    parser.add_argument("--max-running-requests", type=positive, default=64)
    parser.add_argument("--speculative-draft-model-path", type=Path)
    parser.add_argument("--speculative-num-steps", type=positive, default=3)
    parser.add_argument("--keep-head-tied", action="store_true", help="Ignore a head that config.json says is tied.")
    parser.add_argument("--speculative-algorithm", choices=["EAGLE3", "EAGLE", "NGRAM"], default="EAGLE3")
    parser.add_argument("--speculative-max-batch-size", type=positive)
    parser.add_argument("--enable-weights-cpu-backup", action="store_true", help="A resume reads the files again.")
    parser.add_argument("--nnodes", type=positive, default=1)
    parser.add_argument("--node-rank", type=int, default=0)
    parser.add_argument("--dist-init-addr", help="The host:port of the server with node rank 0.")
    parser.add_argument("--enable-multimodal", action="store_true", help="Read the image_data of requests.")
    options = parser.parse_args()
    if options.node_rank and not options.dist_init_addr:
        parser.error("--node-rank needs --dist-init-addr")

    from slime.engines.embedded.server import serve  # torch takes seconds, in which the owner may already go

    try:
        asyncio.run(serve(options))
    except UsageError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
