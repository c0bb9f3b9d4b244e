"""Workarounds for megatron-core 0.16.1 and 0.21.0 and torch 2.11 to 2.13, unless one says less. A call applies each."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch


@functools.cache
def allow_training_on_cpu() -> None:
    """Megatron names CUDA in a few places. Only those modules get a `torch` in which that means the CPU."""
    from megatron.core import utils
    from megatron.core.distributed import param_and_grad_buffer
    from megatron.core.optimizer import optimizer
    from megatron.core.pipeline_parallel import p2p_communication, schedules
    from megatron.core.tensor_parallel import layers, mappings, random

    for module in (param_and_grad_buffer, optimizer, schedules, p2p_communication, layers, mappings, utils):
        module.torch = _TorchOnCpu()
    # Recomputation saves and restores the card's generator.
    random._get_all_rng_states = lambda: (torch.get_rng_state(),)
    random._set_all_rng_states = torch.set_rng_state


@functools.cache
def track_no_generators() -> None:
    """Sequence parallelism switches to a generator of its own on the card, for dropout. There is none."""
    from megatron.core import tensor_parallel

    tensor_parallel.get_cuda_rng_tracker = lambda: SimpleNamespace(fork=contextlib.nullcontext)


def drop_gather_buffers() -> None:
    """Sequence parallelism keeps one as large as the longest row so far, which would look like a leak."""
    from megatron.core import parallel_state

    parallel_state.get_global_memory_buffer().buffer.clear()


@contextlib.contextmanager
def typed_as_cuda(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """The distributed optimizer sorts parameters by the names of CUDA's tensor types."""
    on_cpu = [parameter for parameter in parameters if not parameter.is_cuda]
    for parameter in on_cpu:
        vars(parameter)["type"] = functools.partial(parameter.type().replace, "torch.", "torch.cuda.")
    try:
        yield
    finally:
        for parameter in on_cpu:
            del vars(parameter)["type"]


def accumulate_gradients_with(add_product: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]) -> None:
    """Megatron adds a weight's gradient straight into its float32 buffer only through a kernel of Apex."""
    from megatron.core.tensor_parallel import layers

    layers._grad_accum_fusion_available = True
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=lambda inputs, output_grad, total: add_product(total, output_grad.T, inputs)
    )


def make_no_masters(optimizer_config: Any) -> None:
    """Without float32 copies of the weights. Asked for in the constructor, that would need Transformer Engine."""
    name = "use_precision_aware_optimizer_no_fp8_or_ds_fp8"
    is_derived = isinstance(getattr(type(optimizer_config), name, None), property)  # in 0.21
    setattr(optimizer_config, "use_precision_aware_optimizer" if is_derived else name, True)


def claim_cublas_workspaces(device: torch.device) -> None:
    """Torch keeps one for each thread for ever. Made in mid-step, it would pin whatever large block was free."""
    matrix = torch.ones(64, 64, dtype=torch.bfloat16, device=device, requires_grad=True)
    torch.addmm(matrix[0], matrix, matrix @ matrix).sum().backward()


def flash_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    query_edges: torch.Tensor,
    key_edges: torch.Tensor,
    longest_query: int,
    longest_key: int,
) -> torch.Tensor:
    """Causal, with a segment's last query at its last key.

    This is the kernel under `torch.nn.attention.varlen`, whose arguments change with each release of torch.
    """
    return torch.ops.aten._flash_attention_forward(
        query, key, value, query_edges, key_edges, longest_query, longest_key, 0.0, True, False
    )[0]


def has_fast_dense_attention(device: torch.device, key_heads: int, head_width: int) -> bool:
    """Before Hopper, cuDNN is no faster than the packed kernel. Later cards, and a lone key head, are untested."""
    is_hopper = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9
    return is_hopper and key_heads > 1 and head_width <= 128 and head_width % 8 == 0


def dense_attention(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, is_causal: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Of one sequence, as [tokens, heads, width]. Also the log of each softmax's sum, which torch's own API hides."""
    inputs, aten = map(_by_head, (query, key, value)), torch.ops.aten
    if query.is_cuda:
        result, log_totals, *_ = aten._scaled_dot_product_cudnn_attention(*inputs, None, True, 0.0, is_causal)
    else:
        result, log_totals = aten._scaled_dot_product_flash_attention_for_cpu(*inputs, 0.0, is_causal)
    return result[0].transpose(0, 1), log_totals.reshape(-1, len(query)).T


def dense_attention_gradients(
    gradient: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    result: torch.Tensor,
    log_totals: torch.Tensor,
    is_causal: bool,
) -> list[torch.Tensor]:
    """`result` and `log_totals` may be those of attention to more keys, of which these then get their part."""
    inputs, aten = map(_by_head, (gradient, query, key, value, result)), torch.ops.aten
    log_totals = log_totals.T.contiguous()[None]
    if query.is_cuda:
        no_seed = query.new_empty((), dtype=torch.int64)
        options = no_seed, no_seed, None, None, None, len(query), len(key), 0.0, is_causal
        found = aten._scaled_dot_product_cudnn_attention_backward(*inputs, log_totals[..., None], *options)
    else:
        found = aten._scaled_dot_product_flash_attention_for_cpu_backward(*inputs, log_totals, 0.0, is_causal)
    return [tensor[0].transpose(0, 1) for tensor in found]


def _by_head(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[None].transpose(1, 2)


class _TorchOnCpu:
    cuda = SimpleNamespace(
        current_device=lambda: "cpu",
        synchronize=lambda: None,
        is_current_stream_capturing=lambda: False,  # 0.21 asks between pipeline stages
        current_stream=lambda: None,  # 0.21 takes it before it reduces gradients, for CUDA graphs that do not exist
    )

    def __getattr__(self, name: str) -> Any:
        attribute = getattr(torch, name)
        return _on_cpu(attribute) if name in ("tensor", "zeros", "ones") else attribute


def _on_cpu(factory: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    return lambda *args, **kwargs: factory(*args, **kwargs | {"device": "cpu"})
