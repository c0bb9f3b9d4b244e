"""Workarounds for what is slow in SGLang 0.5.17. Each leaves the cases that it does not know to SGLang's own code."""

import functools
import os
from typing import Any

import torch

from slime.engines.sglang.options import STOCK_ATTENTION_VARIABLE, SYNCED_FP8_VARIABLE
from slime.layers.fp8 import BLOCK

STOCK_VARIABLE = "SLIME_STOCK_SGLANG"
_LONGEST_HOLD = 3  # decode steps
_SWIGLU = object()  # in place of the scales of a linear layer's input: the input is gate and up


def apply_speedups(on_gpu: bool) -> None:
    import sglang

    if sglang.__version__ != "0.5.17" or os.environ.get(STOCK_VARIABLE) == "1":
        return
    admit_after_a_chunked_prefill()
    if not on_gpu:
        return
    if os.environ.get(STOCK_ATTENTION_VARIABLE) != "1":
        replace_triton_attention()
    if os.environ.get(SYNCED_FP8_VARIABLE):
        multiply_without_deep_gemm()
    sample_in_one_pass()
    fuse_qwen3_norm_and_rope()
    fuse_fp8_cache_writes()
    prefill_arrivals_together()


def replace_triton_attention() -> None:
    """Give the triton back end the kernels of `split_attention`, without which a draft slows it down."""
    from sglang.srt.layers.attention.triton_backend import TritonAttnBackend

    from slime.engines.sglang.prefill_attention import with_pipelined_prefill
    from slime.engines.sglang.split_attention import with_split_decoding, with_split_verification

    def initialized(backend: Any, *arguments: Any, **options: Any) -> None:
        initialize(backend, *arguments, **options)
        if backend.enable_deterministic:  # their splits depend on the batch size
            return
        extend = backend.extend_attention_fwd
        if torch.cuda.get_device_capability()[0] == 9:  # its tiles need that much shared memory
            extend = with_pipelined_prefill(extend)
        backend.extend_attention_fwd = torch.compiler.disable(with_split_verification(extend))
        backend.decode_attention_fwd = torch.compiler.disable(with_split_decoding(backend.decode_attention_fwd))

    initialize, TritonAttnBackend.__init__ = TritonAttnBackend.__init__, initialized


def multiply_without_deep_gemm() -> None:
    """Use `fp8_linear` where SGLang would fall back to its untuned Triton GEMM, with SwiGLU fused into the rounding."""
    from sglang.srt.layers.linear import RowParallelLinear
    from sglang.srt.layers.quantization import fp8_utils
    from sglang.srt.models.qwen2 import Qwen2MLP

    from slime.engines.sglang import fp8_linear

    stock = fp8_utils.triton_w8a8_block_fp8_linear

    def fits(inputs: torch.Tensor, weight: torch.Tensor) -> bool:
        is_whole = weight.shape[0] % BLOCK == weight.shape[1] % BLOCK == 0
        return not torch.compiler.is_compiling() and is_whole and inputs.ndim == 2 and len(inputs) > 0

    def linear(input: Any, weight: Any, block_size: Any, weight_scale: Any, input_scale: Any, bias: Any) -> Any:
        if input_scale is not _SWIGLU and not (input_scale is None and fits(input, weight)):
            return stock(input, weight, block_size, weight_scale, input_scale, bias)
        outputs = fp8_linear.linear(input, weight, weight_scale, swiglu=input_scale is _SWIGLU)
        return outputs if bias is None else outputs.add_(bias)

    def choose() -> Any:
        chosen = stock_choice()
        return linear if chosen is stock and not _is_deterministic() else chosen  # split-K depends on the batch size

    def forward(mlp: Any, x: torch.Tensor, forward_batch: Any = None) -> Any:
        down = mlp.down_proj
        is_ours = (
            type(down) is RowParallelLinear and getattr(down.quant_method, "w8a8_block_fp8_linear", None) is linear
        )
        if not (is_ours and fits(x, down.weight)):
            return stock_forward(mlp, x, forward_batch)
        return down((mlp.gate_up_proj(x)[0], _SWIGLU), forward_batch=forward_batch)[0]

    stock_choice, fp8_utils._dispatch_auto_backend = fp8_utils._dispatch_auto_backend, choose
    stock_forward, Qwen2MLP.forward = Qwen2MLP.forward, forward


def sample_in_one_pass() -> None:
    """Use `sampling` for a batch without top-p, top-k or min-p. SGLang passes over all its logits a dozen times."""
    from sglang.srt.layers.sampler import SGLANG_RETURN_ORIGINAL_LOGPROB, Sampler

    from slime.engines.sglang.sampling import sample

    def forward(
        sampler: Any, output: Any, info: Any, wants_log_probs: bool, tops: Any, ids: Any, positions: Any
    ) -> Any:
        is_filtered = info.need_top_p_sampling or info.need_top_k_sampling or info.need_min_p_sampling
        is_seeded = sampler.enable_deterministic or info.sampling_seed is not None
        wants_more = wants_log_probs and (
            SGLANG_RETURN_ORIGINAL_LOGPROB or any(tops) or any(own is not None for own in ids)
        )
        if info.is_all_greedy or is_filtered or is_seeded or wants_more or any(info.return_sampling_masks or ()):
            return stock(sampler, output, info, wants_log_probs, tops, ids, positions)
        tokens, log_probs = sample(sampler._preprocess_logits(output.next_token_logits, info), info.temperatures)
        if wants_log_probs:
            output.next_token_logprobs = log_probs
        sampler._sync_token_ids_across_tp(tokens, info)
        return tokens

    stock, Sampler.forward = Sampler.forward, forward


