# The shape of minimax-m2. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 62
    --hidden-size 3072
    --ffn-hidden-size 1536
    --num-attention-heads 48
    --group-query-attention
    --num-query-groups 8
    --kv-channels 128
    --vocab-size 200064
    --norm-epsilon 1e-06
    --rotary-base 5000000
    --rotary-percent 0.5
    --qk-layernorm
    --spec slime_plugins.models.minimax_m2 get_minimax_m2_layer_spec
    --untie-embeddings-and-output-weights
    --num-experts 256
    --moe-router-topk 8
    --moe-ffn-hidden-size 1536
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --moe-router-bias-update-rate 0
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
