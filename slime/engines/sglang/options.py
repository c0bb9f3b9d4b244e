"""SGLang's command line and environment. Does not import SGLang, which takes many seconds."""

import contextlib
import functools
import hashlib
import importlib.util
import json
import math
import os
import re
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path

from slime.config.flags import FLAGS, suggestion
from slime.config.hardware import gpu_sizes
from slime.config.section import flag_name
from slime.config.support import SGLANG_RESTATEMENTS
from slime.core.durable_files import replacing
from slime.core.errors import UsageError
from slime.core.installation import install_command
from slime.engines.client import WEIGHT_LOADERS
from slime.engines.spec import EngineSpec
from slime.layers.fp8 import quantization_config
from slime.memory.sizes import LARGEST_GRAPH_BATCH

STOCK_ATTENTION_VARIABLE = "SLIME_STOCK_TRITON_ATTENTION"
IMAGES_VARIABLE = "SLIME_ENGINE_READS_IMAGES"  # turns on the workarounds for images
SYNCED_FP8_VARIABLE = "SLIME_SYNCED_FP8"


def sglang_options(spec: EngineSpec) -> dict[str, list[str]]:
    options = {"custom_weight_loader": " ".join(WEIGHT_LOADERS.values()), "skip_server_warmup": "", "sleep_on_idle": ""}
    if spec.device == "cpu":
        options |= {"device": "cpu", "attention_backend": "torch_native", "grammar_backend": "none"}
        options["disable_overlap_schedule"] = ""
    else:
        options["load_format"] = "dummy"  # a sync precedes the first request, so reading weights would be wasted
        # The others rearrange the experts' weights. DeepEP runs unquantized experts only with DeepGEMM.
        uses_deepep = spec.sglang_options.get("moe_a2a_backend") == ["deepep"]
        options["moe_runner_backend"] = "deep_gemm" if uses_deepep else "triton"
        options["mm_feature_transport"] = "cpu"  # else a model with a vision tower keeps 1 GiB for images
        options["mem_fraction_static"] = "0.97"  # out of the way: max_total_tokens sizes the cache
        if not any(re.fullmatch(r"cuda_graph_(max_)?bs(_decode)?", name) for name in spec.sglang_options):
            options["cuda_graph_max_bs_decode"] = str(
                min(spec.max_running_requests // spec.dp_size, LARGEST_GRAPH_BATCH)
            )
        if spec.releases_memory:
            options |= dict.fromkeys(
                ["enable_memory_saver", "enable_draft_weights_cpu_backup", "disable_prefill_cuda_graph"], ""
            )
    if spec.tp_size > 1:
        options["tp_size"] = str(spec.tp_size)
    options["watchdog_timeout"] = str(_own_deadline(spec))
    if spec.context_length:
        options["context_length"] = str(spec.context_length)
    if spec.dp_size > 1:
        options |= {"dp_size": str(spec.dp_size), "enable_dp_attention": ""}
        if spec.device != "cpu":  # the groups step together, so each call would wait a second for those that sleep
            del options["sleep_on_idle"]
    if spec.state_slots:  # or SGLang would give them half of the free memory
        options["max_mamba_cache_size"] = str(spec.state_slots)
    if spec.reads_images:  # the other processor opens a CUDA context of its own, to scale what is scaled already
        options["disable_fast_image_processor"] = ""
    if spec.returns_routed_experts:
        options["enable_return_routed_experts"] = ""
    if spec.dequantizes or spec.fp8:
        options["load_format"] = "dummy"
    if spec.is_frozen:
        options["load_format"] = "auto"
        if "enable_memory_saver" in options:
            options["enable_weights_cpu_backup"] = ""
    if spec.trusts_remote_code:
        options["trust_remote_code"] = ""
    if spec.speculation:
        branches = "speculative_eagle_topk" if spec.draft_dir else "speculative_ngram_max_bfs_breadth"
        options[branches] = str(spec.speculation.topk)
        options["speculative_num_draft_tokens"] = str(spec.speculation.num_draft_tokens)
    if spec.draft_dir:
        is_sent = spec.dequantizes and spec.speculation and spec.speculation.is_mtp  # it could not read FP8
        options["speculative_draft_load_format"] = "dummy" if is_sent else "auto"
    given = {name: words for name, words in spec.sglang_options.items() if name not in SGLANG_RESTATEMENTS}
    # Each request of the rollout says this, and the router drops it.
    preferred = json.loads(given.get("preferred_sampling_params", ["{}"])[0])
    given["preferred_sampling_params"] = [json.dumps({"spaces_between_special_tokens": False} | preferred)]
    if overrides := _config_overrides(spec):
        given["json_model_override_args"] = [json.dumps(overrides, separators=(",", ":"))]
    return spec.common_options() | {name: value.split() for name, value in options.items()} | given


def _own_deadline(spec: EngineSpec) -> int:
    """Return the seconds for SGLang's own deadlines. slime's come first, since their errors name a flag."""
    return math.ceil(spec.patience_seconds) + 10


def _config_overrides(spec: EngineSpec) -> dict[str, object]:
    """Return the keys of config.json that the library replaces, with the user's, or nothing if it replaces none."""
    own: dict[str, object] = {"quantization_config": None} if spec.dequantizes else {}
    if spec.fp8:
        own["quantization_config"] = quantization_config()
    if spec.ties_head is not None:
        own["tie_word_embeddings"] = spec.ties_head
    return own and json.loads(spec.sglang_options.get("json_model_override_args", ["{}"])[0]) | own


def adaptive_options(spec: EngineSpec, folder: Path) -> dict[str, list[str]]:
    """Return the options that stop SGLang's drafting above a batch size. They name a table, written into `folder`."""
    if not (spec.speculation and (largest := spec.speculation.max_batch_size)):
        return {}
    table = {1: {"candidate_steps": [spec.speculation.num_steps]}, largest + 1: {"candidate_steps": [0]}}
    (path := folder / "drafting.json").write_text(json.dumps(table))
    return {"speculative_adaptive": [], "speculative_adaptive_config": [str(path)]}


def sglang_environment(spec: EngineSpec, host: str) -> dict[str, str]:
    environment = {"SGLANG_HOST_IP": host, "GLOO_SOCKET_IFNAME": "lo"}
    environment["SGLANG_HEALTH_CHECK_TIMEOUT"] = str(_own_deadline(spec))
    environment["SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION"] = "false"  # a token would kill a released engine
    if spec.fp8:
        environment[SYNCED_FP8_VARIABLE] = "1"
    if spec.draft_dir:  # SGLang reads any .bin in the draft's folder, and would run the code of one that is a tar
        environment["TORCH_FORCE_WEIGHTS_ONLY_LOAD"] = "1"
        # Published drafts declare 2,048 positions, and SGLang refuses one that has fewer than the policy.
        environment["SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"] = "1"
    if spec.reads_images:
        environment[IMAGES_VARIABLE] = "1"
    if host.startswith("127."):  # else a broadcast has to reach it from another node
        environment["NCCL_SOCKET_IFNAME"] = "lo"
    if spec.device == "cpu":
        # Without a list of cores, SGLang wants a NUMA node for each rank. It binds threads only with its own kernels.
        cores = {"SGLANG_CPU_OMP_THREADS_BIND": "|".join(map(str, range(spec.tp_size)))} if spec.tp_size > 1 else {}
        if "enable_torch_compile" not in spec.sglang_options:  # or the first request would wait for a C++ compiler
            environment["TORCHDYNAMO_DISABLE"] = "1"
        # Its ranks would use NCCL if they could load it, and a CUDA build of torch brings one.
        return environment | cores | {"SGLANG_USE_CPU_ENGINE": "1", "SGLANG_NCCL_SO_PATH": os.devnull}
    environment["SGLANG_ENABLE_TP_MEMORY_INBALANCE_CHECK"] = "false"  # trainers take their share at their own pace
    # As in 1.0.1: NCCL would register a graph's buffers, and a replay can hang once a resume has remapped them.
    environment["NCCL_GRAPH_REGISTER"] = "0"
    if any(name.startswith("triton_attention_") for name in spec.sglang_options):  # they tune SGLang's own kernels
        environment[STOCK_ATTENTION_VARIABLE] = "1"
    # Speculation compiles a few small functions, and torch would keep a worker for each core ever after.
    environment["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    if spec.releases_memory:
        # The draft's backup is pinned once, not on each release.
        environment |= {"SGLANG_MEMORY_SAVER_CUDA_GRAPH": "true", "TMS_RETAIN_CPU_BACKUP": "1"}
    return environment


def check_sglang(option_names: Iterable[str], needs_memory_saver: bool) -> None:
    """Raises unless SGLang is installed and has each of these options."""
    for package in ["sglang"] + ["torch_memory_saver"] * needs_memory_saver:
        if importlib.util.find_spec(package) is None:
            raise UsageError(f"{package} is not installed. Run: {install_command('gpu')}")
    check_option_names(option_names)


def check_option_names(option_names: Iterable[str]) -> None:
    """Raise for a name that SGLang's parser does not know. Without SGLang there is nothing to check against."""
    flags = [flag_name(f"sglang_{name}") for name in option_names]
    spec = importlib.util.find_spec("sglang") if flags else None
    if spec is None or spec.origin is None:
        return
    # Asking takes many seconds, so the answer is cached for each installation. Only a fresh answer refuses a flag.
    key = hashlib.sha256(f"{spec.origin} {os.path.getmtime(spec.origin)}".encode()).hexdigest()[:16]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "slime" / f"sglang-flags-{key}.txt"
    with contextlib.suppress(OSError):
        if set(flags) <= set(cache.read_text().split()):
            return
    if not (known := _ask_sglang_for_flags()):
        return
    with contextlib.suppress(OSError):  # a home that cannot be written only costs time
        cache.parent.mkdir(parents=True, exist_ok=True)
        with replacing(cache, durable=False) as file:
            file.write("\n".join(known).encode())
    for flag in flags:
        if flag not in known:
            raise UsageError(f"Unknown flag {flag}: SGLang has no such option.{suggestion(flag, [*known, *FLAGS])}")


@functools.cache
def _ask_sglang_for_flags() -> list[str]:
    """Return the options of SGLang's parser as --sglang-* flags. A subprocess keeps torch out of the driver."""
    environment = os.environ | ({} if gpu_sizes() else {"SGLANG_USE_CPU_ENGINE": "1"})
    command = [sys.executable, "-m", "slime.engines.sglang.list_options"]
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=True)
    except (subprocess.CalledProcessError, subprocess.TimeoutExpired) as error:
        # The engines may run on other nodes, where SGLang does load. They refuse an unknown option themselves.
        cause = error.stderr.strip().rpartition("\n")[2] if isinstance(error.stderr, str) else error
        print(f"warning: The --sglang-* flags are unchecked, as SGLang does not load here: {cause}", file=sys.stderr)
        return []
    return [f"--sglang-{line[2:]}" for line in done.stdout.splitlines() if line.startswith("--")]
