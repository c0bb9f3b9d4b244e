# The shape of glm4.5-106B-A12B. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 46
    --hidden-size 4096
    --ffn-hidden-size 10944
    --num-attention-heads 96
    --group-query-attention
    --num-query-groups 8
    --kv-channels 128
    --vocab-size 151552
    --norm-epsilon 1e-05
    --rotary-base 1000000
    --rotary-percent 0.5
    --add-qkv-bias
    --untie-embeddings-and-output-weights
    --mtp-num-layers 1
    --num-experts 128
    --moe-router-topk 8
    --moe-ffn-hidden-size 1408
    --moe-shared-expert-intermediate-size 1408
    --moe-layer-freq "[0]*1+[1]*45"
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --moe-router-bias-update-rate 0
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
