"""Estimates of the activation memory of the rank, the draft and the engines."""

import functools

from slime.config.layout import ModelShard
from slime.layers.block import PassLayout
from slime.layers.vision import PASS_PATCHES
from slime.memory.sizes import (
    DRAFT_BATCHES,
    LARGEST_GRAPH_BATCH,
    USUAL_CONTEXT,
    Placement,
    draft_batch_budget,
    recomputation,
)
from slime.memory.workload import Workload
from slime.models.eagle3 import DraftSpec
from slime.models.layout import uses_sequence_parallel

_FRAGMENTATION = 1.15
_CUSTOM_LOGIT_COPIES = 5  # of a whole packed sequence, in a loss that takes a softmax of them


def trainer_activation_bytes(
    workload: Workload, placement: Placement, model_shard: ModelShard, in_flight: int
) -> float:
    """Estimate a rank's activations with `in_flight` micro-batches awaiting backward. 0 means a forward pass alone."""
    decoder, tower = functools.partial(_decoder_bytes, workload, placement, model_shard), workload.spec.tower
    if not tower or model_shard.layers.start > 0:
        return decoder(in_flight)
    # The features of the micro-batches in flight and of those that wait, in float32 and with their gradients.
    tokens = workload.micro_batch_tokens * workload.config.parallel.context_parallel_size
    trains = in_flight and workload.spec.trains_tower
    features = (max(in_flight, 1) + 1) * tokens * tower.feature_size * (8 if trains else 4)
    usual = min(PASS_PATCHES, 2 * tokens * tower.merged_patches)
    size = tower.saved_activations if trains else tower.forward_activations
    own = _FRAGMENTATION * workload.item_bytes * max(size(usual), size(workload.largest_image_patches))
    # The tower runs between the decoder's passes.
    others = decoder(in_flight) * (in_flight - 1) / in_flight if in_flight else 0
    return features + max(decoder(in_flight), others + own)


def _decoder_bytes(workload: Workload, placement: Placement, model_shard: ModelShard, in_flight: int) -> float:
    spec, training, tensors = workload.spec, workload.config.training, model_shard.tensor.count
    tokens, context = workload.micro_batch_tokens, workload.config.parallel.context_parallel_size
    layout = PassLayout(
        model_shard,
        sequence_parallel_size=tensors if uses_sequence_parallel(workload.config.parallel, spec) else 1,
        context_parallel_size=context,
        is_fused=training.fused_kernels and not workload.config.trainer_plugins.custom_model_provider_path,
    )
    runs, layers = spec.runs(model_shard.layers), list[float]()
    # Under sequence parallelism, a layer's two adapted column-parallel GEMMs keep their gathered inputs.
    gathered = 2 * spec.hidden_size * (1 - 1 / layout.sequence_parallel_size) if spec.lora else 0
    if workload.config.precision.fp8_format:  # so do FP8 ones, in a byte each
        gathered = 2 * spec.hidden_size * (1 - 1 / layout.sequence_parallel_size) / workload.item_bytes
    for layer, count in runs:
        layers += [tokens * workload.item_bytes * (layer.saved_activations(layout) + gathered)] * count
    responses = tokens * workload.trained_share * (model_shard.layers.stop == spec.num_layers)
    token_logits = (workload.item_bytes if training.fused_kernels else 8) * spec.vocab_size / tensors
    logits = token_logits * min(training.logit_chunk_tokens, responses)
    if not in_flight:
        # LoRA merges one weight at a time. In training, that takes the place of the weight's gradient.
        merged = max(layer.mlp.backward_buffers(0, layout) for layer, _ in runs) if spec.lora else 0
        return _FRAGMENTATION * (max(layers) + merged * workload.item_bytes + logits)
    if placement.keeps_logits and responses:  # a micro-batch of short prompts is nearly all responses
        logits = token_logits * tokens
    mtp_logits = logits if spec.mtp and training.enable_mtp_training else 0  # which are kept as the policy's are
    if workload.config.algorithm.loss_type == "custom_loss" and model_shard.layers.stop == spec.num_layers:
        logits = _CUSTOM_LOGIT_COPIES * 4 * tokens * context * spec.vocab_size / tensors
    method, count = recomputation(workload.config, placement) or ("block", 0)
    if method == "uniform":
        kept, inputs, again = 0.0, len(layers) // count, count
    else:
        kept, inputs, again = sum(layers[count:]), min(count, len(layers)), min(count, 1)
    flowing = workload.item_bytes * max(layer.mlp.backward_buffers(tokens, layout) for layer, _ in runs)
    stored = kept + (inputs + 3) * tokens * spec.hidden_size / layout.sequence_parallel_size * workload.item_bytes
    if spec.mtp and training.enable_mtp_training and model_shard.layers.stop == spec.num_layers:
        stored += tokens * workload.item_bytes * spec.mtp.saved_activations(layout)  # it is never recomputed
        if model_shard.layers.start > 0 and not spec.head.is_tied:  # the first stage's embedding, for each step
            stored += spec.embedding.weight(model_shard.tensor).numel * workload.item_bytes
    return in_flight * stored + _FRAGMENTATION * (again * max(layers) + flowing + logits + mtp_logits)


