"""Workarounds for SGLang. Each is for 0.5.17 and 1.0.1, unless it says otherwise."""

import importlib.abc
import importlib.machinery
import importlib.util
import inspect
import os
import sys
import traceback
import types
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

from slime.models import model_families

# SGLang imports these GPU packages at start-up, and calls nothing of theirs for a text model on a CPU.
_GPU_PACKAGES = {"torchvision": "0.28.0", "sgl_kernel": "0.4.5"}


def hide_megatron() -> None:
    """Stop SGLang from importing Megatron, which would put torch_memory_saver in a mode without CUDA graphs."""
    sys.modules["megatron"] = None  # type: ignore[assignment]


def allow_importing_on_cpu() -> None:
    absent = {name: version for name, version in _GPU_PACKAGES.items() if importlib.util.find_spec(name) is None}
    sys.meta_path.append(_AbsentPackages(absent))


def allow_running_on_cpu() -> None:
    allow_importing_on_cpu()
    torch.cuda.synchronize = lambda device=None: None  # /weights_checker calls it on any device


def shard_on_cpu_as_on_gpu() -> None:
    """Stop SGLang from padding heads and MLPs for its CPU kernels, where on a GPU it replicates KV heads."""
    from sglang.srt.configs import update_config

    update_config.adjust_config_with_unaligned_cpu_tp = lambda model_config, *_: model_config


def allow_experts_on_cpu() -> None:
    """Replace SGLang's top-k routing kernels, and the pinned memory in which it records routed experts."""
    from sglang.srt.layers.moe import topk
    from sglang.srt.state_capturer import base

    def choose(hidden_states: Any, gating_output: Any, topk: int, renormalize: bool, **_: Any) -> Any:
        weights, experts = gating_output.float().softmax(-1).topk(topk)
        return weights / weights.sum(-1, keepdim=True) if renormalize else weights, experts.int()

    def unpinned(*size: Any, pin_memory: bool = False, allocator: Any = None, **options: Any) -> torch.Tensor:
        return zeros(*size, **options)

    zeros, topk.fused_topk = torch.zeros, choose
    topk.biased_grouped_topk = inspect.unwrap(topk.biased_grouped_topk_impl)  # without torch.compile
    if hasattr(base, "ALLOC_MEMORY_FUNCS"):  # 1.0.1
        base.ALLOC_MEMORY_FUNCS = {"cpu": unpinned}
    else:
        base.BaseHostCache.__init__ = mock.patch("torch.zeros", unpinned)(base.BaseHostCache.__init__)


def allow_expert_parallelism_on_cpu() -> None:
    """Let SGLang's plain MoE skip the experts of other ranks, whose ids are -1."""
    from sglang.srt.layers.moe import fused_moe_native

    def own_experts_only(layer: Any, hidden: torch.Tensor, routing: Any, config: Any) -> Any:
        if layer.moe_ep_size == 1:
            return forward(layer, hidden, routing, config)
        weights, experts, logits = routing
        is_own, output = experts >= 0, torch.zeros_like(hidden)
        if is_own.any():  # each choice becomes a token of its own, with one expert
            tokens, choices = is_own.nonzero()[:, 0], (weights[is_own][:, None], experts[is_own][:, None], logits)
            output.index_add_(0, tokens, forward(layer, hidden[tokens], choices, config))
        return output

    forward, fused_moe_native.moe_forward_native = fused_moe_native.moe_forward_native, own_experts_only


def allow_mla_on_cpu() -> None:
    """Run MLA in its absorbed form, which alone needs no kernel of SGLang's, and let it do without YaRN."""
    from sglang.srt.layers.rotary_embedding import factory
    from sglang.srt.models.deepseek_common import attention_backend_handler as handlers

    def rope(*arguments: Any) -> Any:
        is_scaled = arguments[5] is not None
        return scaled_rope(*arguments) if is_scaled else factory.get_rope(*arguments[:8])

    scaled_rope, factory.get_rope_cpu = factory.get_rope_cpu, rope
    handlers.AttentionBackendRegistry.register("torch_native", lambda *_: handlers.AttnForwardMethod.MLA)


