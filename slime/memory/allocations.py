"""Lists a job's large allocations: whose each is, where it lies, and in which phases."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from slime.config.layout import ModelShard, engine_places
from slime.core.units import GIB, MIB
from slime.layers.block import WEIGHT_ALIGNMENT
from slime.layers.lora import MERGED_AT_ONCE
from slime.memory import sizes
from slime.memory.activations import (
    attention_table_bytes,
    draft_batch_bytes,
    draft_step_bytes,
    engine_activation_bytes,
    graph_pool_bytes,
    trainer_activation_bytes,
)
from slime.memory.sizes import Placement
from slime.memory.workload import Workload
from slime.models.fp8 import quantized_copy_bytes
from slime.models.layout import model_shard, stage_layers

PHASES = ("generate", "reference", "train", "sync")
GPU, ENGINE_GPU, HOST = "card", "engine card", "host"  # as plan.json spells them
_AWAKE = ("reference", "train", "sync")

# What a process takes before it holds anything of the job. docs/memory.md says where these were measured.
_TRAINER_CONTEXT = 0.75 * GIB
_NCCL_BUFFERS = 1.0 * GIB  # for each group of an engine
_TRAINER_NCCL_BUFFERS, _MOST_TRAINER_NCCL_BUFFERS = 2.0 * GIB, 9.0 * GIB  # for each group, and for all
_ENGINE_CONTEXT = 1.1 * GIB
_SPECULATION_BUFFERS = 4 * MIB  # for each request of the largest CUDA graph
_PROCESS_BYTES = {
    "cuda": {"trainer": 1.25 * GIB, "sglang": 3.5 * GIB, "others": 1.2 * GIB},
    "cpu": {"trainer": 0.4 * GIB, "sglang": 1.5 * GIB, "embedded": 0.3 * GIB, "others": 0.85 * GIB},
}
_CHECKPOINT_BUFFERS = 0.4 * GIB
_IMAGE_PIXEL_BYTES = 8  # 4 in Pillow, and up to 4 as a PNG in base64
_IMAGE_CACHE = 100 * MIB  # of SGLang, for the tower's outputs


@dataclass(frozen=True)
class Allocation:
    owner: str
    name: str
    place: str
    nbytes: int  # on one GPU, or on one node
    phases: tuple[str, ...] = PHASES


def allocations(workload: Workload, placement: Placement, kv_tokens: int) -> list[Allocation]:
    engines, workload = workload, workload.job
    batch_bytes = workload.held_sample_tokens * workload.host_token_bytes
    found: list[Allocation] = []
    if not workload.config.rollout.debug_rollout_only:
        found += _trainer(workload, placement)
    if workload.config.cluster.rollout_num_gpus and not workload.config.cluster.is_external:
        found += _engine(engines, kv_tokens)
    if workload.prompt_set_bytes:
        found.append(Allocation("rollout manager", "prompts", HOST, workload.prompt_set_bytes))
    if workload.pixel_bytes:
        found.append(Allocation("rollout manager", "images", HOST, _manager_image_bytes(workload)))
    if workload.queue_bytes:
        found.append(Allocation("rollout manager", "queue", HOST, workload.queue_bytes))
    return [
        *found,
        Allocation("rollout manager", "samples", HOST, batch_bytes),
        Allocation(
            "rollout manager", "process, and Ray's", HOST, int(_PROCESS_BYTES[workload.config.device]["others"])
        ),
    ]


def _manager_image_bytes(workload: Workload) -> int:
    """Count the images of all rounds that exist at once: decoded, as PNG text, as patches, and those in transit."""
    config, tower = workload.config, workload.spec.tower
    assert tower
    decoded = workload.round_patches * tower.patch_shape[-1] ** 2 * _IMAGE_PIXEL_BYTES
    rounds = 1 + config.is_async if config.rollout.max_staleness is None else config.rollout.max_staleness + 4
    return rounds * (decoded + workload.pixel_bytes) + (1 + config.is_async) * workload.pixel_bytes


def _trainer(workload: Workload, placement: Placement) -> Iterator[Allocation]:
    """Yield the rank's allocations: on the GPU of the heaviest pipeline stage, and on a node of such ranks."""
    shared_reference = _shared_length(workload, workload.spec.count_elements) if placement.reference_on_host else 0
    stages = [list(_stage(workload, placement, stage, shared_reference)) for stage in _distinct_stages(workload)]
    for on_host in False, True:
        kinds = ([item for item in stage if (item.place == HOST) == on_host] for stage in stages)
        yield from max(kinds, key=lambda items: sum(item.nbytes for item in items if "train" in item.phases))


