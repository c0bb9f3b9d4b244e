# The shape of glm4.7-30B-A3B. Source this file, and pass "${MODEL_ARGS[@]}".
# Written by tools/write_model_scripts.py.
MODEL_ARGS=(
    --num-layers 47
    --hidden-size 2048
    --ffn-hidden-size 10240
    --num-attention-heads 20
    --group-query-attention
    --num-query-groups 20
    --vocab-size 154880
    --norm-epsilon 1e-05
    --rotary-base 1000000
    --qk-layernorm
    --multi-latent-attention
    --q-lora-rank 768
    --kv-lora-rank 512
    --qk-head-dim 192
    --qk-pos-emb-head-dim 64
    --v-head-dim 256
    --untie-embeddings-and-output-weights
    --mtp-num-layers 1
    --num-experts 64
    --moe-router-topk 4
    --moe-ffn-hidden-size 1536
    --moe-shared-expert-intermediate-size 1536
    --moe-layer-freq "[0]*1+[1]*46"
    --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias
    --moe-router-topk-scaling-factor 1.8
    --moe-router-bias-update-rate 0
    --swiglu
    --disable-bias-linear
    --normalization RMSNorm
    --use-rotary-position-embeddings
)
