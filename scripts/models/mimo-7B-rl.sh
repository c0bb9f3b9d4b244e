# The shape of mimo-7B-rl. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 36
    --hidden-size 4096
    --ffn-hidden-size 11008
    --num-attention-heads 32
    --group-query-attention
    --num-query-groups 8
    --kv-channels 128
    --vocab-size 151680
    --norm-epsilon 1e-05
    --rotary-base 640000
    --add-qkv-bias
    --untie-embeddings-and-output-weights
    --mtp-num-layers 1
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
