# The shape of glm4-32B. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 61
    --hidden-size 6144
    --ffn-hidden-size 23040
    --num-attention-heads 48
    --group-query-attention
    --num-query-groups 2
    --kv-channels 128
    --vocab-size 151552
    --norm-epsilon 1e-05
    --rotary-base 10000
    --rotary-percent 0.5
    --rotary-interleaved
    --post-self-attn-layernorm
    --post-mlp-layernorm
    --spec slime_plugins.models.glm4 get_glm_spec
    --untie-embeddings-and-output-weights
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
