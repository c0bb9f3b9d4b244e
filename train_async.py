"""usage: python train_async.py FLAGS      The same as `slime train-async FLAGS`; the loop is in slime/loop.py."""

from slime.cli import run_tool

if __name__ == "__main__":
    run_tool("train_async")