def fuse_qwen3_norm_and_rope() -> None:
    """Run Qwen3's QK norm and RoPE in one kernel, which also spares a prefill its copies of keys and values."""
    from sglang.srt.layers.rotary_embedding import RotaryEmbedding
    from sglang.srt.models.qwen3 import Qwen3Attention

    from slime.engines.sglang.attention_inputs import norm_and_rotate

    def prepare(layer: Any, positions: torch.Tensor, hidden_states: torch.Tensor) -> Any:
        rope = layer.rotary_emb
        is_plain = type(rope) is RotaryEmbedding and rope.is_neox_style and rope.rotary_dim == layer.head_dim
        if torch.compiler.is_compiling() or not is_plain or layer.head_dim.bit_count() > 1 or _is_deterministic():
            return stock(layer, positions, hidden_states)
        mixed, norms = layer.qkv_proj(hidden_states)[0], (layer.q_norm.weight, layer.k_norm.weight)
        epsilon = layer.q_norm.variance_epsilon
        return norm_and_rotate(mixed, layer.num_kv_heads, norms, epsilon, rope.cos_sin_cache, positions.contiguous())

    stock, Qwen3Attention.forward_prepare_native = Qwen3Attention.forward_prepare_native, prepare


def fuse_fp8_cache_writes() -> None:
    """Write an FP8 KV cache with one kernel. SGLang takes three."""
    from sglang.srt.mem_cache.memory_pool import MHATokenToKVPool, unwrap_write_loc

    from slime.engines.sglang.attention_inputs import store

    def write(
        pool: Any,
        layer: Any,
        loc_info: Any,
        cache_k: torch.Tensor,
        cache_v: torch.Tensor,
        k_scale: Any = None,
        v_scale: Any = None,
        layer_id_override: int | None = None,
        dcp_kv_mask: Any = None,
    ) -> None:
        others = k_scale, v_scale, layer_id_override, dcp_kv_mask
        is_plain = type(pool) is MHATokenToKVPool and pool.kv_cache_layout == "nhd" and not pool.is_quantized_kv_cache
        is_plain = is_plain and pool.dtype == torch.float8_e4m3fn != cache_k.dtype and cache_k.shape == cache_v.shape
        is_plain = is_plain and all(other is None for other in others)
        if torch.compiler.is_compiling() or not (is_plain and _triton_has_e4m3()):
            stock(pool, layer, loc_info, cache_k, cache_v, *others)
            return
        index, (slots, *_) = layer.layer_id - pool.start_layer, unwrap_write_loc(loc_info)
        keys, values = pool.k_buffer[index].view(pool.dtype), pool.v_buffer[index].view(pool.dtype)
        store(cache_k.view(-1, pool.row_dim), cache_v.view(-1, pool.row_dim), keys, values, slots)

    stock, MHATokenToKVPool.set_kv_buffer = MHATokenToKVPool.set_kv_buffer, write


def prefill_arrivals_together() -> None:
    """Go on decoding while requests keep arriving, so that a group's are prefilled in one pass.

    Without a CUDA graph, the shortest prefill takes as long as several decode steps. Steps are counted, not seconds,
    since all ranks must decide alike.
    """
    from sglang.srt.managers.scheduler import Scheduler

    seen = held = 0

    def next_prefill(scheduler: Any, prefill_delayer_single_pass: Any, running_batch: Any) -> Any:
        nonlocal seen, held
        is_decoding = running_batch.reqs and scheduler.chunked_req is None
        if is_decoding and len(scheduler.waiting_queue) > seen and held < _LONGEST_HOLD:
            held, batches = held + 1, (None, running_batch)
        else:
            held, batches = 0, stock(scheduler, prefill_delayer_single_pass, running_batch)
        seen = len(scheduler.waiting_queue)
        return batches

    stock, Scheduler._get_new_batch_prefill_raw = Scheduler._get_new_batch_prefill_raw, next_prefill


def admit_after_a_chunked_prefill() -> None:
    """Clear `batch_is_full` after a chunked prefill, so that the scheduler checks its free request slots again.

    It counts the chunked request twice, and so sets the flag with one slot left, until some request ends. Since
    `max_running_requests` is the engine's share of a round, the round's last request would wait that long.
    """
    from sglang.srt.managers.scheduler import Scheduler

    def next_prefill(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        was_chunked = scheduler.chunked_req is not None
        prefill, running_batch = stock(scheduler, *arguments, **options)
        if was_chunked:
            running_batch.batch_is_full = False
        return prefill, running_batch

    stock, Scheduler._get_new_batch_prefill_raw = Scheduler._get_new_batch_prefill_raw, next_prefill


@functools.cache
def _triton_has_e4m3() -> bool:
    return torch.cuda.get_device_capability() >= (8, 9)


def _is_deterministic() -> bool:
    from sglang.srt.runtime_context import get_exec

    return bool(get_exec().deterministic.enable_deterministic_inference)
