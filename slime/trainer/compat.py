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
