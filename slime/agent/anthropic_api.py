"""Anthropic's messages protocol."""

import json
import secrets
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
from slime.data.messages import Messages

_IGNORED = ("metadata", "service_tier", "cache_control", "inference_geo")
_STOP_REASONS = {"end": "end_turn", "stop_string": "stop_sequence", "length": "max_tokens"}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}
_SIGNATURE = "unsigned"  # clients drop a thinking block that has none


class _Body(Parameters):
    messages: list[Any] = Field(min_length=1)
    system: Any = None
    model: str = ""
    tools: list[Any] = []
    tool_choice: dict[str, Any] = {"type": "auto"}
    max_tokens: int | None = Field(default=None, ge=1)
    stop_sequences: list[Annotated[str, Field(min_length=1)]] = []
    temperature: float | None = Field(default=None, ge=0)
    top_p: float | None = Field(default=None, gt=0, le=1)
    top_k: int | None = Field(default=None, ge=-1)
    thinking: dict[str, Any] | None = None
    stream: bool = False


def read_request(raw: dict[str, Any]) -> ChatRequest:
    body = _Body.read(raw, _IGNORED)
    if (choice := body.tool_choice.get("type")) not in ("auto", "none"):
        raise unsupported("tool_choice", f"to force a call, {NEEDS_A_GRAMMAR}", 'Use the type "auto" or "none".')
    [system] = converted("system", [body.system], text_of)
    messages: Messages = [{"role": "system", "content": system}] if system else []
    messages += [message for several in converted("messages", body.messages, _messages) for message in several]
    if messages[-1]["role"] == "assistant":
        raise ApiError("The last message is the assistant's, and a prefill is not supported. End with the user's.")
    options = {}
    if body.thinking is not None:
        if body.thinking.get("type") not in ("enabled", "adaptive", "disabled"):
            raise ApiError("thinking.type must be enabled, adaptive or disabled.", param="thinking")
        options["enable_thinking"] = body.thinking["type"] != "disabled"
    most_calls = 1 if body.tool_choice.get("disable_parallel_tool_use") else None
    return ChatRequest(
        messages=messages,
        tools=converted("tools", body.tools, _tool),
        most_calls=0 if choice == "none" else most_calls,
        max_tokens=body.max_tokens,
        stop=body.stop_sequences,
        sampling=body.given("temperature", "top_p", "top_k"),
        template_options=options,
        model=body.model,
        streams=body.stream,
    )


def write_reply(request: ChatRequest, completion: Completion) -> dict[str, Any]:
    reply = completion.reply
    blocks: list[dict[str, Any]] = []
    if reply.reasoning:
        blocks.append({"type": "thinking", "thinking": reply.reasoning, "signature": _SIGNATURE})
    if reply.content or not reply.calls:
        blocks.append({"type": "text", "text": reply.content})
    blocks += [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments} for call in reply.calls]
    uses_tools = reply.calls and completion.finish != "length"
    return {
        "id": f"msg_{secrets.token_hex(12)}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": blocks,
        "stop_reason": "tool_use" if uses_tools else _STOP_REASONS[completion.finish],
        "stop_sequence": None if uses_tools else completion.stop_string,
        "usage": {"input_tokens": completion.prompt_tokens, "output_tokens": completion.reply_tokens},
    }


def write_events(request: ChatRequest, completion: Completion) -> Iterator[Event]:
    whole = write_reply(request, completion)
    ending = {name: whole[name] for name in ("stop_reason", "stop_sequence")}
    start: dict[str, Any] = {"content": [], "usage": whole["usage"] | {"output_tokens": 0}}
    yield _event("message_start", message=whole | dict.fromkeys(ending) | start)
    for index, block in enumerate(whole["content"]):
        empty, deltas = _in_parts(block)
        yield _event("content_block_start", index=index, content_block=block | empty)
        for delta in deltas:
            yield _event("content_block_delta", index=index, delta=delta)
        yield _event("content_block_stop", index=index)
    yield _event("message_delta", delta=ending, usage=whole["usage"])
    yield _event("message_stop")


def write_error(error: ApiError) -> dict[str, Any]:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


def _event(name: str, **fields: Any) -> Event:
    return name, {"type": name} | fields


def _in_parts(block: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, Any]]]:
    """Return the fields that are empty when a block's stream starts, and the deltas that fill them."""
    if block["type"] == "tool_use":
        return {"input": {}}, [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    names = ("thinking", "signature") if block["type"] == "thinking" else ("text",)
    return dict.fromkeys(names, ""), [{"type": f"{name}_delta", name: block[name]} for name in names]


def _messages(given: dict[str, Any]) -> Messages:
    """Convert one message. Each tool result in it becomes a message of its own."""
    role, content = given["role"], given["content"]
    if role not in ("user", "assistant", "system"):
        raise ValueError(f"has the role {role!r}. Use user or assistant.")
    if isinstance(content, str):
        return [{"role": role, "content": content}]
    results: Messages = []
    thoughts, calls, others = [], [], []
    for block in content:
        if block["type"] == "tool_result":
            results.append(result := message_of("tool", block.get("content")) | {"tool_call_id": block["tool_use_id"]})
            if block.get("is_error"):  # chat templates have no such field
                result["content"] = f"Error: {result['content']}"
        elif block["type"] == "tool_use":
            calls.append(call_of(block["id"], block["name"], block["input"]))
        elif block["type"] == "thinking":
            thoughts.append(block["thinking"])
        else:
            others.append(block)
    message = message_of(role, others)
    if thoughts:
        message["reasoning_content"] = "\n".join(thoughts)
    if calls:
        message["tool_calls"] = calls
    return results if results and len(results) == len(content) else [*results, message]


def _tool(given: dict[str, Any]) -> Tool:
    if given.get("type") not in (None, "custom"):
        raise ValueError(f"is Anthropic's own {given['type']!r}. Describe it with an input_schema, or leave it out.")
    function = {"name": given["name"], "description": given.get("description", ""), "parameters": given["input_schema"]}
    return tool_of(function | ({"strict": True} if given.get("strict") else {}))
