"""Everything large that a job holds: whose it is, where it lies, and in which phases."""

from collections.abc import Iterator
from dataclasses import dataclass

from slime.config import Config, ModelShape
from slime.config.draft_shape import DraftShape
from slime.core.units import GIB
from slime.memory import sizes
from slime.memory.sizes import ITEM_BYTES, Placement

PHASES = ("generate", "reference", "train", "sync")
CARD, ENGINE_CARD, HOST = "card", "engine card", "host"
_AWAKE = ("reference", "train", "sync")

# What a process takes before it holds anything of the job. docs/memory.md says where these were measured.
_TRAINER_CONTEXT = 0.75 * GIB
_NCCL_BUFFERS = 1.0 * GIB
_ENGINE_CONTEXT = 1.1 * GIB
_PROCESS_BYTES = {
    "cuda": {"trainer": 1.25 * GIB, "sglang": 3.5 * GIB, "others": 1.2 * GIB},
    "cpu": {"trainer": 0.4 * GIB, "sglang": 1.5 * GIB, "embedded": 0.3 * GIB, "others": 0.85 * GIB},
}
_CHECKPOINT_BUFFERS = 0.4 * GIB
_PREFILL_TOKENS = 8192  # SGLang's chunk on cards of this class
_FRAGMENTATION = 1.15


@dataclass(frozen=True)
class Holding:
    owner: str
    name: str
    place: str
    nbytes: int  # on one card, or on one node
    phases: tuple[str, ...] = PHASES


