"""usage: python tools/make_random_checkpoint.py --preset NAME --save DIR [--eagle3-draft DIR] [--seed N]"""

from slime.cli import run_tool

if __name__ == "__main__":
    run_tool("make_random_checkpoint")
