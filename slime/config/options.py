"""The keywords of `slime.train`, for type checkers. Made by tools/write_flag_reference.py."""

from collections.abc import Callable, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Required, TypedDict

Text = str | PathLike[str]
Plugin = str | Callable[..., Any]


class Source(TypedDict, total=False):
    agent_function_path: Plugin | None
    apply_chat_template: bool
    apply_chat_template_kwargs: Mapping[str, Any]
    custom_generate_function_path: Plugin | None
    custom_rm_path: Plugin | None
    group_rm: bool
    input_key: Text
    label_key: Text | None
    metadata_key: Text
    name: str
    path: Required[Text]
    reward_key: Text | None
    rm_type: Text | None
    rm_url: Text | None
    rollout_max_prompt_len: int | None
    tool_key: Text
    weight: float


class Options(TypedDict, total=False):
    actor_num_gpus_per_node: int
    actor_num_nodes: int
    adam_beta1: float
    adam_beta2: float
    adam_eps: float
    add_qkv_bias: bool
    advantage_clip: float | None
    advantage_estimator: Literal["grpo", "gspo", "cispo", "ppo", "reinforce_plus_plus", "reinforce_plus_plus_baseline"]
    agent_endpoint_host: Text
    agent_function_path: Plugin | None
    agent_reasoning_parser: Text | None
    agent_tool_call_parser: Text | None
    apply_chat_template: bool
    apply_chat_template_kwargs: Mapping[str, Any]
    apply_layernorm_1p: bool
    async_save: bool
    attention_output_gate: bool
    auto_layout: bool
    balance_data: bool
    bf16: bool
    buffer_filter_path: Plugin | None
    calculate_per_token_loss: bool
    check_weight_update_equal: bool
    ci_test: bool
    ckpt_step: int | None
    clip_grad: float
    colocate: bool
    compute_advantages_and_returns: bool
    config: Text | Sequence[Text] | None
    context_parallel_size: int
    custom_advantage_function_path: Plugin | None
    custom_config_path: Text | None
    custom_convert_samples_to_train_data_path: Plugin | None
    custom_eval_rollout_log_function_path: Plugin | None
    custom_generate_function_path: Plugin | None
    custom_loss_function_path: Plugin | None
    custom_megatron_before_log_prob_hook_path: Plugin | None
    custom_megatron_before_train_step_hook_path: Plugin | None
    custom_megatron_init_path: Plugin | None
    custom_model_provider_path: Plugin | None
    custom_pg_loss_reducer_function_path: Plugin | None
    custom_reward_post_process_path: Plugin | None
    custom_rm_path: Plugin | None
    custom_rollout_log_function_path: Plugin | None
    custom_tis_function_path: Plugin | None
    custom_update_weight_post_write_path: Plugin | bool | None
    data_source_path: Plugin
    debug_rollout_only: bool
    debug_train_only: bool
    decoder_first_pipeline_num_layers: int | None
    decoder_last_pipeline_num_layers: int | None
    defer_optimizer_step: Literal["auto", "on", "off"]
    disable_compute_advantages_and_returns: bool
    disable_grpo_std_normalization: bool
    disable_rewards_normalization: bool
    disable_wandb_random_suffix: bool
    distributed_timeout_minutes: float
    dither_master_weights: bool
    draft_batch_tokens: int
    draft_lr: float | None
    draft_steps: int
    draft_train_interval: int
    draft_vocab_size: int | None
    dry_run: bool
    dump_details: Text | None
    dynamic_sampling_filter_path: Plugin | None
    enable_mtp_training: bool
    entropy_coef: float
    eps_clip: float
    eps_clip_c: float | None
    eps_clip_high: float
    eval_config: Text | None
    eval_function_path: Plugin
    eval_input_key: Text | None
    eval_interval: int | None
    eval_label_key: Text | None
    eval_max_prompt_len: int | None
    eval_max_response_len: int | None
    eval_prompt_data: Sequence[Text] | None
    eval_reward_key: Text | None
    eval_temperature: float | None
    eval_tool_key: Text | None
    eval_top_k: int | None
    eval_top_p: float | None
    exclude_modules: Sequence[Text] | None
    exp_avg_dtype: Literal["fp32", "bf16"]
    exp_avg_sq_dtype: Literal["fp32", "bf16"]
    expert_model_parallel_size: int
    expert_tensor_parallel_size: int
    fetch_image_urls: bool
    ffn_hidden_size: int | None
    flags: str | Sequence[str] | None
    fp32: bool
    fp8_format: Literal["e4m3", "hybrid"] | None
    fp8_forward: bool
    fp8_recipe: Literal["blockwise", "delayed", "tensorwise", "mxfp8"]
    freeze_params_name_list: Sequence[Text] | None
    fused_kernels: bool
    gamma: float
    get_mismatch_metrics: bool
    global_batch_size: int
    group_query_attention: bool
    group_rm: bool
    grpo_std_normalization: bool
    hang_timeout: float | None
    hf_checkpoint: Text | None
    hidden_size: int | None
    image_max_pixels: int | None
    image_pixel_limit: int
    input_key: Text
    is_async: bool
    keep_checkpoints: int | None
    kl_coef: float
    kl_loss_coef: float
    kl_loss_type: Literal["k1", "k2", "k3", "low_var_kl"]
    kv_channels: int | None
    kv_lora_rank: int | None
    label_key: Text | None
    lambd: float
    load: Text | None
    load_debug_rollout_data: Text | None
    log_multi_turn: bool
    log_passrate: bool
    log_probs_chunk_size: int
    log_reward_category: Text | None
    lora_adapter_path: Text | None
    lora_alpha: float | None
    lora_rank: int
    loss_mask_type: Literal["qwen", "qwen3", "qwen3_5", "distill_qwen"]
    loss_type: Literal["policy_loss", "sft_loss", "custom_loss"]
    lr: float
    lr_decay_iters: int | None
    lr_decay_style: Literal["constant", "linear", "cosine"]
    lr_warmup_fraction: float | None
    lr_warmup_iters: int
    mask_offpolicy_in_partial_rollout: bool
    mask_truncated: bool
    max_dropped_ratio: float
    max_gpu_memory_gib: float | None
    max_host_memory_gib: float | None
    max_position_embeddings: int | None
    max_restarts: int
    max_sample_retries: int | None
    max_staleness: int | None
    max_tokens_per_gpu: int | None
    megatron_config_path: Text | None
    memory_guard: Literal["error", "warn", "off"]
    metadata_key: Text
    micro_batch_size: int
    min_lr: float
    moe_aux_loss_coeff: float
    moe_ffn_hidden_size: int | None
    moe_layer_freq: Sequence[int] | int
    moe_router_bias_update_rate: float | None
    moe_router_enable_expert_bias: bool
    moe_router_group_topk: int
    moe_router_load_balancing_type: Literal["aux_loss", "seq_aux_loss", "none"]
    moe_router_num_groups: int
    moe_router_pre_softmax: bool
    moe_router_score_function: Literal["softmax", "sigmoid"]
    moe_router_topk: int | None
    moe_router_topk_scaling_factor: float
    moe_shared_expert_gate: bool
    moe_shared_expert_intermediate_size: int | None
    mscale: float
    mscale_all_dim: float
    mtp_loss_scaling_factor: float
    mtp_num_layers: int | None
    multi_latent_attention: bool
    multimodal_keys: Mapping[str, Any] | None
    n_samples_per_eval_prompt: int
    n_samples_per_prompt: int
    no_fp8_forward: bool
    no_fused_kernels: bool
    no_load_optim: bool
    no_offload_rollout: bool
    no_offload_train: bool
    no_rollout_fp8: bool | None
    no_save_optim: bool
    norm_epsilon: float | None
    normalize_advantages: bool
    num_attention_heads: int | None
    num_critic_only_steps: int
    num_epoch: int | None
    num_experts: int | None
    num_gpus_per_node: int
    num_layers: int | None
    num_query_groups: int | None
    num_rollout: int | None
    num_steps_per_rollout: int
    offload: bool
    offload_rollout: bool
    offload_train: bool
    on_sample_error: Literal["stop", "retry", "drop"]
    only_train_params_name_list: Sequence[Text] | None
    opd_kl_coef: float
    opd_teacher_load: Text | None
    opd_type: Literal["sglang", "megatron"] | None
    opsm_delta: float
    optimizer_cpu_offload: bool
    over_sampling_batch_size: int
    partial_rollout: bool
    pipeline_model_parallel_size: int
    post_mlp_layernorm: bool
    post_self_attn_layernorm: bool
    preemption_grace_seconds: float
    prompt_data: Text | Source | Sequence[Text | Source] | None
    prompt_options: Sequence[Mapping[str, Any]] | None
    prompt_weights: Sequence[float] | None
    q_lora_rank: int | None
    qk_head_dim: int | None
    qk_layernorm: bool
    qk_pos_emb_head_dim: int | None
    recompute_granularity: Literal["full"] | None
    recompute_method: Literal["uniform", "block"]
    recompute_num_layers: int
    ref_ckpt_step: int | None
    ref_load: Text | None
    ref_update_interval: int | None
    reward_clip: float | None
    reward_key: Text | None
    rewards_normalization: bool
    rm_type: Text | None
    rm_url: Text | None
    rollout_all_samples_process_path: Plugin | None
    rollout_batch_size: int
    rollout_data_postprocess_path: Plugin | None
    rollout_data_transport: Text
    rollout_engine: Literal["sglang", "embedded"]
    rollout_external_engine_addrs: Sequence[Text]
    rollout_fp8: bool | None
    rollout_function_path: Plugin
    rollout_health_check_first_wait: float
    rollout_health_check_interval: float
    rollout_health_check_timeout: float
    rollout_max_context_len: int | None
    rollout_max_prompt_len: int | None
    rollout_max_response_len: int | None
    rollout_num_gpus: int
    rollout_num_gpus_per_engine: int
    rollout_sample_filter_path: Plugin | None
    rollout_sample_hook_path: Sequence[Plugin]
    rollout_seed: int
    rollout_shuffle: bool
    rollout_skip_special_tokens: bool
    rollout_stop: Sequence[Text] | None
    rollout_stop_token_ids: Sequence[int] | None
    rollout_temperature: float
    rollout_top_k: int
    rollout_top_p: float
    rotary_base: float | None
    rotary_interleaved: bool
    rotary_percent: float
    rotary_scaling_factor: float | None
    run_dir: Text | None
    sample_timeout: float | None
    save: Text | None
    save_debug_rollout_data: Text | None
    save_hf: Text | None
    save_interval: int | None
    seed: int
    sequence_parallel: bool
    sglang_config: Text | None
    sglang_dp_size: int
    sglang_enable_dp_attention: bool
    sglang_enable_dp_lm_head: bool
    sglang_ep_size: int
    sglang_max_running_requests: int | None
    sglang_max_total_tokens: int | None
    sglang_mem_fraction_static: float | None
    sglang_moe_dense_tp_size: int | None
    sglang_router_ip: Text | None
    sglang_router_port: int | None
    sglang_router_request_timeout_secs: int
    sglang_server_concurrency: int
    sglang_speculative_algorithm: Literal["EAGLE3", "EAGLE", "NGRAM"] | None
    sglang_speculative_draft_model_path: Text | None
    sglang_speculative_eagle_topk: int
    sglang_speculative_num_draft_tokens: int
    sglang_speculative_num_steps: int
    show_samples: int
    skip_eval_before_train: bool
    spec: Sequence[Text] | None
    speculative_max_batch_size: int | None
    start_rollout_id: int | None
    target_modules: Sequence[Text] | None
    tb_experiment_name: Text | None
    tb_project_name: Text | None
    tensor_model_parallel_size: int
    tis_clip: float
    tis_clip_low: float
    tool_key: Text
    train_draft: bool
    train_env_vars: Mapping[str, Any]
    trust_remote_code: bool
    untie_embeddings_and_output_weights: bool
    update_weight_buffer_size: int
    update_weight_disk_dir: Text | None
    update_weight_disk_keep_files: bool
    update_weight_transport: Literal["nccl", "disk"]
    update_weights_interval: int
    use_dynamic_batch_size: bool
    use_fault_tolerance: bool
    use_kl_loss: bool
    use_opd: bool
    use_opsm: bool
    use_precision_aware_optimizer: bool
    use_rollout_logprobs: bool
    use_rollout_routing_replay: bool
    use_rope_scaling: bool
    use_routing_replay: bool
    use_tensorboard: bool
    use_tis: bool
    use_unbiased_kl: bool
    use_wandb: bool
    v_head_dim: int | None
    value_clip: float
    vocab_size: int | None
    wandb_dir: Text | None
    wandb_group: Text | None
    wandb_host: Text | None
    wandb_key: Text | None
    wandb_mode: Literal["online", "offline", "disabled"] | None
    wandb_project: Text | None
    wandb_random_suffix: bool
    wandb_run_id: Text | None
    wandb_team: Text | None
    weight_decay: float
