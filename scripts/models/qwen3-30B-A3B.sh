# The shape of Qwen/Qwen3-30B-A3B. Source this file, and pass "${MODEL_ARGS[@]}".
MODEL_ARGS=(
    --num-layers 48
    --hidden-size 2048
    --ffn-hidden-size 6144
    --num-attention-heads 32
    --group-query-attention
    --num-query-groups 4
    --kv-channels 128
    --vocab-size 151936
    --num-experts 128
    --moe-router-topk 8
    --moe-ffn-hidden-size 768
    --swiglu
    --disable-bias-linear
    --qk-layernorm
    --normalization RMSNorm
    --norm-epsilon 1e-6
    --use-rotary-position-embeddings
    --rotary-base 1000000
    --untie-embeddings-and-output-weights
)
