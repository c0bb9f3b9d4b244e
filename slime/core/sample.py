"""One response to one prompt, as plugins see it."""

import base64
import copy
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from enum import Enum
from typing import Any, cast

import numpy as np

SOURCE_NAME = "source_name"  # in the metadata, if --prompt-data has several sources


@dataclass
class SpecInfo:
    """Speculation counts, summed over a sample's requests."""

    spec_accept_token_num: int = 0
    spec_draft_token_num: int = 0
    spec_verify_ct: int = 0
    completion_token_num: int = 0

    def add(self, meta_info: dict[str, Any]) -> None:
        # SGLang has used both spellings.
        self.spec_accept_token_num += meta_info.get(
            "spec_num_correct_drafts", meta_info.get("spec_accept_token_num", 0)
        )
        self.spec_draft_token_num += meta_info.get("spec_num_proposed_drafts", meta_info.get("spec_draft_token_num", 0))
        self.spec_verify_ct += meta_info.get("spec_verify_ct", 0)
        self.completion_token_num += meta_info.get("completion_tokens", 0)


@dataclass
class PrefixCacheInfo:
    cached_tokens: int = 0
    total_prompt_tokens: int = 0

    def add(self, meta_info: dict[str, Any]) -> None:
        self.cached_tokens += meta_info.get("cached_tokens", 0)
        self.total_prompt_tokens += meta_info.get("prompt_tokens", 0)


