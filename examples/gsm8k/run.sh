#!/usr/bin/env bash
# GRPO on GSM8K, with evaluation. DATA is the folder that prepare.py has written.
source "$(dirname "$0")/../common.sh"

: "${DATA:=$HOME/gsm8k}"
if [ ! -f "$DATA/train.parquet" ] || [ ! -f "$DATA/test.parquet" ]; then
    echo "error: $DATA has no train.parquet or test.parquet. Fetch train.jsonl and test.jsonl from" >&2
    echo "github.com/openai/grade-school-math, and run: $PYTHON examples/gsm8k/prepare.py FOLDER $DATA" >&2
    exit 2
fi

exec "$PYTHON" train.py "${COMMON_ARGS[@]}" --colocate \
    --prompt-data "$DATA/train.parquet" --input-key messages --label-key label --apply-chat-template --rollout-shuffle \
    --rm-type math --num-rollout 20 --rollout-batch-size 4 --n-samples-per-prompt 8 --rollout-max-response-len 256 \
    --eval-interval 10 --eval-prompt-data gsm8k "$DATA/test.parquet@[0:32]" --eval-temperature 0 \
    "$@"
