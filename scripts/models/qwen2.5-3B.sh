# The shape of qwen2.5-3B. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 36
    --hidden-size 2048
    --ffn-hidden-size 11008
    --num-attention-heads 16
    --group-query-attention
    --num-query-groups 2
    --kv-channels 128
    --vocab-size 151936
    --norm-epsilon 1e-06
    --rotary-base 1000000
    --add-qkv-bias
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