def _distinct_stages(workload: Workload) -> list[int]:
    """List the stages that may be the heaviest. Of middle ones with the same layers, the first holds most in flight."""
    spec = workload.spec
    ranges = stage_layers(workload.config.parallel, spec)
    middle: dict[object, int] = {}
    for stage, layers in enumerate(ranges[1:-1], 1):
        middle.setdefault((*spec.runs(layers), spec.count_trained(ModelShard(layers))), stage)
    return sorted({0, *middle.values(), len(ranges) - 1})


def _stage(workload: Workload, placement: Placement, stage: int, shared_reference: int) -> Iterator[Allocation]:
    config, cluster, parallel = workload.config, workload.config.cluster, workload.config.parallel
    stage_ranks = cluster.trainer_count // parallel.pipeline_model_parallel_size
    shard = model_shard(config, workload.spec, stage * stage_ranks)
    size = sizes.trainer_size(config, workload.spec, shard)
    weight_bytes, shard_size = size.length * workload.item_bytes, size.shard_size
    model_bytes = sum(workload.spec.count_elements(shard, WEIGHT_ALIGNMENT)) * workload.item_bytes
    state_item_bytes = sizes.state_item_bytes(config)

    def on_host(name: str, nbytes: float, phases: tuple[str, ...] = PHASES) -> Allocation:
        return Allocation("trainer", name, HOST, int(nbytes) * cluster.actor_num_gpus_per_node, phases)

    def on_device(name: str, nbytes: float, phases: tuple[str, ...] = PHASES) -> Allocation:
        return (
            Allocation("trainer", name, GPU, int(nbytes), phases) if workload.on_gpu else on_host(name, nbytes, phases)
        )

    learners = {"": size}
    if config.algorithm.has_critic:
        learners["critic's "] = sizes.trainer_size(config, workload.spec.as_critic(), shard)
    for whose, own in learners.items():
        awake = _AWAKE if placement.weights_sleep_on_host else PHASES
        yield on_device(f"{whose}weights", own.length * workload.item_bytes, awake)
        if placement.weights_sleep_on_host:
            yield on_host(f"{whose}weights asleep", own.shard_size * workload.item_bytes)
        yield (on_host if placement.optimizer_on_host else on_device)(
            f"{whose}optimizer", own.shard_size * state_item_bytes
        )
        if placement.deferred_share:
            length, capacity = sizes.deferred_lengths(
                config.for_critic() if whose else config, placement, own.shard_size
            )
            yield on_host(f"{whose}deferred step", 4 * length + 6 * capacity)
    if placement.deferred_share:
        # A piece's state, gradient, masters, values and selection; float32 moments; what plain torch adds.
        item_bytes = 32 + 8 * (state_item_bytes < 10) + 24 * (not (workload.on_gpu and config.training.fused_kernels))
        piece_bytes = min(shard_size, sizes.OPTIMIZER_PIECE) * item_bytes
        yield on_device("selection", placement.selection_gpu_bytes + sizes.OPTIMIZER_SLOTS * piece_bytes, ("train",))
        if config.checkpoint.save:  # a save completes the step
            yield on_device("selection", piece_bytes, ("generate", "sync"))
    frozen = {"": workload.spec}
    if config.algorithm.has_critic and not workload.spec.lora:  # else both have one base
        frozen["critic's "] = workload.spec.as_critic()
    for whose, spec in frozen.items():
        if spec.frozen_names:
            phases = ("reference", "train") if placement.weights_sleep_on_host else PHASES
            length = sum(spec.count_frozen(shard, WEIGHT_ALIGNMENT))
            yield on_device(f"{whose}frozen weights", length * workload.item_bytes, phases)
            if placement.weights_sleep_on_host:
                nbytes = _shared_length(workload, spec.count_frozen) * workload.item_bytes
                yield Allocation("trainer", f"{whose}frozen weights asleep", HOST, nbytes)
    if workload.spec.lora and config.algorithm.has_reference and config.algorithm.ref_update_interval:
        yield on_device("reference's adapters", weight_bytes)
    yield on_device("gradients", 4 * size.length, ("train",) if sizes.drops_gradients(config) else PHASES)
    for index, name in enumerate(config.copied_models):
        if placement.reference_on_host:
            yield Allocation("trainer", name, HOST, shared_reference * workload.item_bytes)
        if workload.on_gpu and not (placement.reference_on_host and index):  # they take turns on the GPU
            yield on_device(name, model_bytes, ("reference",) if placement.reference_on_host else PHASES)
    slots = sizes.OPTIMIZER_SLOTS * state_item_bytes * placement.optimizer_on_host
    step_bytes = min(shard_size, sizes.OPTIMIZER_PIECE) * (slots + 12 * config.training.bf16)
    in_flight = parallel.pipeline_model_parallel_size - stage
    activations = functools.partial(trainer_activation_bytes, workload, placement, shard)
    passing = activations(in_flight)
    if draft := workload.trained_draft:
        state_bytes = sizes.draft_shard_size(draft.parameter_count, cluster.trainer_count) * state_item_bytes
        yield on_device("draft", draft.parameter_count * workload.item_bytes)
        yield (on_host if placement.optimizer_on_host else on_device)("draft's optimizer", state_bytes)
        yield on_device("draft's lessons", draft_batch_bytes(workload), ("train",))
        # The draft's steps come after the policy's.
        released_gradients = 4 * size.length * sizes.drops_gradients(config)
        onloaded = state_bytes * placement.optimizer_on_host
        passing = max(passing, draft_step_bytes(workload, draft) + onloaded - released_gradients)
    if config.precision.fp8_format:  # a critic has its own at other times
        plain, transposed = quantized_copy_bytes(workload.spec, shard, config.training.fused_kernels)
        plain *= config.precision.fp8_forward
        yield on_device("FP8 weights", plain + transposed, ("train",))
        yield on_device("FP8 weights", plain, ("reference",))
    yield on_device("activations", passing + step_bytes, ("train",))
    yield on_device("activations", activations(in_flight=0), ("reference",))
    if cluster.rollout_num_gpus:
        yield on_device("sync staging", workload.staging_bytes)
        if workload.has_fp8_engines:
            yield on_device("sync quantization", workload.quantizing_bytes, ("sync",))
        elif workload.spec.lora and workload.item_bytes < 4:
            yield on_device("sync merge", 4 * min(MERGED_AT_ONCE, workload.spec.largest_tensor), ("sync",))
        if workload.may_exchange:
            yield on_device("sync outbox", workload.staging_bytes, ("sync",))
        if workload.spec.frozen_count:  # in the first rank of each replica of the model
            tower_bytes = workload.spec.frozen_count * workload.item_bytes
            yield on_host("vision tower", tower_bytes / parallel.tensor_model_parallel_size)
    if workload.pixel_bytes:
        yield on_host("images", workload.pixel_bytes / config.data_parallel_size)
    if workload.on_gpu:
        shard_tokens = config.rollout.samples_per_round * workload.sample_tokens / config.data_parallel_size
        recorded = 2 * len(shard.layers) * workload.spec.router_top_k if config.training.use_routing_replay else 0
        yield on_device(
            "batch", shard_tokens * (sizes.GPU_BYTES_PER_TOKEN + 2 * workload.routing_token_bytes + recorded)
        )
        nccl_bytes = min(_TRAINER_NCCL_BUFFERS * _nccl_groups(workload), _MOST_TRAINER_NCCL_BUFFERS)
        yield on_device("CUDA context", _TRAINER_CONTEXT + nccl_bytes)
    if config.checkpoint.save:
        yield on_host("checkpoint buffers", min(_CHECKPOINT_BUFFERS, model_bytes), ("train",))
    yield on_host("process", _PROCESS_BYTES[config.device]["trainer"])


