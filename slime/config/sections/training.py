"""Options for the algorithm and its steps."""

from typing import Literal

from slime.config.section import DERIVED, Section, option


class AlgorithmConfig(Section):
    """Algorithm"""

    loss_type: Literal["policy_loss", "sft_loss", "custom_loss"] = option("policy_loss", "What is minimised.")
    advantage_estimator: Literal[
        "grpo", "gspo", "cispo", "ppo", "reinforce_plus_plus", "reinforce_plus_plus_baseline"
    ] = option("grpo", "How rewards become advantages, and those a loss.")
    compute_advantages_and_returns: bool = option(
        True, "Skip advantages and the passes that they need.", flag="--disable-compute-advantages-and-returns"
    )
    reward_clip: float | None = option(None, "Clamp rewards to plus and minus this, before normalising.", gt=0)
    advantage_clip: float | None = option(None, "Clamp advantages to plus and minus this, last of all.", gt=0)
    mask_truncated: bool = option(False, "Do not train on a response that ran into the length limit.")
    normalize_advantages: bool = option(False, "Whiten the advantages over all trained tokens of a round.")
    gamma: float = option(1.0, "Discount of PPO and REINFORCE++.", ge=0, le=1)
    lambd: float = option(1.0, "Lambda of PPO's generalized advantage estimation (GAE).", ge=0, le=1)
    value_clip: float = option(0.2, "How far the critic's values may move in a round without a penalty.", ge=0)
    num_critic_only_steps: int = option(0, "First rounds in which only the critic trains.", ge=0)
    megatron_config_path: str | None = option(None, "A YAML file with settings for the actor or the critic alone.")
    rewards_normalization: bool = option(
        True, "Do not subtract a group's mean reward.", flag="--disable-rewards-normalization"
    )
    grpo_std_normalization: bool = option(
        True, "Do not divide by a group's standard deviation.", flag="--disable-grpo-std-normalization"
    )
    eps_clip: float = option(0.2, "The ratio is clipped below at 1 minus this.", ge=0)
    eps_clip_high: float = option(DERIVED, "The ratio is clipped above at 1 plus this. Default: --eps-clip.", ge=0)
    eps_clip_c: float | None = option(None, "Dual clip: the largest ratio that a negative advantage counts with.", gt=1)
    use_tis: bool = option(False, "Truncated importance sampling (TIS): correct for the trainer-engine mismatch.")
    tis_clip: float = option(2.0, "Upper bound of the TIS weight.", gt=0)
    tis_clip_low: float = option(0.0, "Lower bound of the TIS weight.", ge=0)
    get_mismatch_metrics: bool = option(False, "Apply --custom-tis-function-path and log it, even without --use-tis.")
    use_opsm: bool = option(False, "Off-policy sequence masking (OPSM): drop negative advantages that have drifted.")
    opsm_delta: float = option(1e-4, "The mean KL from the old policy above which a sample has drifted.", ge=0)
    use_rollout_logprobs: bool = option(False, "Take the engine's log-probs as those of the old policy.")
    kl_coef: float = option(0.0, "Keep a reference model, and take the KL from it, times this, off the reward.", ge=0)
    use_kl_loss: bool = option(False, "Keep a reference model, and add the KL from it to the loss.")
    kl_loss_coef: float = option(0.0, "Weight of the KL loss.", ge=0)
    kl_loss_type: Literal["k1", "k2", "k3", "low_var_kl"] = option("k1", "The KL estimator.")
    use_unbiased_kl: bool = option(False, "Weight the KL loss by the importance ratio.")
    ref_update_interval: int | None = option(None, "Rounds between copies of the policy to the reference.", ge=1)
    use_opd: bool = option(False, "On-policy distillation: take the KL from a teacher off the advantage.")
    opd_type: Literal["sglang", "megatron"] | None = option(None, "Where the teacher runs.")
    opd_kl_coef: float = option(1.0, "Weight of the KL from the teacher.", ge=0)
    opd_teacher_load: str | None = option(None, "The weights of a megatron teacher, which has the policy's shape.")
    entropy_coef: float = option(0.0, "Weight of the entropy bonus.")
    calculate_per_token_loss: bool = option(False, "Average the loss over tokens, not over responses.")

    @property
    def has_reference(self) -> bool:
        return self.use_kl_loss or self.kl_coef > 0

    @property
    def frozen_models(self) -> list[str]:
        needed = {"reference": self.has_reference, "teacher": self.opd_type == "megatron"}
        return [name for name, is_needed in needed.items() if is_needed]

    @property
    def subtracts_group_mean(self) -> bool:
        by_group = self.advantage_estimator not in ("ppo", "reinforce_plus_plus")
        return by_group and self.rewards_normalization and self.compute_advantages_and_returns

    @property
    def has_critic(self) -> bool:
        return self.advantage_estimator == "ppo"


