"""OpenAI's chat completions protocol."""

import json
import secrets
import time
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from slime.agent.chat import (
    NEEDS_A_GRAMMAR,
    ApiError,
    ChatRequest,
    Completion,
    Event,
    Parameters,
    Tool,
    call_of,
    converted,
    message_of,
    text_of,
    tool_of,
    unsupported,
)
from slime.data.messages import Message

_IGNORED = "user metadata store service_tier safety_identifier prompt_cache_key prompt_cache_retention".split()
_CHANGES_THE_POLICY = "the tokens would not come from the policy that is trained"
# For each parameter, the only value that is accepted, and why.
_FIXED: dict[str, tuple[Any, str]] = {
    "n": (1, "a request has one reply"),
    "seed": (None, "the episodes of a group must differ, and --seed seeds them"),
    "frequency_penalty": (0, _CHANGES_THE_POLICY),
    "presence_penalty": (0, _CHANGES_THE_POLICY),
    "logit_bias": ({}, _CHANGES_THE_POLICY),
    "logprobs": (False, "log-probs go to the trainer only"),
    "top_logprobs": (0, "log-probs go to the trainer only"),
    "response_format": ({"type": "text"}, NEEDS_A_GRAMMAR),
    "modalities": (["text"], "the model writes only text"),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_Stop = Annotated[str, Field(min_length=1)]


class _Body(Parameters):
    messages: list[Any] = Field(min_length=1)
    model: str = ""
    tools: list[Any] = []
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: list[_Stop] | _Stop = []
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    stream: bool = False
    stream_options: dict[str, bool] = {}
    reasoning_effort: str | None = None
    # As SGLang and vLLM take them.
    top_k: int | None = Field(default=None, ge=-1)
    chat_template_kwargs: dict[str, Any] = {}


def read_request(raw: dict[str, Any]) -> ChatRequest:
    for name, (accepted, reason) in _FIXED.items():
        if raw.get(name) not in (None, accepted):
            raise unsupported(name, reason)
    body = _Body.read(raw, [*_IGNORED, *_FIXED])
    if body.tool_choice not in ("auto", "none"):
        raise unsupported("tool_choice", f"to force a call, {NEEDS_A_GRAMMAR}", 'Use "auto" or "none".')
    effort = {"enable_thinking": False} if body.reasoning_effort == "none" else body.given("reasoning_effort")
    most_calls = None if body.parallel_tool_calls else 1
    return ChatRequest(
        messages=converted("messages", body.messages, _message),
        tools=converted("tools", body.tools, _tool),
        most_calls=0 if body.tool_choice == "none" else most_calls,
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=[body.stop] if isinstance(body.stop, str) else body.stop,
        sampling=body.given("temperature", "top_p", "top_k"),
        template_options=effort | body.chat_template_kwargs,
        model=body.model,
        streams=body.stream,
        streams_usage=body.stream_options.get("include_usage", False),
    )


def write_reply(request: ChatRequest, completion: Completion) -> dict[str, Any]:
    reply = completion.reply
    message = reply.message()
    finish = "length" if completion.finish == "length" else "stop"
    if reply.calls:
        calls = [call_of(call.id, call.name, json.dumps(call.arguments, ensure_ascii=False)) for call in reply.calls]
        message |= {"content": reply.content or None, "tool_calls": calls}
        finish = "length" if finish == "length" else "tool_calls"
    return {
        "id": f"chatcmpl-{secrets.token_hex(12)}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": 0, "message": message, "logprobs": None, "finish_reason": finish}],
        "usage": {
            "prompt_tokens": completion.prompt_tokens,
            "completion_tokens": completion.reply_tokens,
            "total_tokens": completion.prompt_tokens + completion.reply_tokens,
        },
    }


def write_events(request: ChatRequest, completion: Completion) -> Iterator[Event]:
    whole = write_reply(request, completion)
    [choice], usage = whole.pop("choices"), whole.pop("usage")
    whole["object"], message = "chat.completion.chunk", choice["message"]
    deltas: list[dict[str, Any]] = [{"role": "assistant", "content": None if message["content"] is None else ""}]
    deltas += [{name: message[name]} for name in ("reasoning_content", "content") if message.get(name)]
    deltas += [{"tool_calls": [{"index": index} | call]} for index, call in enumerate(message.get("tool_calls", ()))]
    for delta in deltas:
        yield None, whole | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield None, whole | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if request.streams_usage:
        yield None, whole | {"choices": [], "usage": usage}
    yield None, "[DONE]"


def write_error(error: ApiError) -> dict[str, Any]:
    kind = "invalid_request_error" if error.status < 500 else "server_error"
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


def _message(given: dict[str, Any]) -> Message:
    if (role := _ROLES.get(given["role"])) is None:
        raise ValueError(f"has the role {given['role']!r}. Use one of {', '.join(_ROLES)}.")
    message = message_of(role, given.get("content"))
    if reasoning := given.get("reasoning_content") or given.get("reasoning"):
        message["reasoning_content"] = text_of(reasoning)
    if calls := given.get("tool_calls"):
        message["tool_calls"] = [
            call_of(call.get("id"), call["function"]["name"], call["function"].get("arguments")) for call in calls
        ]
    if given.get("function_call") or given.get("audio"):
        raise ValueError("has a function_call or audio, which the endpoint does not take. Use text and tool_calls.")
    for name in "tool_call_id", "name":
        if given.get(name):
            message[name] = text_of(given[name])
    return message


def _tool(given: dict[str, Any]) -> Tool:
    if given["type"] != "function":
        raise ValueError(f"has the type {given['type']!r}, and the endpoint takes only functions. Leave it out.")
    return tool_of(given["function"])
