"""Workarounds for megatron-core 0.16.1 and 0.21.0 and torch 2.11 to 2.13, unless one says less. A call applies each."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from types import SimpleNamespace
from typing import Any

import torch


@functools.cache
def allow_training_on_cpu() -> None:
    """Let Megatron run on the CPU, by giving the modules that name CUDA a `torch` in which that means the CPU."""
    from megatron.core import utils
    from megatron.core.distributed import param_and_grad_buffer
    from megatron.core.optimizer import optimizer
    from megatron.core.pipeline_parallel import p2p_communication, schedules
    from megatron.core.tensor_parallel import layers, mappings, random

    for module in (param_and_grad_buffer, optimizer, schedules, p2p_communication, layers, mappings, utils):
        module.torch = _TorchOnCpu()
    # Recomputation saves and restores the GPU's generator.
    random._get_all_rng_states = lambda: (torch.get_rng_state(),)
    random._set_all_rng_states = torch.set_rng_state


@functools.cache
def track_no_generators() -> None:
    """Stub out the CUDA RNG tracker, which sequence parallelism forks for dropout. There is no dropout here."""
    from megatron.core import tensor_parallel

    tensor_parallel.get_cuda_rng_tracker = lambda: SimpleNamespace(fork=contextlib.nullcontext)


def drop_gather_buffers() -> None:
    """Free sequence parallelism's all-gather buffer, which grows with the longest sequence and looks like a leak."""
    from megatron.core import parallel_state

    parallel_state.get_global_memory_buffer().buffer.clear()


@contextlib.contextmanager
def typed_as_cuda(parameters: Iterable[torch.Tensor]) -> Iterator[None]:
    """Make CPU parameters report CUDA tensor types, by whose names the distributed optimizer sorts them."""
    on_cpu = [parameter for parameter in parameters if not parameter.is_cuda]
    for parameter in on_cpu:
        vars(parameter)["type"] = functools.partial(parameter.type().replace, "torch.", "torch.cuda.")
    try:
        yield
    finally:
        for parameter in on_cpu:
            del vars(parameter)["type"]


def accumulate_gradients_with(accumulate_gemm: Callable[[torch.Tensor, torch.Tensor, torch.Tensor], None]) -> None:
    """Install `accumulate_gemm` in place of Apex's kernel that adds weight gradients into their float32 buffer."""
    from megatron.core.tensor_parallel import layers

    layers._grad_accum_fusion_available = True
    layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(
        wgrad_gemm_accum_fp32=lambda inputs, output_grad, total: accumulate_gemm(total, output_grad.T, inputs)
    )


def make_no_masters(optimizer_config: Any) -> None:
    """Turn off the float32 master weights. Asking for that in the constructor would need Transformer Engine."""
    name = "use_precision_aware_optimizer_no_fp8_or_ds_fp8"
    is_derived = isinstance(getattr(type(optimizer_config), name, None), property)  # in 0.21
    setattr(optimizer_config, "use_precision_aware_optimizer" if is_derived else name, True)


def claim_cublas_workspaces(device: torch.device) -> None:
    """Allocate cuBLAS's per-thread workspaces now. Torch never frees them, so in mid-step they would pin a block."""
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
