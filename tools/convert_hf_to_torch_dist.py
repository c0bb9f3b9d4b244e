"""usage: python tools/convert_hf_to_torch_dist.py "${MODEL_ARGS[@]}" --hf-checkpoint IN --save OUT"""

from slime.cli import run_tool

if __name__ == "__main__":
    run_tool("convert_hf_to_torch_dist")
