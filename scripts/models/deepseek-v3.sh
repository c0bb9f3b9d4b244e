# The shape of deepseek-v3. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 61
    --hidden-size 7168
    --ffn-hidden-size 18432
    --num-attention-heads 128
    --group-query-attention
    --num-query-groups 128
    --vocab-size 129280
    --norm-epsilon 1e-06
    --rotary-base 10000
    --rotary-scaling-factor 40
    --mscale-all-dim 1
    --qk-layernorm
    --multi-latent-attention
    --q-lora-rank 1536
    --kv-lora-rank 512
    --qk-head-dim 128
    --qk-pos-emb-head-dim 64
    --v-head-dim 128
    --untie-embeddings-and-output-weights
    --mtp-num-layers 1
    --num-experts 256
    --moe-router-topk 8
    --moe-ffn-hidden-size 2048
    --moe-shared-expert-intermediate-size 2048
    --moe-layer-freq "[0]*3+[1]*58"
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --moe-router-num-groups 8
    --moe-router-group-topk 4
    --moe-router-topk-scaling-factor 2.5
    --moe-router-bias-update-rate 0
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