@dataclass
class Sample:
    """A prompt with one response. Plugins may attach further attributes; `to_dict` and `from_dict` keep them."""

    class Status(Enum):
        PENDING = "pending"
        COMPLETED = "completed"
        TRUNCATED = "truncated"
        ABORTED = "aborted"
        FAILED = "failed"

    group_index: int | None = None
    index: int | None = None
    rollout_id: int | None = None  # names a trajectory, not a round
    session_id: str | None = None

    prompt: str | list[dict[str, Any]] = ""
    label: Any = None
    metadata: dict[str, Any] = field(default_factory=dict)
    apply_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    multimodal_inputs: dict[str, Any] | None = None
    multimodal_train_inputs: dict[str, Any] | None = None
    multimodal_train_input_id: str | None = None

    tokens: list[int] = field(default_factory=list)  # prompt and response
    response: str = ""
    response_length: int = 0
    reward: float | dict[str, Any] | None = None
    status: Status = Status.PENDING
    weight_versions: list[str] = field(default_factory=list)
    non_generation_time: float = 0.0

    # One entry per response token. No mask means that every token is trained on.
    loss_mask: list[int] | None = None
    rollout_log_probs: list[float] | None = None
    teacher_log_probs: list[float] | None = None

    remove_sample: bool = False
    train_metadata: dict[str, Any] | None = None
    generate_function_path: str | None = None
    custom_rm_path: str | None = None
    rollout_routed_experts: Any = None
    rollout_top_p_token_ids: Any = None
    rollout_top_p_token_offsets: Any = None

    spec_info: SpecInfo = field(default_factory=SpecInfo)
    prefix_cache_info: PrefixCacheInfo = field(default_factory=PrefixCacheInfo)
    # With --max-staleness: [version, start, end] for each run of response tokens that one set of weights sampled.
    # It is no field, so that only such a sample has it in a dump.
    weight_version_spans = cast(list[list[Any]] | None, None)
    # Likewise, with --agent-function-path: the messages that `tokens` hold, and the counts of the sample's episode.
    agent_messages = cast(list[dict[str, Any]] | None, None)
    agent_episode = cast(dict[str, int] | None, None)

    @property
    def is_earlier_fork(self) -> bool:
        """Whether a later sample ends this one's episode, and stands for it wherever episodes are counted."""
        return self.agent_episode is not None and self.agent_episode["sample"] < self.agent_episode["forks"]

    @property
    def effective_response_length(self) -> int:
        return self.response_length if self.loss_mask is None else int(sum(self.loss_mask))

    def get_reward_value(self, args: Namespace) -> Any:
        reward: Any = self.reward
        key = self.source_args(args).reward_key
        return reward[key] if key else reward

    def source_args(self, args: Namespace) -> Namespace:
        """Return `args`, or a copy with the options that this sample's source has of its own."""
        for options in getattr(args, "prompt_options", None) or ():
            if len(options) > 1 and options["name"] == (self.metadata or {}).get(SOURCE_NAME):
                args = copy.copy(args)
                vars(args).update({key: options[key] for key in options if key != "name"}, prompt_options=None)
        return args

    def append_response_tokens(
        self,
        args: Namespace | None = None,
        *,
        tokens: Sequence[int] | None = None,
        log_probs: Sequence[float] | None = None,
        trainable: bool = True,
        meta_info: dict[str, Any] | None = None,
        text: str | None = None,
        update_terminal_info: bool = True,
    ) -> None:
        """Extends all per-token fields together. Tokens that the model did not sample are not `trainable`."""
        tokens = [] if tokens is None else tokens
        count = len(tokens)
        if not trainable and log_probs is not None:
            raise ValueError("Tokens that are not trainable have no log-probs. Leave log_probs out.")
        if trainable and count != (0 if log_probs is None else len(log_probs)):
            raise ValueError(f"Each of the {count} trainable tokens needs one log-prob. Pass log_probs.")
        if count and trainable and self.rollout_log_probs is None and self.effective_response_length:
            raise ValueError("The response already has trainable tokens without log-probs. Set rollout_log_probs.")
        if self.loss_mask is None:
            self.loss_mask = [1] * self.response_length
        if self.rollout_log_probs is None:
            self.rollout_log_probs = [0.0] * self.response_length
        self.tokens = [*self.tokens, *tokens]  # a copy: the samples of a group may share their prompt's list
        self.loss_mask.extend([int(trainable)] * count)
        self.rollout_log_probs.extend([0.0] * count if log_probs is None else log_probs)
        self.response_length += count
        self.response += text or ""
        if meta_info and meta_info.get("routed_experts"):
            self._note_routing(meta_info["routed_experts"], getattr(args, "moe_router_topk", None))
        if meta_info is not None and update_terminal_info:
            self._note_reply(meta_info, self.response_length - count)

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {
            "status": self.status.value,
            "spec_info": asdict(self.spec_info),
            "prefix_cache_info": asdict(self.prefix_cache_info),
        }

    @staticmethod
    def from_dict(data: dict[str, Any]) -> "Sample":
        sample = Sample()
        vars(sample).update(data)
        sample.status = Sample.Status(data.get("status", "pending"))
        for name, kind in ("spec_info", SpecInfo), ("prefix_cache_info", PrefixCacheInfo):
            counts = data.get(name) or {}
            setattr(sample, name, kind(**{item.name: counts.get(item.name, 0) for item in fields(kind)}))
        return sample

    def _note_routing(self, encoded: str, topk: int | None) -> None:
        """Store a reply's routed experts, which cover all tokens but the last.

        Without `topk`, layers stay flattened.
        """
        experts, rows = np.frombuffer(bytearray(base64.b64decode(encoded)), np.int32), len(self.tokens) - 1
        if rows < 1 or experts.size % (rows * (topk or 1)):
            raise ValueError(f"{experts.size} routed experts do not fit {rows + 1} tokens. Send all tokens so far.")
        self.rollout_routed_experts = experts.reshape((rows, -1, topk) if topk else (rows, -1))

    def _note_reply(self, meta_info: dict[str, Any], offset: int) -> None:
        self.spec_info.add(meta_info)
        self.prefix_cache_info.add(meta_info)
        if spans := meta_info.get("weight_version_spans"):
            self.weight_versions += [version for version, _, _ in spans]
            shifted = [[version, offset + start, offset + end] for version, start, end in spans]
            self.weight_version_spans = [*(self.weight_version_spans or ()), *shifted]
        elif "weight_version" in meta_info:
            self.weight_versions.append(meta_info["weight_version"])
        if reason := meta_info.get("finish_reason"):
            self.status = _STATUS_OF_FINISH_REASON[reason["type"]]


_STATUS_OF_FINISH_REASON = {
    "stop": Sample.Status.COMPLETED,
    "length": Sample.Status.TRUNCATED,
    "abort": Sample.Status.ABORTED,
}
