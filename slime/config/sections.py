"""Every option, declared once. A default of `None` that `derive.py` fills in says so in its description."""

from argparse import Namespace
from typing import Any, Literal

from slime.config.section import Section, option
from slime.core.units import MIB

# Counts that `derive.py` always fills in are plain ints, with this default until then.
DERIVED: Any = None


class ClusterConfig(Section):
    """Cluster"""

    actor_num_nodes: int = option(1, "Nodes that train.", ge=1)
    actor_num_gpus_per_node: int = option(
        DERIVED, "Trainers on each node. Default: this machine's GPUs, up to 8; without a GPU, 1 process.", ge=1
    )
    colocate: bool = option(False, "Engines and trainers take turns on the same GPUs.")
    rollout_num_gpus: int = option(
        DERIVED, "GPUs of all engines. Default: the trainers' if colocated; without a GPU, those of 1 engine.", ge=0
    )
    rollout_num_gpus_per_engine: int = option(1, "An engine's tensor parallelism, within one node.", ge=1)
    num_gpus_per_node: int = option(
        DERIVED, "Engines with GPUs of their own fill each node up to this many. Default: this machine's.", ge=1
    )
    offload: bool = option(False, "Both --offload-train and --offload-rollout.")
    offload_train: bool = option(DERIVED, "Idle trainers give up memory. Default: on with --colocate.")
    offload_rollout: bool = option(DERIVED, "Idle engines give up memory. Default: on with --colocate.")
    rollout_data_transport: str = option(
        "object-store", "How batches reach the trainers: object-store, nixl, or the dotted path of a class."
    )
    update_weight_buffer_size: int = option(512 * MIB, "Bytes of the staging area of a weight sync.", ge=1)
    update_weights_interval: int = option(1, "Rounds between syncs, in train_async.py.", ge=1)
    check_weight_update_equal: bool = option(False, "Scramble the engines' weights; the first sync must restore them.")
    train_env_vars: dict[str, str] = option({}, "Environment variables for the trainers, as JSON.")
    distributed_timeout_minutes: float = option(10, "Deadline of a collective, and of a call to an engine.", gt=0)

    @property
    def trainer_count(self) -> int:
        return self.actor_num_nodes * self.actor_num_gpus_per_node

    @property
    def engine_count(self) -> int:
        return self.rollout_num_gpus // self.rollout_num_gpus_per_engine


class ParallelConfig(Section):
    """Layout of the trainers (what these leave is data parallelism)"""

    tensor_model_parallel_size: int = option(1, "Trainers that share each matrix.", ge=1)
    sequence_parallel: bool = option(False, "Those also share the tokens between products. Always on with experts.")
    pipeline_model_parallel_size: int = option(1, "Stages that share the layers.", ge=1)
    decoder_first_pipeline_num_layers: int | None = option(None, "Layers of the first stage.", ge=1)
    decoder_last_pipeline_num_layers: int | None = option(None, "Layers of the last stage.", ge=1)
    context_parallel_size: int = option(1, "Trainers that share each sequence.", ge=1)
    expert_model_parallel_size: int = option(1, "Trainers that share the experts of a layer.", ge=1)
    expert_tensor_parallel_size: int = option(
        DERIVED, "Trainers that share each expert. Default: --tensor-model-parallel-size.", ge=1
    )

    @property
    def trainers_per_shard(self) -> int:
        """They read the same samples."""
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size * self.context_parallel_size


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
    use_rope_scaling: bool = option(False, "Llama 3's rotary scaling.")
    rotary_scaling_factor: float | None = option(None, "Factor of that scaling.", gt=0)
    max_position_embeddings: int | None = option(None, "Longest sequence of the model.", ge=1)
    add_qkv_bias: bool = option(False, "The query, key and value projections have biases.")
    qk_layernorm: bool = option(False, "Queries and keys are normalised per head.")
    untie_embeddings_and_output_weights: bool = option(False, "The output layer has a matrix of its own.")
    num_experts: int | None = option(None, "Experts of each layer.", ge=1)
    moe_router_topk: int | None = option(None, "Experts that each token goes to.", ge=1)
    moe_ffn_hidden_size: int | None = option(None, "Width of an expert.", ge=1)


