"""Brings the messages and tools of a conversation into one form, whichever API or exporter wrote them."""

import json
import reprlib
import unicodedata
from typing import Any

from slime.core.errors import UsageError

Message = dict[str, Any]
Messages = list[Message]

THINK, END_THINK = "<think>", "</think>"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_ROLES = ("system", "user", "assistant", "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_OTHER_PARTS = ("image", "image_url", "input_image", "audio", "input_audio", "video", "file", "tool_result")
_MASK_KEYS = ("step_loss_mask", "weight")  # the second is that of OpenAI's fine-tuning files


def normalize_messages(messages: Messages) -> Messages:
    """Return copies of the messages with text as content, objects as arguments, and no empty optional fields.

    A tool's result may stay a JSON value. Reasoning that has a field of its own is in `reasoning_content`.
    """
    normalized = []
    for index, message in enumerate(messages):
        try:
            normalized.append(_message(message))
        except ValueError as error:
            raise UsageError(f"Message {index} {error}") from None
    _order_results(normalized)
    return normalized


def normalize_tools(tools: list[Any] | None) -> list[Any] | None:
    """Return the tools' schemas, with those that are JSON text, in whole or in their parameters, as objects."""
    try:
        return [_tool(tool) for tool in tools or ()] or None
    except ValueError as error:
        raise UsageError(f"A tool {error}") from None


def is_trained(message: Message) -> bool:
    return message["role"] == "assistant" and all(message.get(key) != 0 for key in _MASK_KEYS)


def split_reasoning(content: str) -> tuple[str, str, str]:
    """Return an assistant's text before, within and after its reasoning. The prompt may have supplied `<think>`."""
    head, closed, answer = content.partition(END_THINK)
    if not closed:
        return "", "", content
    before, opened, reasoning = head.partition(THINK)
    return (before, reasoning, answer) if opened else ("", head, answer)


def _message(original: Message) -> Message:
    message = {key: value for key, value in original.items() if value is not None}
    role = message["role"]
    if role not in _ROLES and (meant := unicodedata.normalize("NFKC", role).strip(" \t\n.:").lower()) in _ROLES:
        raise ValueError(f"has the role {role!r}. Write it as {meant!r}.")
    for key in _MASK_KEYS:
        if message.get(key, 1) not in (0, 1):
            raise ValueError(f"has the {key} {message[key]!r}. Give it the number 0 or 1.")
    message["content"] = _content(message.get("content", ""), role)
    thoughts = dict.fromkeys(_content(message.pop(key, ""), "assistant") for key in REASONING_KEYS)
    if reasoning := "\n".join(filter(str.strip, thoughts)):
        message["reasoning_content"] = reasoning
    calls, legacy = message.pop("tool_calls", None), message.pop("function_call", None)
    if calls := calls or legacy:
        calls = _decoded(calls)
        message["tool_calls"] = [_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    if not message.get("tool_calls"):
        message.pop("tool_calls", None)
    if role != "assistant" and (reasoning or "tool_calls" in message):
        raise ValueError(f"has reasoning or tool calls, but the role {role!r}. Give them to the assistant.")
    return message


def _content(content: Any, role: str) -> Any:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    if role == "tool" and not any(map(_is_part, parts)):
        return content
    if isinstance(content, int | float) and content == content:  # pandas fills gaps with NaN
        return json.dumps(content)
    return "".join(map(_text_of, parts))


def _is_part(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return (value.get("type") in _TEXT_PARTS and "text" in value) or value.get("type") in _OTHER_PARTS


def _text_of(part: Any) -> str:
    if isinstance(part, dict) and part.get("type", "text") in _TEXT_PARTS and isinstance(part.get("text"), str):
        return part["text"]
    if isinstance(part, str):
        return part
    raise ValueError(
        f"holds {reprlib.repr(part)}, which is not text. Remove it, or write it as text, "
        "as 'reasoning_content', as 'tool_calls', or as a message with the role 'tool'."
    )


def _call(call: Any) -> dict[str, Any]:
    call = _object(call, "tool call")
    function = _object(call.get("function") or call, "tool call")
    if not function.get("name") or not isinstance(function["name"], str):
        raise ValueError(f"has the tool call {reprlib.repr(call)}, which names no function. Give it a 'name'.")
    given: Any = next((function[key] for key in ("arguments", "parameters", "args", "input") if function.get(key)), {})
    plain = {"name": function["name"], "arguments": _object(given, "arguments")}
    # Some templates read a call's fields, and some those of its `function`.
    flat = {} if call.get("function") else plain
    return call | flat | {"type": "function", "function": plain}


def _tool(tool: Any) -> Any:
    if callable(tool):  # transformers makes the schema
        return tool
    tool = _object(tool, "schema")
    if tool.get("function"):
        return tool | {"function": _tool(tool["function"])}
    if isinstance(tool.get("parameters"), str):
        return tool | {"parameters": _object(tool["parameters"] or {}, "parameters")}
    return tool


def _object(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(decoded := _decoded(value), dict):
        raise ValueError(f"has the {what} {reprlib.repr(value)}, which is no JSON object. Write one, or its JSON text.")
    return decoded


def _decoded(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _order_results(messages: Messages) -> None:
    """Sort the results of parallel calls as the calls are. Most templates write no ids, so only order pairs them."""
    for index, message in enumerate(messages, 1):
        ids = [call.get("id") for call in message.get("tool_calls", ())]
        results = messages[index : index + len(ids)]
        if len(ids) > 1 and all(ids) and all(result.get("tool_call_id") in ids for result in results):
            messages[index : index + len(ids)] = sorted(results, key=lambda result: ids.index(result["tool_call_id"]))