@dataclass(frozen=True)
class Workload:
    config: Config
    shape: ModelShape
    draft: DraftShape | None
    prompt_tokens: int  # of the longest prompt

    @property
    def on_gpu(self) -> bool:
        return self.config.device == "cuda"

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.config.training.dtype]

    @property
    def engines_release(self) -> bool:
        """SGLang on a CPU answers a release, but frees nothing."""
        cluster, embedded = self.config.cluster, self.config.engine.rollout_engine == "embedded"
        return cluster.offload_rollout and cluster.rollout_num_gpus > 0 and (self.on_gpu or embedded)

    @property
    def sample_tokens(self) -> int:
        context = sizes.context_length(self.config, self.shape)
        return min(context, self.prompt_tokens + (self.config.rollout.rollout_max_response_len or context))

    @property
    def micro_batch_tokens(self) -> int:
        training = self.config.training
        if not training.max_tokens_per_gpu:
            return training.micro_batch_size * self.sample_tokens
        share = -(-training.global_batch_size // self.config.cluster.trainer_count)
        return min(max(training.max_tokens_per_gpu, self.sample_tokens), share * self.sample_tokens)

    @property
    def running_requests(self) -> int:
        """Of one engine. Groups are dealt out whole."""
        config = self.config
        groups = -(-config.rollout.rollout_batch_size // max(config.cluster.rollout_num_gpus, 1))
        share = min(groups * config.rollout.n_samples_per_prompt, config.engine.sglang_server_concurrency)
        return config.engine.sglang_max_running_requests or share

    @property
    def engine_weight_bytes(self) -> int:
        return self.shape.parameter_count * self.item_bytes

    @property
    def draft_bytes(self) -> int:
        """SGLang gives a draft an embedding before it shares the target's, and that room is never returned."""
        embedding = self.shape.vocab_size * self.shape.hidden_size * self.on_gpu
        return (self.draft.parameter_count + embedding) * self.item_bytes if self.draft else 0

    @property
    def kv_token_bytes(self) -> int:
        width = self.shape.num_layers * self.shape.kv_width + (self.draft.kv_width if self.draft else 0)
        return 2 * width * self.item_bytes


def holdings(workload: Workload, placement: Placement, kv_tokens: int) -> list[Holding]:
    batch_bytes = workload.config.rollout.samples_per_round * workload.sample_tokens * sizes.HOST_BYTES_PER_TOKEN
    return [
        *_trainer(workload, placement),
        *(_engine(workload, kv_tokens) if workload.config.cluster.rollout_num_gpus else ()),
        Holding("rollout manager", "samples", HOST, batch_bytes),
        Holding("rollout manager", "process, and Ray's", HOST, int(_PROCESS_BYTES[workload.config.device]["others"])),
    ]


def _trainer(workload: Workload, placement: Placement) -> Iterator[Holding]:
    config, cluster, length = workload.config, workload.config.cluster, sizes.flat_length(workload.shape)
    weight_bytes, share = length * workload.item_bytes, sizes.share_length(workload.shape, cluster.trainer_count)
    state_item_bytes = sum(ITEM_BYTES[dtype] for dtype in sizes.optimizer_dtypes(config).values())

    def on_host(name: str, nbytes: float, phases: tuple[str, ...] = PHASES) -> Holding:
        return Holding("trainer", name, HOST, int(nbytes) * cluster.actor_num_gpus_per_node, phases)

    def on_device(name: str, nbytes: float, phases: tuple[str, ...] = PHASES) -> Holding:
        return Holding("trainer", name, CARD, int(nbytes), phases) if workload.on_gpu else on_host(name, nbytes, phases)

    yield on_device("weights", weight_bytes, _AWAKE if placement.weights_sleep_on_host else PHASES)
    if placement.weights_sleep_on_host:
        yield on_host("weights asleep", share * workload.item_bytes)
    yield on_device("gradients", 4 * length, ("train",) if cluster.offload_train else PHASES)
    yield (on_host if placement.optimizer_on_host else on_device)("optimizer", share * state_item_bytes)
    if config.algorithm.use_kl_loss:
        if placement.reference_on_host:
            yield Holding("trainer", "reference", HOST, weight_bytes)
        if workload.on_gpu:
            yield on_device("reference", weight_bytes, ("reference",) if placement.reference_on_host else PHASES)
    slots = sizes.OPTIMIZER_SLOTS * state_item_bytes * placement.optimizer_on_host
    step_bytes = min(share, sizes.OPTIMIZER_PIECE) * (slots + 12 * config.training.bf16)
    yield on_device("activations", _activation_bytes(workload, backward=True) + step_bytes, ("train",))
    yield on_device("activations", _activation_bytes(workload, backward=False), ("reference",))
    if cluster.rollout_num_gpus:
        staging = on_device if cluster.colocate else on_host
        yield staging("sync staging", min(cluster.update_weight_buffer_size, weight_bytes))
    if workload.on_gpu:
        shard_tokens = config.rollout.samples_per_round * workload.sample_tokens / cluster.trainer_count
        yield on_device("batch", shard_tokens * sizes.CARD_BYTES_PER_TOKEN)
        yield on_device("CUDA context", _TRAINER_CONTEXT + _NCCL_BUFFERS * (cluster.trainer_count > 1))
    if config.checkpoint.save:
        yield on_host("checkpoint buffers", min(_CHECKPOINT_BUFFERS, weight_bytes), ("train",))
    yield on_host("process", _PROCESS_BYTES[config.device]["trainer"])


def _activation_bytes(workload: Workload, backward: bool) -> float:
    shape, training, tokens = workload.shape, workload.config.training, workload.micro_batch_tokens
    hidden, ffn, query, key_value = shape.hidden_size, shape.ffn_hidden_size, shape.query_width, shape.kv_width
    layer = tokens * workload.item_bytes * (4 * hidden + 4 * query + 5 * key_value + 4 * ffn)
    responses = tokens * (1 - workload.prompt_tokens / workload.sample_tokens)
    logits = 8 * min(training.logit_chunk_tokens, responses) * shape.vocab_size
    if not backward:
        return _FRAGMENTATION * (layer + logits)
    kept, inputs, again = shape.num_layers, 0, 0
    if training.recompute_granularity and training.recompute_method == "uniform":
        kept, inputs, again = 0, shape.num_layers // training.recompute_num_layers, training.recompute_num_layers
    elif training.recompute_granularity:
        inputs = min(training.recompute_num_layers, shape.num_layers)
        kept, again = shape.num_layers - inputs, 1
    # The gradients that flow through one layer, and those of its largest matrix before they are accumulated.
    flowing = workload.item_bytes * (3 * tokens * ffn + 2 * hidden * ffn)
    stored = kept * layer + (inputs + 3) * tokens * hidden * workload.item_bytes
    return stored + _FRAGMENTATION * (again * layer + flowing + logits)


def _engine(workload: Workload, kv_tokens: int) -> Iterator[Holding]:
    config, cluster = workload.config, workload.config.cluster
    per_node = min(cluster.rollout_num_gpus, cluster.actor_num_gpus_per_node if cluster.colocate else 1 << 30)
    serving, loaded = (("generate",), ("generate", "sync")) if workload.engines_release else (PHASES, PHASES)

    def on_host(name: str, nbytes: float, phases: tuple[str, ...] = PHASES) -> Holding:
        return Holding("engine", name, HOST, int(nbytes) * per_node, phases)

    def on_device(name: str, nbytes: float, phases: tuple[str, ...] = PHASES) -> Holding:
        place = CARD if cluster.colocate else ENGINE_CARD
        return Holding("engine", name, place, int(nbytes), phases) if workload.on_gpu else on_host(name, nbytes, phases)

    yield on_device("weights", workload.engine_weight_bytes, loaded)
    yield on_device("KV cache", kv_tokens * workload.kv_token_bytes, serving)
    yield on_device("activations", _engine_work_bytes(workload), serving)
    if workload.draft:
        yield on_device("draft", workload.draft_bytes, loaded if workload.on_gpu else PHASES)
        if workload.on_gpu and workload.engines_release:
            yield on_host("draft asleep", workload.draft_bytes)
    if workload.on_gpu:
        yield on_device("CUDA context", _ENGINE_CONTEXT)
    yield on_host("process", _PROCESS_BYTES[config.device][config.engine.rollout_engine])


def _engine_work_bytes(workload: Workload) -> float:
    """A prefill, and the logits of a decode step in the several copies that graphs and sampling keep."""
    shape, requests = workload.shape, workload.running_requests
    prefill_tokens = min(_PREFILL_TOKENS, requests * workload.prompt_tokens)
    prefill = (
        prefill_tokens
        * workload.item_bytes
        * (3 * shape.ffn_hidden_size + (4 + 6 * bool(workload.draft)) * shape.hidden_size)
    )
    rows = requests * (workload.config.engine.sglang_speculative_num_draft_tokens if workload.draft else 1)
    return _FRAGMENTATION * (prefill + 6 * 4 * rows * shape.vocab_size)
