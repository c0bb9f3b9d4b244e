"""What an engine is started with, and how it is reached."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Speculation:
    draft_dir: Path | None  # without one, guesses come from n-grams
    num_steps: int = 3
    topk: int = 1
    num_draft_tokens: int = 4
    max_batch_size: int | None = None  # in a larger batch nothing is guessed
    is_mtp: bool = False  # the draft is the MTP layer of the model in `draft_dir`


@dataclass(frozen=True)
class EngineSpec:
    kind: str  # "sglang" or "embedded"
    model_dir: Path
    device: str = "cpu"
    dtype: str = "float32"
    seed: int = 0
    max_total_tokens: int = 8192
    max_running_requests: int = 64
    releases_memory: bool = True
    speculation: Speculation | None = None
    tp_size: int = 1  # its ranks, on all nodes
    returns_routed_experts: bool = False
    trusts_remote_code: bool = False
    dequantizes: bool = False  # the files are in FP8, and the engine holds what a sync sends
    ties_head: bool | None = None  # in place of tie_word_embeddings in config.json
    sglang_options: dict[str, list[str]] = field(default_factory=dict)
    state_slots: int = 0  # of SGLang's pool of recurrent states
    context_length: int | None = None  # the longest request, if that is far below the model's context
    patience_seconds: float = 600  # slime's longest deadline, before which SGLang must not give up by itself
    node_count: int = 1
    is_frozen: bool = False  # no sync brings its weights, so it reads them itself, and keeps them across a release
    dp_size: int = 1  # groups of DP attention
    reads_images: bool = False
    fp8: bool = False  # a sync brings block-wise FP8 weights, whatever the files hold

    def common_options(self) -> dict[str, list[str]]:
        """Return the server options that both engines take."""
        options: dict[str, object] = {
            "model_path": self.model_dir,
            "dtype": self.dtype,
            "random_seed": self.seed,
            "max_total_tokens": self.max_total_tokens,
            "max_running_requests": self.max_running_requests,
        }
        if self.speculation:
            with_draft = "EAGLE" if self.speculation.is_mtp else "EAGLE3"
            options["speculative_algorithm"] = with_draft if self.draft_dir else "NGRAM"
        if self.speculation and self.draft_dir:
            options["speculative_draft_model_path"] = self.draft_dir
            options["speculative_num_steps"] = self.speculation.num_steps
        switches: dict[str, list[str]] = {"enable_multimodal": []} if self.reads_images else {}
        return {name: [str(value)] for name, value in options.items()} | switches

    def embedded_options(self) -> dict[str, list[str]]:
        options = self.common_options()
        if self.fp8:
            options["quantization"] = ["fp8"]
        if self.is_frozen:
            options["enable_weights_cpu_backup"] = []
        if self.speculation:
            options["speculative_num_steps"] = [str(self.speculation.num_steps)]
            if self.speculation.max_batch_size:
                options["speculative_max_batch_size"] = [str(self.speculation.max_batch_size)]
        return options

    @property
    def draft_dir(self) -> Path | None:
        return self.speculation.draft_dir if self.speculation else None


@dataclass(frozen=True)
class Rendezvous:
    """What a follower needs in order to join an engine's first server."""

    address: str  # host:port
    admin_key: str = field(repr=False)


@dataclass(frozen=True)
class EngineAddress:
    name: str
    url: str
    rpc_path: str  # with a rank appended, the worker RPC's socket; so it works on the engine's node only
    admin_key: str = field(repr=False)
    log_path: Path
    tp_size: int = 1
    local_ranks: range | None = None  # those on the node of `rpc_path`, if the engine has others
    is_follower: bool = False  # `url` is that of a further node's server, which takes no calls
