"""Finds how much memory a job may take: what the flags say, or else what the machine has."""

import os
from collections.abc import Mapping

import psutil

from slime.config import Config
from slime.config.hardware import gpu_sizes, host_size
from slime.core.errors import UsageError
from slime.core.units import GIB
from slime.memory.plan import Limits

_RAY_KILLS_AT = 0.95  # of a node's memory
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")


def find_limits(config: Config, for_this_machine: bool) -> Limits:
    """Return the GPU and host limits. Flags may exceed this machine's memory only if the plan is for another."""
    gpu = min(gpu_sizes(), default=0)
    host = int(_RAY_KILLS_AT * host_size())
    if for_this_machine:
        memory = psutil.virtual_memory()
        host = min(host, memory.available - int((1 - _RAY_KILLS_AT) * memory.total))

    def limit(asked_gib: float | None, there: int) -> int:
        asked = int(asked_gib * GIB) if asked_gib else there
        return min(asked, there) if for_this_machine else asked

    return Limits(limit(config.memory.max_gpu_memory_gib, gpu), limit(config.memory.max_host_memory_gib, host))


def check_allocator_settings(config: Config, environment: Mapping[str, str] = os.environ) -> None:
    """Refuse expandable segments if engines offload: they bypass torch_memory_saver, so a release frees nothing."""
    for name in _ALLOCATOR_VARIABLES:
        value = environment.get(name, "")
        if config.cluster.offload_rollout and "expandable_segments:true" in value.replace(" ", "").lower():
            raise UsageError(
                f"{name}={value} keeps the engines from releasing their memory. Unset it. "
                f"""To have it in the trainers alone, use --train-env-vars '{{"{name}": "{value}"}}'."""
            )
