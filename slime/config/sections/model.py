"""Options for the model and its checkpoints."""

import re
from typing import Any, Literal

from pydantic import field_validator

from slime.config.section import Section, option

VISION_SPEC = ["slime_plugins.models.qwen3_5_vl", "get_qwen3_5_vl_model_provider"]  # Qwen3.5's --spec, with its tower


class ModelConfig(Section):
    """Model shape (optional with --hf-checkpoint, and then it must agree)"""

    num_layers: int | None = option(None, "Transformer layers.", ge=1)
    hidden_size: int | None = option(None, "Width of the residual stream.", ge=1)
    ffn_hidden_size: int | None = option(None, "Width of the MLP.", ge=1)
    num_attention_heads: int | None = option(None, "Query heads.", ge=1)
    group_query_attention: bool = option(False, "Query heads share key and value heads.")
    num_query_groups: int | None = option(None, "Key and value heads.", ge=1)
    kv_channels: int | None = option(None, "Width of a head.", ge=1)
    vocab_size: int | None = option(None, "Rows of the embedding, before padding.", ge=1)
    norm_epsilon: float | None = option(None, "Epsilon of the RMS norms.", gt=0)
    rotary_base: float | None = option(None, "Theta of the rotary embedding.", gt=0)
    rotary_percent: float = option(1.0, "Share of each head's channels that rotate.", gt=0, le=1)
    rotary_interleaved: bool = option(False, "The rotary embedding pairs neighbouring channels.")
    use_rope_scaling: bool = option(False, "Llama 3's rotary scaling.")
    rotary_scaling_factor: float | None = option(None, "Factor of that scaling, or else of YaRN.", gt=0)
    mscale: float = option(1.0, "YaRN's gain on the channels that rotate.", ge=0)
    mscale_all_dim: float = option(0.0, "YaRN's gain on all channels.", ge=0)
    max_position_embeddings: int | None = option(None, "Longest sequence of the model.", ge=1)
    add_qkv_bias: bool = option(False, "The query, key and value projections have biases.")
    qk_layernorm: bool = option(False, "Queries and keys are normalised per head.")
    attention_output_gate: bool = option(False, "A sigmoid gate scales the output of each attention head.")
    apply_layernorm_1p: bool = option(False, "The norms are zero-centred: they scale by 1 + weight.")
    multi_latent_attention: bool = option(False, "Attention is MLA.")
    q_lora_rank: int | None = option(None, "Width of MLA's query latent, if it has one.", ge=1)
    kv_lora_rank: int | None = option(None, "Width of MLA's key and value latent.", ge=1)
    qk_head_dim: int | None = option(None, "Channels of an MLA query that do not rotate.", ge=1)
    qk_pos_emb_head_dim: int | None = option(None, "Channels of an MLA query that rotate.", ge=1)
    v_head_dim: int | None = option(None, "Width of an MLA value.", ge=1)
    post_self_attn_layernorm: bool = option(False, "The attention's output is normalised.")
    post_mlp_layernorm: bool = option(False, "The MLP's output is normalised.")
    spec: list[str] | None = option(None, "THUDM/slime's module and function for the family's layers.")
    untie_embeddings_and_output_weights: bool = option(False, "The output layer has a matrix of its own.")
    mtp_num_layers: int | None = option(None, "MTP layers of the checkpoint.", ge=0)
    num_experts: int | None = option(None, "Experts of each layer.", ge=1)
    moe_router_topk: int | None = option(None, "Experts that each token goes to.", ge=1)
    moe_ffn_hidden_size: int | None = option(None, "Width of an expert.", ge=1)
    moe_shared_expert_intermediate_size: int | None = option(None, "Width of the expert that all tokens pass.", ge=1)
    moe_shared_expert_gate: bool = option(False, "A sigmoid gate scales that expert's output.")
    moe_layer_freq: list[int] | int = option(1, "Which layers have experts: 1 for all, or a list such as [0]*3+[1]*58.")
    moe_router_score_function: Literal["softmax", "sigmoid"] = option("softmax", "How the router scores the experts.")
    moe_router_pre_softmax: bool = option(False, "A softmax router does not renormalise the chosen experts' weights.")
    moe_router_enable_expert_bias: bool = option(False, "A bias shifts the router's choice, but not its weights.")
    moe_router_num_groups: int = option(1, "Groups of experts.", ge=1)
    moe_router_group_topk: int = option(1, "Groups that a token's experts come from.", ge=1)
    moe_router_topk_scaling_factor: float = option(1.0, "Factor on the chosen experts' weights.", gt=0)

    @field_validator("moe_layer_freq", mode="before")
    @classmethod
    def _read_layer_pattern(cls, value: Any) -> list[int] | int:
        if isinstance(value, list) and all(isinstance(word, str) for word in value):
            value = "".join(value)
        pattern: list[int] = []
        for term in str(value).replace(" ", "").strip("()").split("+"):
            if not (match := re.fullmatch(r"(?:1|\[([01](?:,[01])*)\](?:\*(\d{1,4}))?)", term)):
                raise ValueError("give 1, or a list such as [0]*3+[1]*58")
            pattern += [int(digit) for digit in (match[1] or "1").split(",")] * int(match[2] or 1)
        if pattern != sorted(pattern):
            raise ValueError("dense layers come first in each family")
        return 1 if all(pattern) else pattern


class CheckpointConfig(Section):
    """Checkpoints"""

    hf_checkpoint: str | None = option(None, "A Hugging Face folder or hub name: tokenizer, shape and weights.")
    trust_remote_code: bool = option(False, "Run the Python files of --hf-checkpoint, if its tokenizer needs them.")
    ref_load: str | None = option(
        None, "Reference and first weights: a torch_dist or Hugging Face folder. Default: --hf-checkpoint."
    )
    load: str | None = option(None, "Resume from this folder if it holds a checkpoint.")
    save: str | None = option(None, "Save checkpoints in this folder. The last round is always saved.")
    save_interval: int | None = option(None, "Rounds between saves.", ge=1)
    save_hf: str | None = option(None, "At each save, also export to this folder. It may contain {rollout_id}.")
    keep_checkpoints: int | None = option(None, "Keep only the last N checkpoints and exports. Default: all.", ge=1)
    async_save: bool = option(False, "Write checkpoints while the next round generates.")
    ckpt_step: int | None = option(None, "The round of --load to resume after. Default: the latest.", ge=0)
    ref_ckpt_step: int | None = option(None, "The round of --ref-load to read. Default: the latest.", ge=0)
    no_save_optim: bool = option(False, "Save weights only.")
    no_load_optim: bool = option(False, "Resume with a fresh optimizer.")