def allow_dp_attention_on_cpu() -> None:
    """Replace the Triton, NCCL and pinned memory with which groups share tokens, and shorten an idle sleep."""
    from sglang.srt.distributed.parallel_state import GroupCoordinator
    from sglang.srt.layers import dp_attention
    from sglang.srt.layers.attention.torch_native_backend import TorchNativeAttnBackend
    from sglang.srt.managers.scheduler_components.idle_sleeper import IdleSleeper
    from sglang.srt.model_executor.forward_batch_info import ForwardBatch

    def copy_rows(target: torch.Tensor, source: torch.Tensor, _: int, start: Any, count: Any, in_source: bool) -> None:
        shifted, first = slice(int(start), int(start + count)), slice(int(count))
        target[first if in_source else shifted] = source[shifted if in_source else first]

    def unpinned(values: Any, pin_memory: bool = False, **options: Any) -> torch.Tensor:
        return tensor(values, **options)

    def reduce_scatterv(group: Any, rows: torch.Tensor, output: torch.Tensor, sizes: list[int]) -> torch.Tensor:
        torch.distributed.all_reduce(total := rows.clone(), group=group.device_group)
        return output.copy_(total.split(sizes)[group.rank_in_group])

    tensor, dp_attention.memcpy_triton = torch.tensor, copy_rows
    ForwardBatch.prepare_mlp_sync_batch = mock.patch("torch.tensor", unpinned)(ForwardBatch.prepare_mlp_sync_batch)
    TorchNativeAttnBackend.get_cuda_graph_seq_len_fill_value = lambda _: 1
    GroupCoordinator.all_gather_into_tensor = GroupCoordinator._all_gather_into_tensor
    GroupCoordinator.reduce_scatter_tensor = GroupCoordinator._reduce_scatter_tensor
    GroupCoordinator.reduce_scatterv = reduce_scatterv
    IdleSleeper.maybe_sleep = lambda sleeper: sleeper.poller.poll(20)  # the groups step together


def match_nccl_settings() -> None:
    """Turn off NCCL's cuMem allocator and NVLS in a trainer, before it uses NCCL, as SGLang does in its ranks.

    The ranks of a sync's group have to agree on both. NVLS is also untried where each rank sees only its own GPU.
    """
    for name in "NCCL_CUMEM_ENABLE", "NCCL_NVLS_ENABLE":
        os.environ.setdefault(name, "0")


def refresh_router_copies(model: torch.nn.Module, only_missing: bool = False) -> None:
    """Remake the float32 copy of each GLM router's weight. SGLang makes it on first use, and no load updates it."""
    for module in model.modules():
        if hasattr(module, "_weight_fp32") and (module._weight_fp32 is None or not only_missing):
            module._weight_fp32 = module.get_parameter("weight").data.float()


def synchronize_before_releases() -> None:
    """Make a release wait for the GPU. SGLang unmaps the weights while its backup of their buffers is still queued."""
    from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterReal as Adapter

    def synchronized(adapter: Any, tag: str) -> None:
        torch.cuda.synchronize()
        pause(adapter, tag)

    pause, Adapter.pause = Adapter.pause, synchronized


def restore_graph_state_on_resume() -> None:
    """Keep what a CUDA graph's replay reads across a release, as 1.0.1 does. For 0.5.17.

    That is the content of the graphs' pool, and the zeros in the row of `req_to_token` that pads a batch.
    """
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Updater
    from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterReal as Adapter

    if hasattr(Updater, "_select_runners"):  # 1.0.1
        return

    def capture_with_backup(adapter: Any, **options: Any) -> Any:
        return capture(adapter, **options | {"enable_cpu_backup": True})

    def resume_and_zero_padding(updater: Any, request: Any) -> Any:
        reply = resume(updater, request)
        if not request.tags or "kv_cache" in request.tags:
            with torch.inference_mode():
                updater.tp_worker.model_runner.req_to_token_pool.req_to_token[0].zero_()  # a draft shares this pool
        return reply

    capture, Adapter.cuda_graph = Adapter.cuda_graph, capture_with_backup
    resume, Updater.resume_memory_occupation = Updater.resume_memory_occupation, resume_and_zero_padding


def wait_for_all_ranks_at_a_switch() -> None:
    """End a release or a resume with a barrier. 0.5.17 replies as soon as an engine's first rank is done."""
    from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager as Updater

    def with_barrier(switch: Any) -> Any:
        def switch_and_wait(updater: Any, request: Any) -> Any:
            reply = switch(updater, request)
            torch.distributed.barrier(updater.tp_cpu_group)
            return reply

        return switch_and_wait

    if not hasattr(Updater, "_select_runners"):  # 1.0.1 has the barrier
        Updater.release_memory_occupation = with_barrier(Updater.release_memory_occupation)
        Updater.resume_memory_occupation = with_barrier(Updater.resume_memory_occupation)


def report_any_refused_flush() -> None:
    """Fail a flush that any group of DP attention refuses. SGLang returns the first reply, though others are busy."""
    from sglang.srt.managers.communicator import FanOutCommunicator

    async def refusals_first(communicator: Any, request: Any) -> Any:
        replies = await call(communicator, request)
        is_flush = type(request).__name__ == "FlushCacheReqInput"
        return sorted(replies, key=lambda reply: reply.success) if is_flush else replies

    call, FanOutCommunicator.__call__ = FanOutCommunicator.__call__, refusals_first


