# The shape of qwen3.5-4B. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 32
    --hidden-size 2560
    --ffn-hidden-size 9216
    --num-attention-heads 16
    --group-query-attention
    --num-query-groups 4
    --kv-channels 256
    --vocab-size 248320
    --norm-epsilon 1e-06
    --rotary-base 10000000
    --rotary-percent 0.25
    --qk-layernorm
    --attention-output-gate
    --apply-layernorm-1p
    --spec slime_plugins.models.qwen3_5 get_qwen3_5_spec
    --mtp-num-layers 1
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
