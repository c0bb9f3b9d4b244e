"""Probes of the GPUs."""

import os
import shutil
import sys
from collections import Counter
from statistics import median_low

import pynvml
import torch

from slime.config.hardware import cuda_runtime_variables, gpu_sizes
from slime.core.units import MIB, format_bytes
from slime.doctor.probe import Finding

_PAUSED_BYTES = 512 * MIB
_FREE_SHARE = 0.9  # of a GPU that nothing else uses


def gpus() -> Finding:
    """Run a GEMM on each GPU, and check its free memory and that nvcc is installed."""
    if not (count := len(gpu_sizes())):
        return _why_none()
    busy = []
    for gpu in range(count):
        square = torch.ones(64, 64, dtype=torch.bfloat16, device=gpu)
        if (square @ square).float().mean().item() != len(square):
            return Finding("fail", f"GPU {gpu} multiplies wrongly.", "Leave it out of CUDA_VISIBLE_DEVICES.")
        free, total = torch.cuda.mem_get_info(gpu)
        if free < _FREE_SHARE * total:
            busy.append(f"GPU {gpu} has only {format_bytes(free)} free.")
    kinds = Counter(f"{torch.cuda.get_device_name(gpu)} ({format_bytes(size)})" for gpu, size in enumerate(gpu_sizes()))
    text = f"{', '.join(f'{number} x {kind}' for kind, number in kinds.items())}, with CUDA {torch.version.cuda}."
    if busy:
        fix = "End the other processes that nvidia-smi lists, or choose GPUs with CUDA_VISIBLE_DEVICES."
        return Finding("warn", " ".join([text, *busy]), fix)
    toolkit = os.environ.get("CUDA_HOME") or "/usr/local/cuda"
    if not (shutil.which("nvcc") or shutil.which("nvcc", path=f"{toolkit}/bin")):
        fix = f"Install the toolkit of CUDA {torch.version.cuda}, and set CUDA_HOME."
        return Finding("warn", f"{text} There is no nvcc, with which SGLang compiles kernels at first use.", fix)
    return Finding("ok", text)


def memory_saver() -> Finding:
    """Pause and resume GPU memory as an engine does: through the preloaded hook, with a CPU backup as for a draft."""
    if not gpu_sizes():
        return Finding("skip", "It needs a GPU.")
    from torch_memory_saver import configure_subprocess
    from torch_memory_saver import torch_memory_saver as saver

    if "torch_memory_saver" not in os.environ.get("LD_PRELOAD", ""):
        with configure_subprocess():
            os.execve(sys.executable, sys.orig_argv, os.environ | cuda_runtime_variables())
    with saver.region(tag="probe", enable_cpu_backup=True):
        block = torch.full((_PAUSED_BYTES,), 7, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()

    def freed_by_a_pause() -> int:
        before = torch.cuda.mem_get_info()[0]
        saver.pause("probe")
        after = torch.cuda.mem_get_info()[0]
        saver.resume("probe")
        return after - before

    freed = median_low(freed_by_a_pause() for _ in range(5))  # other processes may take or free some meanwhile
    text = f"A pause of {format_bytes(_PAUSED_BYTES)} freed {format_bytes(freed)}"
    if freed < _PAUSED_BYTES / 2:
        raise RuntimeError(f"{text}.")
    if not block.min().item() == block.max().item() == 7:
        raise RuntimeError(f"{text}, but the resume did not bring the content back.")
    return Finding("ok", f"{text}, and the resume brought the content back.")


def _why_none() -> Finding:
    """Explain why torch sees no GPU."""
    try:
        pynvml.nvmlInit()
        installed = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError_LibraryNotFound:
        installed = 0
    except pynvml.NVMLError as error:
        fix = "Fix the driver until nvidia-smi works. In a container: --gpus all."
        return Finding("warn", f"NVIDIA's driver does not answer ({error}), so runs use the CPU.", fix)
    if not installed:
        return Finding("ok", "There is none, so runs use the CPU.")
    text = f"Runs use the CPU and none of the {installed} GPU(s), because"
    if torch.version.cuda is None:
        fix = f"Run: pip install --force-reinstall torch=={torch.__version__.partition('+')[0]}"
        return Finding("warn", f"{text} torch {torch.__version__} is built without CUDA.", fix)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return Finding("warn", f"{text} CUDA_VISIBLE_DEVICES is {visible!r}.", "Unset it, or name GPUs in it.")