def flush_image_embeddings() -> None:
    """Make /flush_cache empty the cache of the vision tower's outputs too, which would outlive a weight update."""
    from sglang.srt.managers import mm_utils
    from sglang.srt.managers.scheduler import Scheduler

    def flush_all(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        if mm_utils.embedding_cache is not None:
            mm_utils.embedding_cache.clear()
        return flush(scheduler, *arguments, **options)

    flush, Scheduler.flush_cache = Scheduler.flush_cache, flush_all


def rotate_qwen3_5_by_three_axes() -> None:
    """Take Qwen3.5's attention off the fused kernel that, in 0.5.17, reads only the first of M-RoPE's positions."""
    from sglang.srt.models.qwen3_5 import Qwen3_5AttentionDecoderLayer as Layer
    from sglang.version import __version__

    if __version__.startswith("0."):
        Layer.forward_prepare_cuda_fused = Layer.forward_prepare_native


def register_configs() -> None:
    """Let transformers read the configs of the families that it does not know, without the publishers' code."""
    from transformers import CONFIG_MAPPING, AutoConfig

    for name, family in model_families().items():
        if family.transformers_type and name not in CONFIG_MAPPING:
            base = CONFIG_MAPPING[family.transformers_type]
            config = globals()[f"{name}_config"] = type(f"{name}_config", (base,), {"model_type": name})  # for pickle
            config.__module__ = __name__
            AutoConfig.register(name, config)


def read_rope_in_either_form() -> None:
    """Let the configs of Qwen3-Next and Qwen3.5 take RoPE's keys from inside `rope_parameters` or from beside it.

    Each reads only the form of its published files. For a Qwen3-Next that transformers 5 has saved, the base would
    become 10,000.
    """
    from sglang.srt.configs.qwen3_next import Qwen3NextConfig

    def initialized(config: Any, *arguments: Any, **values: Any) -> None:
        rope = values.pop("rope_parameters", None) or values.get("rope_scaling") or {"rope_type": "default"}
        rope.setdefault("rope_theta", values.get("rope_theta", 10000.0))
        beside = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        initialize(config, *arguments, **values | beside | {"rope_scaling": rope})

    initialize, Qwen3NextConfig.__init__ = Qwen3NextConfig.__init__, initialized


def number_routers() -> None:
    """Tell MiniMax's routers their layer. Without it, each records its routed experts over those of all layers."""
    from sglang.srt.model_loader import loader

    def numbered(*arguments: Any, **options: Any) -> Any:
        model = initialize(*arguments, **options)
        for module in model.modules():
            if type(module).__name__ == "MiniMaxM2MoE":
                module.topk.layer_id = module.layer_id
        return model

    initialize, loader._initialize_model = loader._initialize_model, numbered


def draft_token_maps(draft: Any) -> dict[str, torch.Tensor]:
    """Return the draft's token map and its worker's copy, which drafting reads. Neither is a buffer."""
    if not hasattr(draft, "hot_token_id"):  # an MTP layer has the whole vocabulary
        return {}
    maps = {"hot_token_id": draft.hot_token_id, "worker.hot_token_id": _calling_draft_worker().hot_token_id}
    return {name: tensor for name, tensor in maps.items() if tensor is not None}


def _calling_draft_worker() -> Any:
    """Find the draft's worker through the call stack, since SGLang gives a loader only the model."""
    for frame, _ in traceback.walk_stack(None):
        speculator = getattr(frame.f_locals.get("self"), "draft_worker", None)
        if hasattr(worker := getattr(speculator, "draft_worker", None), "hot_token_id"):
            return worker
    return types.SimpleNamespace(hot_token_id=None)  # raising here would kill the server


class _Uncallable(type):
    """A name from an absent package: fine in an import or an annotation, an error when it is used."""

    def __getattr__(cls, name: str) -> Any:
        return _uncallable(cls.__name__, name)

    def __call__(cls, *args: Any, **kwargs: Any) -> None:
        raise RuntimeError(f"SGLang called {cls.__name__}, which needs a GPU installation.")


def _uncallable(owner: str, name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    if name == "_do_native_uint8_resize_on_cpu":  # 1.0.1 asks torchvision this on import
        return lambda _mode: False
    return _Uncallable(f"{owner}.{name}", (), {})


class _AbsentPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, versions: dict[str, str]) -> None:
        self._versions = versions

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: types.ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        absent = fullname.split(".")[0] in self._versions
        return importlib.machinery.ModuleSpec(fullname, self, is_package=True) if absent else None

    def exec_module(self, module: types.ModuleType) -> None:
        vars(module).update(
            __version__=self._versions[module.__name__.split(".")[0]],
            __getattr__=lambda name: _uncallable(module.__name__, name),
        )
