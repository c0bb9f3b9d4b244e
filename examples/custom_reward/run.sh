#!/usr/bin/env bash
# GSPO with a reward that prefers short answers, and a filter for groups that teach nothing.
source "$(dirname "$0")/../common.sh"

exec "$PYTHON" train.py "${COMMON_ARGS[@]}" "${ADDITION_ARGS[@]}" \
    --custom-rm-path examples.custom_reward.plugins.right_and_short --reward-key score \
    --dynamic-sampling-filter-path examples.custom_reward.plugins.scores_differ --over-sampling-batch-size 5 \
    --advantage-estimator gspo --num-steps-per-rollout 2 --eps-clip 0.01 --eps-clip-high 0.02 \
    "$@"