def draft_batch_bytes(workload: Workload) -> int:
    """Estimate the bytes of a round's draft batches: three aux layers, the last hidden states and the embeddings."""
    return _kept_tokens(workload) * 5 * workload.spec.hidden_size * workload.item_bytes


def _kept_tokens(workload: Workload) -> int:
    config, packed_tokens = workload.config, workload.micro_batch_tokens
    shard = config.rollout.samples_per_round * workload.sample_tokens // config.data_parallel_size
    return min(draft_batch_budget(config, packed_tokens), max(shard, packed_tokens))


def draft_step_bytes(workload: Workload, draft: DraftSpec) -> float:
    config, spec = workload.config, workload.spec
    tokens = max(workload.micro_batch_tokens, _kept_tokens(workload) / min(DRAFT_BATCHES, config.draft.draft_steps))
    tensors, depth = config.parallel.tensor_model_parallel_size, config.engine.sglang_speculative_num_steps
    start_positions = min(config.draft.draft_batch_tokens, tokens) / tensors
    keys = tokens + depth * start_positions
    head = spec.vocab_size * (tensors > 1) + draft.draft_vocab_size * (draft.draft_vocab_size < spec.vocab_size)
    chain = draft.chain_activations(start_positions, keys)
    items = draft.parameter_count + (head + 8 * tokens) * spec.hidden_size + depth * chain
    logits = (12 + workload.item_bytes) * start_positions * draft.draft_vocab_size
    return 4 * draft.parameter_count + _FRAGMENTATION * (items * workload.item_bytes + logits)


def attention_table_bytes(workload: Workload) -> int:
    """Count SGLang's tables of KV indices beyond the usual context. Those of the CUDA graphs are never released."""
    engine, requests = workload.config.engine, workload.running_requests
    tables = 1
    if workload.speculates:  # a row for each token that the target verifies and the draft takes in, and for each guess
        guesses = engine.sglang_speculative_num_steps * engine.sglang_speculative_eagle_topk
        tables = 2 * engine.sglang_speculative_num_draft_tokens + guesses
    position_bytes = 4 * requests + 8 * tables * min(requests, LARGEST_GRAPH_BATCH)
    return position_bytes * max(0, workload.engine_context - USUAL_CONTEXT)


def graph_pool_bytes(workload: Workload) -> int:
    """Estimate the pool of an engine's CUDA graphs, which is mostly logits: in bfloat16, and in float32."""
    tokens = workload.config.engine.sglang_speculative_num_draft_tokens if workload.speculates else 1
    return 6 * tokens * min(workload.running_requests, LARGEST_GRAPH_BATCH) * workload.spec.vocab_size


def engine_activation_bytes(workload: Workload) -> float:
    """Estimate an engine's activations: a prefill, and the copies of a decode step's logits in graphs and sampling."""
    config, spec, layout = workload.config, workload.spec, workload.engine_layout
    # Under DP attention, the MLPs see the tokens of all groups, and so does a head that all ranks share.
    requests = workload.running_requests if layout.head_size == layout.size else workload.requests_per_cache
    widths = max(layer.mlp.prefill_activations(layout.size) for layer, _ in spec.runs())
    widths += (10 if workload.draft else 4) * spec.hidden_size
    prefill = workload.prefill_tokens * workload.item_bytes * widths
    if tower := spec.tower:  # which reads an image whole, even if the prefill takes a part of it
        patches = max(workload.prefill_tokens * tower.merged_patches, workload.largest_image_patches)
        features = 3 * workload.prefill_tokens * tower.feature_size * workload.item_bytes
        prefill = max(prefill + features, tower.forward_activations(patches) * workload.item_bytes)
    rows = requests * (config.engine.sglang_speculative_num_draft_tokens if workload.speculates else 1)
    return _FRAGMENTATION * (prefill + 6 * 4 * rows * spec.vocab_size)
