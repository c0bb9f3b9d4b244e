"""usage: python tools/make_random_checkpoint.py --preset NAME --save DIR [--eagle3-draft DIR] [--seed N]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # so that a checkout works without an install
    from slime.cli import run_tool

    run_tool("make_random_checkpoint")
