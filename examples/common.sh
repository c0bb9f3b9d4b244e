# Each example sources this. MODEL and PYTHON can be set in the environment, and an example's own flags come last.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/python ] && : "${PYTHON:=.venv/bin/python}" || : "${PYTHON:=python3}"

COMMON_ARGS=(
    --hf-checkpoint "${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}"
    --lr 1e-5 --lr-decay-style constant --use-dynamic-batch-size --max-tokens-per-gpu 1200
)
# The quickstart's task: "What is 7 + 5?"
ADDITION_ARGS=(
    --prompt-data examples/quickstart/prompts.jsonl --input-key prompt --label-key label --rollout-shuffle
    --custom-rm-path examples.quickstart.reward.last_number_is_label
    --colocate --num-rollout 20 --rollout-batch-size 4 --n-samples-per-prompt 8 --rollout-max-response-len 16
)
