#!/usr/bin/env bash
# GRPO on a question that only the image answers: the colour of a shape. Without MODEL, a tiny random Qwen3-VL learns it.
# With SHUFFLE_IMAGES=1 each prompt has the image of another, and the reward stays at chance, a quarter.
source "$(dirname "$0")/../common.sh"

DATA="${DATA:-runs/shapes${SHUFFLE_IMAGES:+-shuffled}}"
if [ -n "${MODEL:-}" ]; then
    "$PYTHON" examples/vision/prepare.py "$DATA" --side 256 ${SHUFFLE_IMAGES:+--shuffle-images}
    MODEL_ARGS=(--rollout-max-response-len 4)
else
    "$PYTHON" examples/vision/prepare.py "$DATA" --random-model ${SHUFFLE_IMAGES:+--shuffle-images}
    MODEL_ARGS=(--hf-checkpoint "$DATA/model" --rollout-max-response-len 1 --lr 2e-3 --entropy-coef 0.05)
fi

exec "$PYTHON" train.py "${COMMON_ARGS[@]}" "${MODEL_ARGS[@]}" --colocate \
    --prompt-data "$DATA/train.parquet" --label-key label --multimodal-keys '{"image": "images"}' \
    --apply-chat-template --rollout-shuffle --custom-rm-path examples.vision.reward.starts_like_the_colour \
    --num-rollout 60 --rollout-batch-size 8 --n-samples-per-prompt 32 --max-tokens-per-gpu 4096 \
    --eval-interval 30 --eval-prompt-data shapes "$DATA/test.parquet" \
    "$@"
