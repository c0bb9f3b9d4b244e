# The shape of glm4-9B. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 40
    --hidden-size 4096
    --ffn-hidden-size 13696
    --num-attention-heads 32
    --group-query-attention
    --num-query-groups 2
    --kv-channels 128
    --vocab-size 151552
    --norm-epsilon 1e-05
    --rotary-base 10000
    --rotary-percent 0.5
    --rotary-interleaved
    --add-qkv-bias
    --post-self-attn-layernorm
    --post-mlp-layernorm
    --spec slime_plugins.models.glm4 get_glm_spec
    --untie-embeddings-and-output-weights
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