class CheckpointConfig(Section):
    """Checkpoints"""

    hf_checkpoint: str | None = option(None, "A Hugging Face folder or hub name: tokenizer, shape and weights.")
    ref_load: str | None = option(
        None, "Reference and first weights: a torch_dist or Hugging Face folder. Default: --hf-checkpoint."
    )
    load: str | None = option(None, "Resume from this folder if it holds a checkpoint.")
    save: str | None = option(None, "Save checkpoints in this folder. The last round is always saved.")
    save_interval: int | None = option(None, "Rounds between saves.", ge=1)
    save_hf: str | None = option(None, "At each save, also export to this folder. It may contain {rollout_id}.")
    async_save: bool = option(False, "Write checkpoints while the next round generates.")
    ckpt_step: int | None = option(None, "The round of --load to resume after. Default: the latest.", ge=0)
    ref_ckpt_step: int | None = option(None, "The round of --ref-load to read. Default: the latest.", ge=0)
    no_save_optim: bool = option(False, "Save weights only.")
    no_load_optim: bool = option(False, "Resume with a fresh optimizer.")


class DataConfig(Section):
    """Prompts"""

    prompt_data: str | None = option(None, "The prompt file. A suffix @[a:b] selects rows.")
    input_key: str = option("input", "Column of the prompt: a string or a list of messages.")
    label_key: str | None = option(None, "Column of the label.")
    metadata_key: str = option("metadata", "Column of the metadata, if the file has it.")
    tool_key: str = option("tools", "Column of the tool schemas, if the file has it.")
    apply_chat_template: bool = option(False, "Render prompts with the tokenizer's chat template.")
    apply_chat_template_kwargs: dict[str, Any] = option({}, "Arguments of the chat template, as JSON.")
    rollout_shuffle: bool = option(False, "Shuffle the prompts in each epoch.")
    rollout_seed: int = option(42, "Seed of the shuffle.")
    rollout_max_prompt_len: int | None = option(None, "Leave out prompts with more tokens.", ge=1)
    rollout_max_context_len: int | None = option(None, "Most tokens of prompt and response together.", ge=2)


class RolloutConfig(Section):
    """Rollout"""

    num_rollout: int | None = option(None, "Rounds to run.", ge=1)
    num_epoch: int | None = option(None, "Passes over the prompts, if --num-rollout is not given.", ge=1)
    rollout_batch_size: int = option(DERIVED, "Prompts per round. Required.", ge=1)
    n_samples_per_prompt: int = option(1, "Responses per prompt.", ge=1)
    rollout_max_response_len: int | None = option(None, "Most tokens of a response. Default: what fits.", ge=1)
    rollout_temperature: float = option(1.0, "Sampling temperature. The trainer uses it too.", gt=0)
    rollout_top_p: float = option(1.0, "Nucleus sampling.", gt=0, le=1)
    rollout_top_k: int = option(-1, "Top-k sampling; -1 is off.", ge=-1)
    rollout_stop: list[str] | None = option(None, "Strings that end a response.")
    rollout_stop_token_ids: list[int] | None = option(None, "Token ids that end a response.")
    rollout_skip_special_tokens: bool = option(False, "Hide special tokens in the response's text.")
    custom_generate_function_path: str | None = option(None, "async (args, sample, sampling_params) -> Sample.")
    save_debug_rollout_data: str | None = option(None, "Dump each round's samples to this path with {rollout_id}.")
    load_debug_rollout_data: str | None = option(None, "Train on such dumps, with no engine.")

    @property
    def samples_per_round(self) -> int:
        return self.rollout_batch_size * self.n_samples_per_prompt


class RewardConfig(Section):
    """Reward"""

    rm_type: str | None = option(None, "A built-in reward: math.")
    custom_rm_path: str | None = option(None, "async (args, sample, **kwargs) -> reward.")
    reward_key: str | None = option(None, "The entry to use when a reward is a dict.")


class AlgorithmConfig(Section):
    """Algorithm"""

    advantage_estimator: Literal["grpo"] = option("grpo", "How rewards become advantages.")
    rewards_normalization: bool = option(
        True, "Do not subtract a group's mean reward.", flag="--disable-rewards-normalization"
    )
    grpo_std_normalization: bool = option(
        True, "Do not divide by a group's standard deviation.", flag="--disable-grpo-std-normalization"
    )
    eps_clip: float = option(0.2, "The ratio is clipped below at 1 minus this.", ge=0)
    eps_clip_high: float = option(DERIVED, "The ratio is clipped above at 1 plus this. Default: --eps-clip.", ge=0)
    use_kl_loss: bool = option(False, "Keep a reference model, and add the KL from it to the loss.")
    kl_loss_coef: float = option(0.0, "Weight of that term.", ge=0)
    kl_loss_type: Literal["k1", "k2", "k3", "low_var_kl"] = option("k1", "Estimator of that term.")
    entropy_coef: float = option(0.0, "Weight of the entropy bonus.")
    calculate_per_token_loss: bool = option(False, "Average the loss over tokens, not over responses.")


