#!/usr/bin/env bash
# GRPO on GSM8K with Qwen3-8B and an Eagle3 draft, colocated on all GPUs of this machine. Extra flags pass through.
# The variables below can be set in the environment. An empty SAVE_DIR turns checkpoints off.
set -euo pipefail
ROOT=$(cd "$(dirname "$0")/.." && pwd)
source "$ROOT/scripts/models/qwen3-8B.sh"

: "${HF_CHECKPOINT:=$HOME/Qwen3-8B}"
: "${REF_LOAD:=$HOME/Qwen3-8B_torch_dist}"
: "${DRAFT_MODEL:=$HOME/Eagle3-Qwen3-8B-zh}"
[ -e "$HOME/gsm8k/train.parquet" ] && kind=parquet || kind=jsonl
: "${PROMPT_DATA:=$HOME/gsm8k/train.$kind}"
: "${SAVE_DIR=$HOME/Qwen3-8B_slime}"
: "${PYTHON:=python3}"

missing=0
need() { # PATH VARIABLE COMMAND
    if [ ! -e "$1" ]; then
        printf 'error: %s is missing. Set %s, or run:\n  %s\n' "$1" "$2" "$3" >&2
        missing=1
    fi
}
need "$HF_CHECKPOINT/config.json" HF_CHECKPOINT "hf download Qwen/Qwen3-8B --local-dir ${HF_CHECKPOINT@Q}"
need "$REF_LOAD/latest_checkpointed_iteration.txt" REF_LOAD \
    "source $ROOT/scripts/models/qwen3-8B.sh; $PYTHON $ROOT/tools/convert_hf_to_torch_dist.py \"\${MODEL_ARGS[@]}\" \
--hf-checkpoint ${HF_CHECKPOINT@Q} --save ${REF_LOAD@Q}"
need "$DRAFT_MODEL/config.json" DRAFT_MODEL \
    "hf download Zjcxy-SmartAI/Eagle3-Qwen3-8B-zh --local-dir ${DRAFT_MODEL@Q}"
need "${PROMPT_DATA%@\[*}" PROMPT_DATA \
    "curl --create-dirs -fo ~/gsm8k/train.jsonl \
https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data/train.jsonl"
[ "$missing" = 0 ] || exit 2

DATA_ARGS=(--prompt-data "$PROMPT_DATA" --apply-chat-template --rollout-shuffle --rm-type math)
case $PROMPT_DATA in
    *.parquet*) DATA_ARGS+=(--input-key messages --label-key label) ;;
    *) DATA_ARGS+=(--input-key question --label-key answer) ;;
esac

SAVE_ARGS=()
[ -z "$SAVE_DIR" ] || SAVE_ARGS=(--load "$SAVE_DIR" --save "$SAVE_DIR" --save-interval 20)

# No flag names the number of GPUs, an offload or the size of the KV cache: the memory plan finds them.
# The draft is a chain of 3 and always on: at an accept length of 2.5, that beat no draft on long-tailed responses.
exec "$PYTHON" "$ROOT/train.py" "${MODEL_ARGS[@]}" "${DATA_ARGS[@]}" "${SAVE_ARGS[@]}" \
    --hf-checkpoint "$HF_CHECKPOINT" --ref-load "$REF_LOAD" --colocate \
    --num-rollout 200 --rollout-batch-size 32 --n-samples-per-prompt 8 --rollout-max-response-len 4096 \
    --use-kl-loss --kl-loss-coef 0.001 --kl-loss-type low_var_kl --eps-clip 0.2 --eps-clip-high 0.28 \
    --lr 1e-6 --lr-decay-style constant --weight-decay 0.1 --adam-beta2 0.98 \
    --use-dynamic-batch-size --max-tokens-per-gpu 9216 --balance-data --recompute-granularity full \
    --sglang-speculative-algorithm EAGLE3 --sglang-speculative-draft-model-path "$DRAFT_MODEL" \
    --sglang-speculative-num-steps 3 --sglang-speculative-eagle-topk 1 --sglang-speculative-num-draft-tokens 4 \
    "$@"
