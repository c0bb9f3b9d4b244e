# The shape of qwen2.5-32B. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 64
    --hidden-size 5120
    --ffn-hidden-size 27648
    --num-attention-heads 40
    --group-query-attention
    --num-query-groups 8
    --kv-channels 128
    --vocab-size 152064
    --norm-epsilon 1e-05
    --rotary-base 1000000
    --add-qkv-bias
    --untie-embeddings-and-output-weights
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
