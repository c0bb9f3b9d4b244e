#!/usr/bin/env bash
# Supervised training on conversations. Only the assistant's turns are trained on, and no engine runs.
source "$(dirname "$0")/../common.sh"

exec "$PYTHON" train_async.py "${COMMON_ARGS[@]}" --debug-train-only \
    --rollout-function-path slime.rollout.sft_rollout.generate_rollout \
    --prompt-data examples/sft/conversations.jsonl --input-key messages --rollout-shuffle \
    --num-epoch 3 --rollout-batch-size 4 \
    --loss-type sft_loss --calculate-per-token-loss --disable-compute-advantages-and-returns \
    "$@"
