"""usage: python tools/convert_hf_to_torch_dist.py "${MODEL_ARGS[@]}" --hf-checkpoint IN --save OUT"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # so that a checkout works without an install
    from slime.cli import run_tool

    run_tool("convert_hf_to_torch_dist")