def _shared_length(workload: Workload, count_of: Callable[[ModelShard, int], tuple[int, int]]) -> int:
    """Count the elements of a node's distinct shards of some weights, on the fullest node on which a stage begins."""
    config, spec, width = workload.config, workload.spec, workload.config.cluster.actor_num_gpus_per_node
    count, lengths = config.cluster.trainer_count, []
    stage_ranks = count // config.parallel.pipeline_model_parallel_size
    stages = _distinct_stages(workload) if stage_ranks % width == 0 else range(count // stage_ranks)
    stage_starts = [stage * stage_ranks for stage in stages]
    for first in {rank - rank % width for rank in stage_starts}:
        buffers: dict[object, int] = {}
        size_of: dict[range, tuple[int, int]] = {}  # the ranks of a stage have shards of one size
        for shard in (model_shard(config, spec, rank) for rank in range(first, first + width)):
            if shard.layers not in size_of:
                size_of[shard.layers] = count_of(shard, WEIGHT_ALIGNMENT)
            dense, experts = size_of[shard.layers]
            buffers[shard.layers, shard.tensor] = dense
            buffers[shard.layers, shard.experts, shard.expert_tensor] = experts
        lengths.append(sum(buffers.values()))
    return max(lengths)


def _nccl_groups(workload: Workload) -> int:
    """Count the NCCL groups that a rank uses. Each has buffers of its own."""
    config, parallel = workload.config, workload.config.parallel
    tensors, stages = parallel.tensor_model_parallel_size, parallel.pipeline_model_parallel_size
    members = [tensors, stages, parallel.context_parallel_size, config.cluster.trainer_count // (tensors * stages)]
    if workload.spec.num_experts:
        expert_shards = parallel.expert_model_parallel_size * parallel.expert_tensor_parallel_size
        members += [expert_shards, config.cluster.trainer_count // (expert_shards * stages), expert_shards * stages]
        if workload.spec.lora:
            members.append(parallel.expert_tensor_parallel_size)
    syncs = config.cluster.rollout_num_gpus > 0 and (tensors * stages > 1 or not config.cluster.colocate)
    if workload.may_exchange and (config.cluster.colocate or config.cluster.syncs_through_files):
        members.append(config.cluster.trainer_count)
    if workload.trained_draft:
        members += [config.cluster.trainer_count, 1 + (syncs and not config.cluster.colocate)]
    return sum(count > 1 for count in members) + syncs


def _engine(workload: Workload, kv_tokens: int) -> Iterator[Allocation]:
    config, cluster = workload.config, workload.config.cluster
    layout = workload.engine_layout
    is_embedded, processes = config.engine.rollout_engine == "embedded", Counter[int]()
    for place in engine_places(cluster):
        processes[place.node] += 1 if is_embedded else len(place.slots)
    per_node = max(processes.values())
    serving, loaded = (("generate",), ("generate", "sync")) if workload.engines_release else (PHASES, PHASES)

    def on_host(name: str, nbytes: float, phases: tuple[str, ...] = PHASES) -> Allocation:
        return Allocation("engine", name, HOST, int(nbytes) * per_node, phases)

    def on_device(name: str, nbytes: float, phases: tuple[str, ...] = PHASES) -> Allocation:
        place = GPU if cluster.colocate else ENGINE_GPU
        return (
            Allocation("engine", name, place, int(nbytes), phases) if workload.on_gpu else on_host(name, nbytes, phases)
        )

    yield on_device("weights", workload.engine_weight_bytes, loaded)
    yield on_device("KV cache", kv_tokens * workload.kv_token_bytes, serving)
    if workload.spec.is_recurrent:
        yield on_device("recurrent states", workload.state_bytes, serving)
    yield on_device("activations", engine_activation_bytes(workload), serving)
    if tower := workload.spec.tower:  # each request has its own patches in SGLang, and each prompt in the other
        prompts = -(-workload.running_requests // (config.rollout.n_samples_per_prompt if is_embedded else 1))
        patches = prompts * workload.prompt_tokens * tower.merged_patches
        yield on_host("images", 4 * patches * tower.patch_values, serving)
        if not is_embedded:
            yield on_device("image cache", _IMAGE_CACHE, serving)
    if workload.is_frozen:
        if workload.on_gpu and workload.engines_release:
            yield on_host("weights asleep", workload.engine_weight_bytes)
    else:
        if cluster.syncs_through_files or not cluster.colocate:
            yield on_device("sync staging", workload.staging_bytes)
        if not is_embedded:
            yield on_device("sync assembly", workload.assembly_bytes, ("sync",))
    if workload.routing_token_bytes:
        yield on_host("routing", kv_tokens * workload.routing_token_bytes)
    if workload.draft:
        yield on_device("draft", workload.draft_bytes, loaded if workload.on_gpu else PHASES)
        if workload.on_gpu and workload.engines_release:
            yield on_host("draft asleep", workload.draft_bytes)
    if workload.on_gpu:
        groups = len({layout.size, layout.attention_size, layout.ep_size, layout.expert_size} - {1})
        groups += (not cluster.colocate) * (1 + config.syncs_draft)
        graphed = min(workload.requests_per_cache, sizes.LARGEST_GRAPH_BATCH) if workload.speculates else 0
        if config.engine.speculative_max_batch_size:  # SGLang captures graphs with drafting, and without
            graphed *= 2
        yield on_device("CUDA context", _ENGINE_CONTEXT + _NCCL_BUFFERS * groups + _SPECULATION_BUFFERS * graphed)
        if table_bytes := attention_table_bytes(workload):
            yield on_device("attention tables", table_bytes)
        if workload.engines_release:
            yield on_host("CUDA graphs asleep", graph_pool_bytes(workload))
    yield on_host("process", _PROCESS_BYTES[config.device][config.engine.rollout_engine])
