"""Joins the ranks into Megatron's process groups."""

import functools
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from slime.config.sections import ParallelConfig
from slime.core.network import listening_socket
from slime.trainer.compat import allow_training_on_cpu, track_no_generators


def open_store(host: str, world_size: int, timeout: timedelta) -> dist.TCPStore:
    """Open the rendezvous store of rank 0 on `host`. By default, a store would listen on all interfaces."""
    listener = listening_socket(host)
    port = listener.getsockname()[1]
    return dist.TCPStore(
        host, port, world_size, True, timeout, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def join(store: dist.Store, rank: int, world_size: int, device: torch.device, timeout: timedelta) -> None:
    track_no_generators()
    if device.type == "cpu":
        allow_training_on_cpu()
    else:
        torch.cuda.set_device(device)
    backend = "gloo" if device.type == "cpu" else "cpu:gloo,cuda:nccl"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, timeout=timeout)


@functools.lru_cache(maxsize=1)
def form_groups(parallel: ParallelConfig, timeout_minutes: float) -> None:
    """Create Megatron's process groups, replacing those of an earlier layout."""
    parallel_state.destroy_model_parallel()  # which only forgets them, and leaves their threads running
    for group in [*dist.distributed_c10d._world.pg_map]:
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    sizes = {name: size for name, size in parallel.model_dump().items() if name.endswith("_parallel_size")}
    parallel_state.initialize_model_parallel(
        **sizes, distributed_timeout_minutes=timeout_minutes, create_gloo_process_groups=False
    )


def sum_over_ranks(values: torch.Tensor) -> list[float]:
    """Sum `values` over all ranks. It runs on the host, so it is also a barrier that needs no GPU memory."""
    total = values.double().cpu()
    dist.all_reduce(total)
    return total.tolist()


def max_over_ranks(count: int) -> int:
    most = torch.tensor(count)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)
