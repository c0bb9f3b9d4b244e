"""Runs a function as several ranks, in processes that share the cost of importing Megatron."""

import multiprocessing
import os
import tempfile
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

from slime.trainer.process_group import join

TP2, PP2, CP2, EP2 = (
    f"--{kind}-parallel-size 2" for kind in ("tensor-model", "pipeline-model", "context", "expert-model")
)
UNEVEN = "--decoder-last-pipeline-num-layers 3"  # of the tiny models' seven
# By name: the preset, the number of ranks, and the flags.
LAYOUTS = {
    "DP2": ("tiny", 2, "--balance-data"),
    "TP2": ("tiny", 2, TP2),
    "TP2-SP": ("tiny", 2, f"{TP2} --sequence-parallel"),
    "PP2": ("tiny", 2, f"{PP2} {UNEVEN}"),
    "CP2": ("tiny", 2, CP2),
    "EP2": ("tiny-moe", 2, EP2),
    "TP2xPP2": ("tiny", 4, f"{TP2} {PP2} {UNEVEN} --sequence-parallel --recompute-granularity full"),
    "DP2xCP2": ("tiny", 4, f"{CP2} --recompute-granularity full"),
    "DP2xPP2": ("tiny", 4, f"{PP2} --decoder-first-pipeline-num-layers 1"),
    "TP2xEP2xETP2": ("tiny-moe", 4, f"{TP2} {EP2}"),
    "CP2xPP2xEP2": ("tiny-moe", 4, f"{CP2} {PP2} {UNEVEN} {EP2} --recompute-granularity full"),
}


def on_trainers(count, function, *arguments, device="cpu"):
    """Returns the first rank's result."""
    multiprocessing.set_forkserver_preload(["tests.training.harness", "transformers.models.qwen3.modeling_qwen3"])
    with tempfile.TemporaryDirectory() as folder:
        own = count, Path(folder), device, function, arguments
        method = "forkserver" if device == "cpu" else "spawn"  # CUDA does not survive a fork
        torch.multiprocessing.start_processes(_one_trainer, own, count, start_method=method)
        return torch.load(Path(folder, "result"), weights_only=False)


def _one_trainer(rank, count, folder, device, function, arguments):
    torch.set_num_threads(1)
    os.environ |= {"NCCL_HOSTID": f"rank-{rank}", "NCCL_IB_DISABLE": "1"}  # lets them share one GPU
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}
    join(dist.FileStore(str(folder / "store"), count), rank, count, torch.device(device), timedelta(minutes=2))
    result = function(*arguments)
    if rank == 0:
        torch.save(result, folder / "result")
    dist.all_reduce(torch.zeros(1))
