#!/usr/bin/env bash
# PPO, with a critic that trains alone in the first round and has a learning rate of its own.
source "$(dirname "$0")/../common.sh"

exec "$PYTHON" train.py "${COMMON_ARGS[@]}" "${ADDITION_ARGS[@]}" \
    --advantage-estimator ppo --normalize-advantages --num-critic-only-steps 1 \
    --megatron-config-path examples/ppo/roles.yaml \
    "$@"
