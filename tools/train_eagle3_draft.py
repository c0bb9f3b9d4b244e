"""usage: python tools/train_eagle3_draft.py --hf-checkpoint MODEL --save DIR (--rollouts DUMP... | --text FILE)"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # so that a checkout works without an install
    from slime.cli import run_tool

    run_tool("train_eagle3_draft")
