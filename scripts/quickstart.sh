#!/usr/bin/env bash
# Teaches SmolLM2-135M to add two digits, with GRPO on the CPU. Extra flags pass through.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/python-env.sh
ensure_environment cpu nixl

# bfloat16 is faster only where the CPU has instructions for it, and oneDNN may use them. A checkpoint stays in
# float32, to resume on any CPU, and so does LoRA, whose merged weights would round small updates away.
precision=()
if grep -qw avx512_bf16 /proc/cpuinfo && [ -z "${ONEDNN_MAX_CPU_ISA:-}${DNNL_MAX_CPU_ISA:-}" ]; then
    precision=(--bf16 --dither-master-weights)
fi
memory=(--no-offload-train) # fresh pages for each round's gradients take time
for word in "$@"; do
    case ${word%%=*} in --fp32 | --bf16 | --config | --save | --load | --lora-rank) precision=() ;; esac
    case ${word%%=*} in --offload | --config) memory=() ;; esac
done

export CUDA_VISIBLE_DEVICES=""
exec .venv/bin/python train.py \
    --hf-checkpoint HuggingFaceTB/SmolLM2-135M-Instruct \
    --prompt-data examples/quickstart/prompts.jsonl --input-key prompt --label-key label --rollout-shuffle \
    --custom-rm-path examples.quickstart.reward.last_number_is_label \
    --num-rollout 30 --rollout-batch-size 4 --n-samples-per-prompt 8 --rollout-max-response-len 16 \
    --lr 1e-5 --lr-decay-style constant --eps-clip 0.2 --eps-clip-high 0.28 \
    --use-dynamic-batch-size --max-tokens-per-gpu 1200 \
    --colocate --show-samples 4 \
    "${precision[@]}" "${memory[@]}" "$@"