class OptimizerConfig(Section):
    """Optimizer (AdamW)"""

    lr: float = option(1e-6, "Learning rate.", ge=0)
    min_lr: float = option(0.0, "Learning rate at the end of the decay.", ge=0)
    lr_decay_style: Literal["constant", "linear", "cosine"] = option("linear", "Shape of the decay.")
    lr_decay_iters: int | None = option(None, "Step at which the decay ends. Default: the last.", ge=1)
    lr_warmup_iters: int = option(0, "Steps of linear warm-up.", ge=0)
    lr_warmup_fraction: float | None = option(None, "The same, as a share of --lr-decay-iters.", ge=0, lt=1)
    weight_decay: float = option(0.01, "Decoupled decay. Biases and norms have none.", ge=0)
    clip_grad: float = option(1.0, "Largest gradient norm; 0 is off.", ge=0)
    adam_beta1: float = option(0.9, "Decay of the first moment.", ge=0, lt=1)
    adam_beta2: float = option(0.999, "Decay of the second moment.", ge=0, lt=1)
    adam_eps: float = option(1e-8, "Added to the denominator.", gt=0)
    optimizer_cpu_offload: bool = option(False, "Keep the optimizer's state on the host, and stream it.")
    use_precision_aware_optimizer: bool = option(False, "Allow the next two flags.")
    exp_avg_dtype: Literal["fp32", "bf16"] = option("fp32", "How the first moment is stored.")
    exp_avg_sq_dtype: Literal["fp32", "bf16"] = option("fp32", "How the second moment is stored.")


class TrainingConfig(Section):
    """Training step"""

    global_batch_size: int = option(DERIVED, "Responses per optimizer step. Default: a whole round.", ge=1)
    num_steps_per_rollout: int = option(DERIVED, "Optimizer steps per round; sets --global-batch-size.", ge=1)
    use_dynamic_batch_size: bool = option(False, "Fill micro-batches up to --max-tokens-per-gpu.")
    max_tokens_per_gpu: int | None = option(None, "Tokens of a micro-batch. A longer sample goes alone.", ge=1)
    micro_batch_size: int = option(1, "Samples of a micro-batch, without --use-dynamic-batch-size.", ge=1)
    balance_data: bool = option(False, "Even out the work of the trainers.")
    recompute_granularity: Literal["full"] | None = option(None, "Recompute activations in the backward pass.")
    recompute_method: Literal["uniform", "block"] = option(
        "uniform", "uniform: all layers, in runs of --recompute-num-layers. block: only that many layers."
    )
    recompute_num_layers: int = option(1, "See --recompute-method.", ge=1)
    use_rollout_routing_replay: bool = option(False, "Send each token to the experts that the engine chose for it.")
    log_probs_chunk_size: int = option(-1, "Tokens whose logits exist at once; -1 means 1,024.", ge=-1)
    fp32: bool = option(DERIVED, "Train and generate in float32. Default: only without a GPU.")
    bf16: bool = option(DERIVED, "Train and generate in bfloat16, with float32 gradients and master weights.")
    seed: int = option(1234, "Seed of trainers and engines.", ge=0)
    custom_megatron_init_path: str | None = option(None, "(args), called once in each trainer.")
    custom_megatron_before_train_step_hook_path: str | None = option(
        None, "(args, rollout_id, step_id, model, optimizer, opt_param_scheduler), called before each step."
    )

    @property
    def dtype(self) -> str:
        return "float32" if self.fp32 else "bfloat16"

    @property
    def logit_chunk_tokens(self) -> int:
        return self.log_probs_chunk_size if self.log_probs_chunk_size > 0 else 1024


