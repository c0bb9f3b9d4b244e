"""Options for where a job runs."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic import PrivateAttr

from slime.config.section import DERIVED, Section, option
from slime.core.units import MIB


@dataclass(frozen=True)
class ServerGroup:
    """Engines that are all alike: a group of --sglang-config, or one external engine."""

    model: str
    num_gpus: int
    gpus_per_engine: int = 1
    frozen_path: str | None = None  # the folder or hub name of a model that is not the policy
    is_placeholder: bool = False  # its GPUs stay idle
    engine_values: dict[str, Any] = field(default_factory=dict)  # for `EngineConfig`
    sglang_options: dict[str, list[str]] = field(default_factory=dict)
    address: str | None = None  # host:port, if it is external
    is_stock: bool = False  # external, and without slime's weight loader

    @property
    def engine_count(self) -> int:
        return 0 if self.is_placeholder else self.num_gpus // self.gpus_per_engine


class ClusterConfig(Section):
    """Cluster"""

    actor_num_nodes: int = option(1, "Nodes that train.", ge=1)
    actor_num_gpus_per_node: int = option(
        DERIVED, "Training ranks per node. Default: this machine's GPUs, up to 8; without a GPU, 1 process.", ge=1
    )
    colocate: bool = option(False, "Rollout and training take turns on the same GPUs.")
    rollout_num_gpus: int = option(
        DERIVED, "GPUs of all engines. Default: those of training if colocated; without a GPU, 1 engine's.", ge=0
    )
    rollout_num_gpus_per_engine: int = option(1, "An engine's ranks. Beyond one node, it takes whole nodes.", ge=1)
    num_gpus_per_node: int = option(
        DERIVED, "Engines with GPUs of their own fill each node up to this many. Default: this machine's.", ge=1
    )
    sglang_config: str | None = option(None, "A YAML file of models, frozen ones too, and their groups of engines.")
    rollout_external_engine_addrs: list[str] = option([], "Use the running engines at HOST:PORT ..., and start none.")
    offload: bool = option(False, "Both --offload-train and --offload-rollout.")
    offload_train: bool = option(DERIVED, "Offload the trainer during rollout. Default: on with --colocate.")
    offload_rollout: bool = option(DERIVED, "Offload the engines during training. Default: on with --colocate.")
    rollout_data_transport: str = option(
        "object-store", "How batches reach the training ranks: object-store, nixl, or the dotted path of a class."
    )
    update_weight_transport: Literal["nccl", "disk"] = option(
        "nccl", "How weights reach the engines: by NCCL, or CUDA IPC if colocated; or through files."
    )
    update_weight_disk_dir: str | None = option(None, "The folder for a sync through files, shared by all nodes.")
    update_weight_disk_keep_files: bool = option(False, "Keep each version's files once the engines have read them.")
    custom_update_weight_post_write_path: str | bool | None = option(
        None, "(args, version_dir, rollout_engines), called on each training rank before the engines read the files."
    )
    update_weight_buffer_size: int = option(512 * MIB, "Bytes of a weight sync's staging buffer.", ge=1)
    update_weights_interval: int = option(1, "Rounds between syncs, where generation overlaps training.", ge=1)
    check_weight_update_equal: bool = option(False, "Poison the engines' weights; the first sync must restore them.")
    train_env_vars: dict[str, str] = option({}, "Environment variables for the training ranks, as JSON.")
    distributed_timeout_minutes: float = option(10, "Deadline of a collective, and of a call to an engine.", gt=0)

    _groups: tuple[ServerGroup, ...] = PrivateAttr(())
    _current: int = PrivateAttr(0)

    def with_groups(self, groups: Sequence[ServerGroup], current: int = 0) -> "ClusterConfig":
        """Return a copy that has these groups, and describes the engines of the one numbered `current`."""
        copied = self.model_copy()
        copied._groups, copied._current = tuple(groups), current
        return copied

    @property
    def has_groups(self) -> bool:
        return bool(self._groups)

    @property
    def groups(self) -> tuple[ServerGroup, ...]:
        """All groups of engines, the policy's first. Without a file or addresses, the flags make one."""
        return self._groups or (ServerGroup("default", self.rollout_num_gpus, self.rollout_num_gpus_per_engine),)

    @property
    def group(self) -> ServerGroup:
        """The group that the options for engines describe."""
        return self.groups[self._current]

    @property
    def is_external(self) -> bool:
        return bool(self.rollout_external_engine_addrs) and self.rollout_num_gpus != 0

    @property
    def trainer_count(self) -> int:
        return self.actor_num_nodes * self.actor_num_gpus_per_node

    @property
    def engine_count(self) -> int:
        """The number of engines that serve the model of `group`."""
        return sum(group.engine_count for group in self.groups if group.model == self.group.model)

    @property
    def syncs_through_files(self) -> bool:
        return self.update_weight_transport == "disk"

    @property
    def engine_gpus_per_node(self) -> int:
        """The number of GPUs up to which engines fill a node."""
        return self.actor_num_gpus_per_node if self.colocate else self.num_gpus_per_node

    @property
    def nodes_per_engine(self) -> int:
        return -(-self.rollout_num_gpus_per_engine // self.engine_gpus_per_node)


class ParallelConfig(Section):
    """Parallelism of training (the remaining ranks are data-parallel)"""

    tensor_model_parallel_size: int = option(1, "Tensor parallelism (TP): ranks that shard each matrix.", ge=1)
    sequence_parallel: bool = option(False, "Shard activations by token among the TP ranks. Always on with MoE.")
    pipeline_model_parallel_size: int = option(1, "Pipeline parallelism (PP): stages of layers.", ge=1)
    decoder_first_pipeline_num_layers: int | None = option(None, "Layers of the first stage.", ge=1)
    decoder_last_pipeline_num_layers: int | None = option(None, "Layers of the last stage.", ge=1)
    context_parallel_size: int = option(1, "Context parallelism (CP): ranks that shard each sequence.", ge=1)
    expert_model_parallel_size: int = option(1, "Expert parallelism (EP): ranks that divide a layer's experts.", ge=1)
    expert_tensor_parallel_size: int = option(
        DERIVED, "Ranks that shard each expert's matrices. Default: --tensor-model-parallel-size.", ge=1
    )

    @property
    def trainers_per_shard(self) -> int:
        """The model-parallel size: the number of ranks that read the same samples."""
        return self.tensor_model_parallel_size * self.pipeline_model_parallel_size * self.context_parallel_size


class EngineConfig(Section):
    """Engines (any option --x of SGLang's server is also accepted as --sglang-x)"""

    rollout_engine: Literal["sglang", "embedded"] = option(DERIVED, "Default: sglang with a GPU, else embedded.")
    sglang_server_concurrency: int = option(512, "Most requests in flight to one engine.", ge=1)
    sglang_mem_fraction_static: float | None = option(
        None, "Fraction of the GPU for weights and KV cache. Default: the plan sizes the cache.", gt=0, lt=1
    )
    sglang_max_total_tokens: int | None = option(None, "Tokens of the KV cache. Default: from the plan.", ge=1)
    sglang_max_running_requests: int | None = option(None, "Largest batch. Default: a round's share.", ge=1)
    sglang_enable_dp_attention: bool = option(False, "Split an engine's ranks into groups with their own KV caches.")
    sglang_dp_size: int = option(1, "Groups of DP attention in an engine.", ge=1)
    sglang_enable_dp_lm_head: bool = option(False, "Give each group of DP attention its own copy of the LM head.")
    sglang_ep_size: int = option(1, "Expert parallelism (EP): an engine's ranks that divide a layer's experts.", ge=1)
    sglang_moe_dense_tp_size: int | None = option(
        None, "With 1, each rank of an engine has the whole MLP of a MoE model's dense layers.", ge=1
    )
    sglang_speculative_algorithm: Literal["EAGLE3", "EAGLE", "NGRAM"] | None = option(
        None, "Speculate with an Eagle3 draft, with the model's own MTP layer, or with n-grams of earlier text."
    )
    sglang_speculative_draft_model_path: str | None = option(None, "The draft: a folder or a hub name.")
    sglang_speculative_num_steps: int = option(3, "Depth of a draft.", ge=1)
    sglang_speculative_eagle_topk: int = option(1, "Branches at each depth.", ge=1)
    sglang_speculative_num_draft_tokens: int = option(DERIVED, "Tokens verified at once. Default: depth + 1.", ge=2)
    speculative_max_batch_size: int | None = option(
        None, "An engine drafts only while it runs at most this many requests. Default: always.", ge=1
    )


class RouterConfig(Section):
    """Router, for several engines (any option --x of sglang-router is also accepted as --router-x)"""

    sglang_router_ip: str | None = option(None, "Use the router at this address. Default: start one.")
    sglang_router_port: int | None = option(None, "The router's port. Default: a free one.", ge=1, le=65535)
    sglang_router_request_timeout_secs: int = option(14400, "Deadline of a request in the router.", ge=1)


class FaultConfig(Section):
    """Fault tolerance"""

    use_fault_tolerance: bool = option(
        False, "Replace an engine that dies or hangs; after any other process, resume from --save."
    )
    max_restarts: int = option(3, "How often the run resumes by itself.", ge=0)
    hang_timeout: float | None = option(
        None, "Seconds without progress after which a process is killed. Default: --distributed-timeout-minutes.", gt=0
    )
    preemption_grace_seconds: float = option(300, "Seconds from a signal to finish training the round and save.", ge=0)
    rollout_health_check_interval: float = option(30, "Seconds between probes of an engine.", gt=0)
    rollout_health_check_timeout: float = option(30, "Seconds after which a probe counts as failed.", gt=0)
    rollout_health_check_first_wait: float = option(0, "Seconds from the start of generation to the first probe.", ge=0)
    on_sample_error: Literal["stop", "retry", "drop"] = option(
        "stop", "When a reward or generate function fails: end the run, call it again, or leave the sample out."
    )
    sample_timeout: float | None = option(
        None, "Seconds for one such call. Default: none under stop, else half of --distributed-timeout-minutes.", gt=0
    )
    max_sample_retries: int | None = option(None, "Retries of one call. Default: 3 under retry, 0 under drop.", ge=0)
    max_dropped_ratio: float = option(0.5, "End the run if more of a round's samples are dropped.", ge=0, lt=1)


class MemoryConfig(Section):
    """Memory"""

    max_gpu_memory_gib: float | None = option(None, "Limit for each GPU. Default: all of its memory.", gt=0)
    max_host_memory_gib: float | None = option(None, "Limit for each node. Default: all of its memory.", gt=0)
    auto_layout: bool = option(False, "Take the first layout of `slime plan --search`. Flags that are given stay.")
    memory_guard: Literal["error", "warn", "off"] = option("error", "What the memory guard does on a violation.")
