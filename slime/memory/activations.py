"""Estimates of what passes through a model hold for a moment."""

from slime.config.draft_shape import DraftShape
from slime.config.layout import ModelSlice, splits_sequences
from slime.memory.sizes import DRAFT_LESSONS, Placement, lesson_tokens, recomputation
from slime.memory.workload import Workload

_PREFILL_TOKENS = 8192  # SGLang's chunk on cards of this class
_FRAGMENTATION = 1.15
_CUSTOM_LOGIT_COPIES = 5  # of a whole row, in a loss that takes a softmax of them
_ROUTING_SKEW = 2  # a trainer's experts may get this many times their even share of the tokens


def trainer_activation_bytes(workload: Workload, placement: Placement, held: ModelSlice, in_flight: int) -> float:
    """`in_flight` micro-batches wait for their backward pass. With none, this is a forward pass alone."""
    shape, training, tensors = workload.shape, workload.config.training, held.tensor.count
    tokens, layers = workload.micro_batch_tokens, len(held.layers)
    hidden = shape.hidden_size / (tensors if splits_sequences(workload.config.parallel, shape) else 1)
    # Context parallelism gathers all keys and values, and a trainer's two pieces each take those before them.
    context = workload.config.parallel.context_parallel_size
    # Plain torch, which a provider's layers run on too, keeps what lies between its steps.
    unfused = int(not training.fused_kernels or bool(workload.config.trainer_plugins.custom_model_provider_path))
    attention = ((3 + unfused) * shape.query_width + (unfused + 4 * context) * shape.kv_width) / tensors
    ffn, routed, matrix = shape.active_ffn_size / tensors, 0.0, 2 * shape.hidden_size * shape.ffn_hidden_size / tensors
    if shape.num_experts:
        skew = _ROUTING_SKEW if held.experts.count > 1 else 1
        ffn, routed = ffn * skew, (1 + skew) * hidden * shape.moe_router_topk * held.expert_tensor.count
        matrix = 2 * shape.hidden_size * shape.moe_ffn_hidden_size * len(held.experts.of(shape.num_experts))
        matrix /= held.expert_tensor.count
    layer = tokens * workload.item_bytes * (4 * hidden + attention + (3 + unfused) * ffn + routed)
    responses = tokens * workload.trained_share * (held.layers.stop == shape.num_layers)
    logit_bytes = workload.item_bytes if training.fused_kernels else 8
    logits = logit_bytes * min(training.logit_chunk_tokens, responses) * shape.vocab_size / tensors
    if not in_flight:
        return _FRAGMENTATION * (layer + logits)
    if workload.config.algorithm.loss_type == "custom_loss" and held.layers.stop == shape.num_layers:
        logits = _CUSTOM_LOGIT_COPIES * 4 * tokens * context * shape.vocab_size / tensors
    method, count = recomputation(workload.config, placement) or ("block", 0)
    if method == "uniform":
        kept, inputs, again = 0, layers // count, count
    else:
        kept, inputs, again = max(layers - count, 0), min(count, layers), min(count, 1)
    # The gradients that flow through one layer, and those of its largest matrix before they are accumulated.
    flowing = workload.item_bytes * (tokens * (3 * ffn + routed) + matrix)
    stored = kept * layer + (inputs + 3) * tokens * hidden * workload.item_bytes
    return in_flight * stored + _FRAGMENTATION * (again * layer + flowing + logits)


def lesson_bytes(workload: Workload) -> int:
    """Three tapped layers, the last one and the embedding, of the micro-batches that a draft learns from."""
    return _kept_tokens(workload) * 5 * workload.shape.hidden_size * workload.item_bytes


def _kept_tokens(workload: Workload) -> int:
    config, row = workload.config, workload.micro_batch_tokens
    shard = config.rollout.samples_per_round * workload.sample_tokens // config.data_parallel_size
    return min(lesson_tokens(config, row), max(shard, row))


def draft_step_bytes(workload: Workload, draft: DraftShape) -> float:
    config, shape = workload.config, workload.shape
    tokens = max(workload.micro_batch_tokens, _kept_tokens(workload) / min(DRAFT_LESSONS, config.draft.draft_steps))
    tensors, depth = config.parallel.tensor_model_parallel_size, config.engine.sglang_speculative_num_steps
    anchors = min(config.draft.draft_batch_tokens, tokens) / tensors
    keys = tokens + depth * anchors
    head = shape.vocab_size * (tensors > 1) + draft.draft_vocab_size * (draft.draft_vocab_size < shape.vocab_size)
    chain = anchors * (10 * shape.hidden_size + 5 * shape.active_ffn_size + 2 * keys) + 2 * keys * shape.query_width
    items = draft.parameter_count + (head + 8 * tokens) * shape.hidden_size + depth * chain
    logits = (12 + workload.item_bytes) * anchors * draft.draft_vocab_size
    return 4 * draft.parameter_count + _FRAGMENTATION * (items * workload.item_bytes + logits)


def engine_activation_bytes(workload: Workload) -> float:
    """A prefill, and the logits of a decode step in the several copies that graphs and sampling keep."""
    config, shape, requests = workload.config, workload.shape, workload.running_requests
    widths = 3 * shape.active_ffn_size / config.cluster.rollout_num_gpus_per_engine
    widths += (4 + shape.moe_router_topk + 6 * bool(workload.draft)) * shape.hidden_size
    prefill = min(_PREFILL_TOKENS, requests * workload.prompt_tokens) * workload.item_bytes * widths
    rows = requests * (config.engine.sglang_speculative_num_draft_tokens if workload.draft else 1)
    return _FRAGMENTATION * (prefill + 6 * 4 * rows * shape.vocab_size)
