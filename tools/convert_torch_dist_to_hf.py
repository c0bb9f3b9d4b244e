"""usage: python tools/convert_torch_dist_to_hf.py --input-dir IN --output-dir OUT --origin-hf-dir HF [--force]"""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1]))  # so that a checkout works without an install
    from slime.cli import run_tool

    run_tool("convert_torch_dist_to_hf")
