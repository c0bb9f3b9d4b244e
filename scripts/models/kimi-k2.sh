# The shape of kimi-k2. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 61
    --hidden-size 7168
    --ffn-hidden-size 18432
    --num-attention-heads 64
    --group-query-attention
    --num-query-groups 64
    --vocab-size 163840
    --norm-epsilon 1e-06
    --rotary-base 50000
    --rotary-scaling-factor 32
    --mscale-all-dim 1
    --qk-layernorm
    --multi-latent-attention
    --q-lora-rank 1536
    --kv-lora-rank 512
    --qk-head-dim 128
    --qk-pos-emb-head-dim 64
    --v-head-dim 128
    --untie-embeddings-and-output-weights
    --num-experts 384
    --moe-router-topk 8
    --moe-ffn-hidden-size 2048
    --moe-shared-expert-intermediate-size 2048
    --moe-layer-freq "[0]*1+[1]*60"
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --moe-router-topk-scaling-factor 2.827
    --moe-router-bias-update-rate 0
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
