# The shape of qwen3-next-80B-A3B. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 48
    --hidden-size 2048
    --ffn-hidden-size 5120
    --num-attention-heads 16
    --group-query-attention
    --num-query-groups 2
    --kv-channels 256
    --vocab-size 151936
    --norm-epsilon 1e-06
    --rotary-base 10000000
    --rotary-percent 0.25
    --qk-layernorm
    --attention-output-gate
    --apply-layernorm-1p
    --spec slime_plugins.models.qwen3_next get_qwen3_next_spec
    --untie-embeddings-and-output-weights
    --mtp-num-layers 1
    --num-experts 512
    --moe-router-topk 10
    --moe-ffn-hidden-size 512
    --moe-shared-expert-intermediate-size 512
    --moe-shared-expert-gate
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
