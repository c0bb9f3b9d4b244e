#!/usr/bin/env bash
# Qwen3-8B with samples of up to 9,596 tokens on four 80 GB GPUs, without tensor parallelism.
# Trainer, reference and engine share each GPU. Extra flags pass through.
# It runs python3, which must have slime installed; PYTHON names another interpreter, such as .venv/bin/python.
#
#   bash run-qwen3-8b-4x80gb.sh plan
#   bash run-qwen3-8b-4x80gb.sh train --hf-checkpoint Qwen/Qwen3-8B --prompt-data FILE --input-key K --label-key K
set -euo pipefail
source "$(dirname "$0")/../../scripts/models/qwen3-8B.sh"

exec "${PYTHON:-python3}" -m slime "${1:?say plan or train}" "${MODEL_ARGS[@]}" \
    --actor-num-gpus-per-node 4 --colocate --max-gpu-memory-gib 79 --max-host-memory-gib 140 \
    --apply-chat-template --rollout-shuffle --rm-type math --num-epoch 1 \
    --rollout-batch-size 64 --n-samples-per-prompt 8 --rollout-max-prompt-len 5500 --rollout-max-response-len 4096 \
    --use-kl-loss --kl-loss-coef 0.001 --kl-loss-type low_var_kl --eps-clip 0.2 --eps-clip-high 0.28 \
    --lr 1e-6 --lr-decay-style constant --weight-decay 0.1 --adam-beta2 0.98 \
    --use-dynamic-batch-size --max-tokens-per-gpu 9596 --balance-data --recompute-granularity full \
    "${@:2}"
