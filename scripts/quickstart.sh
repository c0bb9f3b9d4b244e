#!/usr/bin/env bash
# Teaches SmolLM2-135M to add two digits, with GRPO on the CPU. Extra flags pass through.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/python-env.sh
ensure_environment cpu nixl

export CUDA_VISIBLE_DEVICES=""
exec .venv/bin/python train.py \
    --hf-checkpoint HuggingFaceTB/SmolLM2-135M-Instruct \
    --prompt-data examples/quickstart/prompts.jsonl --input-key prompt --label-key label --rollout-shuffle \
    --custom-rm-path examples.quickstart.reward.last_number_is_label \
    --num-rollout 30 --rollout-batch-size 4 --n-samples-per-prompt 8 --rollout-max-response-len 16 \
    --lr 1e-5 --lr-decay-style constant --eps-clip 0.2 --eps-clip-high 0.28 \
    --use-dynamic-batch-size --max-tokens-per-gpu 1200 \
    --colocate --show-samples 4 \
    "$@"
