#!/usr/bin/env bash
# GRPO on an agent that uses the openai client and a tool. It needs `pip install openai`.
source "$(dirname "$0")/../common.sh"

exec "$PYTHON" train.py "${COMMON_ARGS[@]}" \
    --agent-function-path examples.openai_agent.agent.agent \
    --prompt-data examples/openai_agent/prompts.jsonl --input-key prompt --label-key label --rollout-shuffle \
    --colocate --num-rollout 6 --rollout-batch-size 2 --n-samples-per-prompt 8 \
    --rollout-max-response-len 36 --rollout-max-context-len 512 \
    "$@"
