"""The bodies of requests, with SGLang's names and defaults. A field that is not here is refused."""

from typing import Any, Literal

from aiohttp import web
from pydantic import BaseModel, ConfigDict, Field, field_validator

Tag = Literal["weights", "kv_cache", "cuda_graph"]


class Refusal(Exception):
    """A request that the engine will not serve. The reply is a 400 with this message."""


def error_response(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)


class Message(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class SamplingParams(Message):
    temperature: float = Field(default=1.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    top_k: int = -1
    sampling_seed: int | None = None
    max_new_tokens: int | None = Field(default=128, ge=0)
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    no_stop_trim: bool = False
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # as in SGLang, it means nothing to a `tokenizer.json`

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @field_validator("top_k")
    @classmethod
    def _off_or_positive(cls, top_k: int) -> int:
        if top_k != -1 and top_k < 1:
            raise ValueError("must be -1 (off) or at least 1")
        return top_k


class Generate(Message):
    input_ids: list[int] | None = None
    text: str | None = None
    image_data: list[str] | str | None = None
    sampling_params: SamplingParams = SamplingParams()
    return_logprob: bool = False
    logprob_start_len: int = Field(default=-1, ge=-1)  # from where on the prompt's log-probs are wanted
    return_routed_experts: bool = False
    rid: str | None = None
    stream: bool = False
    # sglang-router adds these to every request.
    model: str | None = None
    log_metrics: bool = True
    no_logs: bool = False
    background: Literal[False] = False
    return_bytes: Literal[False] = False
    return_entropy: Literal[False] = False
    return_hidden_states: Literal[False] = False
    return_text_in_logprobs: Literal[False] = False


class Abort(Message):
    rid: str | None = None
    abort_all: bool = False


class Pause(Message):
    mode: Literal["abort"] = "abort"


class Occupation(Message):
    tags: list[Tag] | None = None


class CheckWeights(Message):
    action: Literal["checksum"] = "checksum"


class UpdateWeights(Message):
    serialized_named_tensors: list[str]  # by rank; never unpickled
    load_format: str | None = None
    flush_cache: bool = True  # nothing is cached once the last request has ended
    disable_draft_model: bool | None = None  # `load_format` names the one model that is meant


class UpdateVersion(Message):
    new_version: str
    abort_all_requests: bool = True