class EngineConfig(Section):
    """Engines (any option --x of SGLang's server is also accepted as --sglang-x)"""

    rollout_engine: Literal["sglang", "embedded"] = option(DERIVED, "Default: sglang with a GPU, else embedded.")
    sglang_server_concurrency: int = option(512, "Most requests in flight to one engine.", ge=1)
    sglang_mem_fraction_static: float | None = option(
        None, "Share of the card for weights and KV cache. Default: the plan sizes the cache.", gt=0, lt=1
    )
    sglang_max_total_tokens: int | None = option(None, "Tokens of the KV cache. Default: from the plan.", ge=1)
    sglang_max_running_requests: int | None = option(None, "Largest batch. Default: a round's share.", ge=1)
    sglang_speculative_algorithm: Literal["EAGLE3"] | None = option(None, "Speculate with a draft model.")
    sglang_speculative_draft_model_path: str | None = option(None, "The draft: a folder or a hub name.")
    sglang_speculative_num_steps: int = option(3, "Depth of a draft.", ge=1)
    sglang_speculative_eagle_topk: int = option(1, "Branches at each depth.", ge=1)
    sglang_speculative_num_draft_tokens: int = option(DERIVED, "Tokens verified at once. Default: depth + 1.", ge=2)


class RouterConfig(Section):
    """Router, for several engines (any option --x of sglang-router is also accepted as --router-x)"""

    sglang_router_ip: str | None = option(None, "Use the router at this address. Default: start one.")
    sglang_router_port: int | None = option(None, "The router's port. Default: a free one.", ge=1, le=65535)
    sglang_router_request_timeout_secs: int = option(14400, "Deadline of a request in the router.", ge=1)


class FaultConfig(Section):
    """Fault tolerance"""

    use_fault_tolerance: bool = option(False, "Replace an engine that dies or hangs, and redo its requests.")
    rollout_health_check_interval: float = option(30, "Seconds between probes of an engine.", gt=0)
    rollout_health_check_timeout: float = option(30, "Seconds after which a probe counts as failed.", gt=0)
    rollout_health_check_first_wait: float = option(0, "Seconds from the start of generation to the first probe.", ge=0)


class MemoryConfig(Section):
    """Memory"""

    max_gpu_memory_gib: float | None = option(None, "Limit for each card. Default: what is there.", gt=0)
    max_host_memory_gib: float | None = option(None, "Limit for each node. Default: what is there.", gt=0)
    memory_guard: Literal["error", "warn", "off"] = option("error", "What a verdict of the guard does.")


class RunConfig(Section):
    """Run"""

    run_dir: str | None = option(None, "Folder for config, metrics and logs. Default: a new one under runs/.")
    show_samples: int = option(0, "Print this many answers of the first round and of the last.", ge=0)
    dry_run: bool = option(False, "Check the flags, print them as JSON, and stop.")


class Config(Section):
    cluster: ClusterConfig
    parallel: ParallelConfig
    model: ModelConfig
    checkpoint: CheckpointConfig
    data: DataConfig
    rollout: RolloutConfig
    reward: RewardConfig
    algorithm: AlgorithmConfig
    optimizer: OptimizerConfig
    training: TrainingConfig
    engine: EngineConfig
    router: RouterConfig
    faults: FaultConfig
    memory: MemoryConfig
    run: RunConfig

    device: Literal["cuda", "cpu"]
    is_async: bool  # the next rollout overlaps training
    # Options for SGLang that no section declares: `{"attention_backend": ["triton"]}`.
    sglang_options: dict[str, list[str]]
    router_options: dict[str, list[str]]
    # Flags that change nothing here (see `support.py`), kept because plugins may read them.
    inert: dict[str, Any]
    notices: tuple[str, ...]

    @property
    def data_parallel_size(self) -> int:
        return self.cluster.trainer_count // self.parallel.trainers_per_shard

    def flat(self) -> Namespace:
        """A fresh, mutable `args` for plugins."""
        values: dict[str, Any] = dict(self.inert)
        for name in SECTIONS:
            values |= getattr(self, name).model_dump()
        for prefix, options in ("sglang", self.sglang_options), ("router", self.router_options):
            for name, words in options.items():
                parsed = [parse_word(word) for word in words] or [True]
                values[f"{prefix}_{name}"] = parsed[0] if len(parsed) == 1 else parsed
        return Namespace(**values)

    def updated(self, **values: Any) -> "Config":
        """A copy in which the named options have these values. Nothing is derived again."""
        sections: dict[str, Section] = {}
        for name, value in values.items():
            owner = SECTION_OF[name]
            sections[owner] = sections.get(owner, getattr(self, owner)).model_copy(update={name: value})
        return self.model_copy(update=sections)


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
SECTION_OF = {field: name for name, section in SECTIONS.items() for field in section.model_fields}


def parse_word(word: str) -> int | float | str:
    for kind in (int, float):
        try:
            return kind(word)
        except ValueError:
            continue
    return word
