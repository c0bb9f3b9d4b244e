# The shape of glm4.5-355B-A32B. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 92
    --hidden-size 5120
    --ffn-hidden-size 12288
    --num-attention-heads 96
    --group-query-attention
    --num-query-groups 8
    --kv-channels 128
    --vocab-size 151552
    --norm-epsilon 1e-05
    --rotary-base 1000000
    --rotary-percent 0.5
    --add-qkv-bias
    --qk-layernorm
    --untie-embeddings-and-output-weights
    --mtp-num-layers 1
    --num-experts 160
    --moe-router-topk 8
    --moe-ffn-hidden-size 1536
    --moe-shared-expert-intermediate-size 1536
    --moe-layer-freq "[0]*3+[1]*89"
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --moe-router-topk-scaling-factor 2.5
    --moe-router-bias-update-rate 0
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
