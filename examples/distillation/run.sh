#!/usr/bin/env bash
# On-policy distillation: the student samples, and learns the log-probs of TEACHER, a model of its shape.
source "$(dirname "$0")/../common.sh"

: "${TEACHER:=runs/teacher}"
if [ ! -d "$TEACHER" ]; then
    echo "error: $TEACHER is missing. Set TEACHER, or run: bash scripts/quickstart.sh --save $TEACHER" >&2
    exit 2
fi

exec "$PYTHON" train.py "${COMMON_ARGS[@]}" "${ADDITION_ARGS[@]}" \
    --use-opd --opd-type megatron --opd-teacher-load "$TEACHER" \
    --rollout-batch-size 16 --n-samples-per-prompt 1 \
    "$@"
