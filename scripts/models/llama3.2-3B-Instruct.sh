# The shape of llama3.2-3B-Instruct. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 28
    --hidden-size 3072
    --ffn-hidden-size 8192
    --num-attention-heads 24
    --group-query-attention
    --num-query-groups 8
    --kv-channels 128
    --vocab-size 128256
    --norm-epsilon 1e-05
    --rotary-base 500000
    --use-rope-scaling
    --rotary-scaling-factor 32
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