class OptimizerConfig(Section):
    """Optimizer (AdamW)"""

    lr: float = option(1e-6, "Learning rate.", ge=0)
    min_lr: float = option(0.0, "Learning rate at the end of the decay.", ge=0)
    lr_decay_style: Literal["constant", "linear", "cosine"] = option("linear", "Shape of the decay.")
    lr_decay_iters: int | None = option(None, "Step at which the decay ends. Default: the last.", ge=1)
    lr_warmup_iters: int = option(0, "Steps of linear warm-up.", ge=0)
    lr_warmup_fraction: float | None = option(None, "Warm-up as a fraction of --lr-decay-iters.", ge=0, lt=1)
    weight_decay: float = option(0.01, "Decoupled decay. Biases and norms have none.", ge=0)
    clip_grad: float = option(1.0, "Largest gradient norm; 0 is off.", ge=0)
    adam_beta1: float = option(0.9, "Decay of the first moment.", ge=0, lt=1)
    adam_beta2: float = option(0.999, "Decay of the second moment.", ge=0, lt=1)
    adam_eps: float = option(1e-8, "Added to the denominator.", gt=0)
    optimizer_cpu_offload: bool = option(False, "Offload the optimizer's state to CPU memory, and stream it.")
    defer_optimizer_step: Literal["auto", "on", "off"] = option(
        "auto", "Hide most of an offloaded optimizer's step behind the next passes. auto: where it pays and fits."
    )
    use_precision_aware_optimizer: bool = option(False, "Allow --exp-avg-dtype and --exp-avg-sq-dtype.")
    exp_avg_dtype: Literal["fp32", "bf16"] = option("fp32", "How the first moment is stored.")
    exp_avg_sq_dtype: Literal["fp32", "bf16"] = option("fp32", "How the second moment is stored.")
    dither_master_weights: bool = option(
        False, "Start each master weight anywhere in its bfloat16 rounding interval, so that small steps show at once."
    )


class TrainingConfig(Section):
    """Training step"""

    global_batch_size: int = option(DERIVED, "Responses per optimizer step. Default: a whole round.", ge=1)
    num_steps_per_rollout: int = option(DERIVED, "Optimizer steps per round; sets --global-batch-size.", ge=1)
    use_dynamic_batch_size: bool = option(False, "Fill micro-batches up to --max-tokens-per-gpu.")
    max_tokens_per_gpu: int | None = option(
        None, "Tokens of a micro-batch, with a shared prompt once. A longer sample goes alone.", ge=1
    )
    micro_batch_size: int = option(1, "Samples of a micro-batch, without --use-dynamic-batch-size.", ge=1)
    balance_data: bool = option(False, "Balance the work among the data-parallel ranks.")
    recompute_granularity: Literal["full"] | None = option(
        None, "Recompute activations in the backward pass. Default: only as many layers as memory requires."
    )
    recompute_method: Literal["uniform", "block"] = option(
        "uniform", "uniform: all layers, in runs of --recompute-num-layers. block: only that many layers."
    )
    recompute_num_layers: int = option(1, "See --recompute-method.", ge=1)
    use_rollout_routing_replay: bool = option(False, "Send each token to the experts that the engine chose for it.")
    use_routing_replay: bool = option(False, "In all of a round's steps, keep the experts that the old policy chose.")
    moe_aux_loss_coeff: float = option(0.0, "Weight of each MoE layer's load-balancing loss.", ge=0)
    moe_router_load_balancing_type: Literal["aux_loss", "seq_aux_loss", "none"] = option(
        "aux_loss", "That loss evens out the load of each micro-batch, or of each sample."
    )
    moe_router_bias_update_rate: float | None = option(
        None, "Step of the routers' selection bias. Default: 0.001 with --moe-router-enable-expert-bias, else 0.", ge=0
    )
    enable_mtp_training: bool = option(False, "Train the model's MTP layer too. Its loss does not reach the policy.")
    mtp_loss_scaling_factor: float = option(0.2, "Weight of that loss.", ge=0)
    log_probs_chunk_size: int = option(
        -1, "Tokens whose logits exist at once; -1 means 4,096, or 1,024 without fused kernels.", ge=-1
    )
    fp32: bool = option(DERIVED, "Train and generate in float32. Default: only without a GPU.")
    bf16: bool = option(DERIVED, "Train and generate in bfloat16, with float32 gradients and master weights.")
    fused_kernels: bool = option(
        True,
        "Train with plain torch on a GPU too, without Triton kernels and cuDNN attention.",
        flag="--no-fused-kernels",
    )
    seed: int = option(1234, "Seed of training and generation.", ge=0)

    @property
    def dtype(self) -> str:
        return "float32" if self.fp32 else "bfloat16"

    @property
    def logit_chunk_tokens(self) -> int:
        return self.log_probs_chunk_size if self.log_probs_chunk_size > 0 else 4096 if self.fused_kernels else 1024


class TrainerPluginConfig(Section):
    """Plugins of the trainer, by dotted path"""

    custom_megatron_init_path: str | None = option(None, "(args), called once on each training rank.")
    custom_model_provider_path: str | None = option(None, "(pre_process, post_process) -> a Megatron GPTModel.")
    custom_megatron_before_log_prob_hook_path: str | None = option(
        None, "(args, model, store_prefix), called before each pass without gradients."
    )
    custom_advantage_function_path: str | None = option(None, "(args, rollout_data); sets advantages and returns.")
    rollout_data_postprocess_path: str | None = option(None, "(args, rollout_id, rollout_data); edits the shard.")
    custom_megatron_before_train_step_hook_path: str | None = option(
        None, "(args, rollout_id, step_id, model, optimizer, opt_param_scheduler), called before each step."
    )
    custom_loss_function_path: str | None = option(
        None, "(args, batch, logits, sum_of_sample_mean) -> (loss, metrics)."
    )
    custom_tis_function_path: str | None = option(None, "Replaces the correction of --use-tis.")
    custom_pg_loss_reducer_function_path: str | None = option(
        None, "(total_lengths, response_lengths, loss_masks, calculate_per_token_loss) -> a reducer."
    )

    @property
    def read_tokens(self) -> bool:
        """Whether any plugin is given per-token values."""
        shard = self.custom_advantage_function_path, self.rollout_data_postprocess_path
        loss = self.custom_loss_function_path, self.custom_tis_function_path, self.custom_pg_loss_reducer_function_path
        return any((*shard, *loss))
