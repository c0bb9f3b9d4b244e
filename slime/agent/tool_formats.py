"""The ways in which models write tool calls.

The five here need no SGLang, which a laptop lacks, and the tests hold them to its parsers. `sglang_format` gives any of
those. A model may repeat a tag thousands of times, so each reader takes linear time.
"""

import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic_core import from_json

from slime.agent.chat import Tool, ToolCall
from slime.core.errors import UsageError

_OPEN, _CLOSE = "<tool_call>", "</tool_call>"
_DEEPSEEK = "<\uff5ctool\u2581{}\uff5c>".format
_CALLS_BEGIN, _CALLS_END = _DEEPSEEK("calls\u2581begin"), _DEEPSEEK("calls\u2581end")
_CALL_BEGIN, _CALL_END, _SEPARATOR = _DEEPSEEK("call\u2581begin"), _DEEPSEEK("call\u2581end"), _DEEPSEEK("sep")
_LLAMA_START = re.compile(r'<\|python_tag\|>|^(?=\{\s*"(?:name|type)")', re.MULTILINE)
_LLAMA_NEXT = re.compile(r"\s*;?\s*(?=\{)")
_PYTHON_CONSTANTS = {"True": True, "False": False, "None": None}  # as Qwen3.5's template writes them

# The text around the calls, and the calls.
Found = tuple[list[str], list[ToolCall]]


def _write_hermes(calls: Sequence[ToolCall]) -> str:
    return "\n".join(f"{_OPEN}\n{_json({'name': call.name, 'arguments': call.arguments})}\n{_CLOSE}" for call in calls)


@dataclass(frozen=True)
class ToolFormat:
    """`read` raises ValueError for a broken call. `write` is for calls that a chat template cannot write itself."""

    read: Callable[[str, list[Tool]], Found]
    write: Callable[[Sequence[ToolCall]], str] = _write_hermes


def _read_hermes(text: str, tools: list[Tool]) -> Found:
    around, blocks = _between(text, _OPEN, _CLOSE)
    return around, [_json_call(block) for block in blocks]


def _read_qwen3_coder(text: str, tools: list[Tool]) -> Found:
    around, blocks = _between(text, _OPEN, _CLOSE)
    calls = []
    for block in blocks:
        [function] = _between(block, "<function=", "</function>")[1]
        name, parameters = function.split(">", 1)
        pairs = (item.split(">", 1) for item in _between(parameters, "<parameter=", "</parameter>")[1])
        texts = {key: value.removeprefix("\n").removesuffix("\n") for key, value in pairs}
        calls.append(_typed_call(name, texts, tools))
    return around, calls


def _read_glm(text: str, tools: list[Tool]) -> Found:
    around, blocks = _between(text, _OPEN, _CLOSE)
    calls = []
    for block in blocks:
        (name, *rests), keys = _between(block, "<arg_key>", "</arg_key>")
        values = (_between(rest, "<arg_value>", "</arg_value>")[1] for rest in rests)
        texts = {key.strip(): value for key, [value] in zip(keys, values, strict=True)}
        calls.append(_typed_call(name.strip(), texts, tools))
    return around, calls


def _read_deepseek(text: str, tools: list[Tool]) -> Found:
    around, blocks = _between(text, _CALL_BEGIN, _CALL_END)
    calls = []
    for block in blocks:
        name, arguments = block.removeprefix(f"function{_SEPARATOR}").split("```json", 1)
        calls.append(_call(name.strip(), _loads(arguments.strip().removesuffix("```"))))
    return [piece.replace(_CALLS_BEGIN, "").replace(_CALLS_END, "") for piece in around], calls


def _write_deepseek(calls: Sequence[ToolCall]) -> str:
    blocks = (
        f"{_CALL_BEGIN}function{_SEPARATOR}{call.name}\n```json\n{_json(call.arguments)}\n```{_CALL_END}"
        for call in calls
    )
    return _CALLS_BEGIN + "\n".join(blocks) + _CALLS_END


def _read_llama(text: str, tools: list[Tool]) -> Found:
    if not (start := _LLAMA_START.search(text)):
        return [text], []
    position, calls = start.end(), []
    while following := _LLAMA_NEXT.match(text, position):
        position = json.JSONDecoder().raw_decode(text, following.end())[1]
        calls.append(_json_call(text[following.end() : position]))
    if not calls:
        raise ValueError("no JSON follows the tag")
    return [text[: start.start()], text[position:]], calls


def _write_llama(calls: Sequence[ToolCall]) -> str:
    return "; ".join(_json({"name": call.name, "parameters": call.arguments}) for call in calls)


# By the name of SGLang's parser for each.
FORMATS = {
    "qwen25": ToolFormat(_read_hermes),
    "qwen3_coder": ToolFormat(_read_qwen3_coder),
    "glm45": ToolFormat(_read_glm),
    "deepseekv3": ToolFormat(_read_deepseek, _write_deepseek),
    "llama3": ToolFormat(_read_llama, _write_llama),
}
DEFAULT_FORMAT = FORMATS["qwen25"]


@functools.cache
def sglang_format(name: str) -> ToolFormat:
    from slime.engines.sglang.compat import allow_importing_on_cpu

    allow_importing_on_cpu()
    from sglang.srt.entrypoints.openai.protocol import Tool as SGLangTool
    from sglang.srt.function_call.function_call_parser import FunctionCallParser

    if name not in (known := FunctionCallParser.ToolCallParserEnum):
        raise UsageError(f"SGLang has no tool call parser {name!r}. Use one of {', '.join(known)}.")

    def read(text: str, tools: list[Tool]) -> Found:
        parser = FunctionCallParser([SGLangTool(**tool) for tool in tools], name)
        rest, calls = parser.parse_non_stream(text)
        if not calls and parser.has_tool_call(text):
            raise ValueError("the parser has dropped a call")
        return [rest], [_call(call.name, _loads(call.parameters)) for call in calls]

    return ToolFormat(read, FORMATS.get(name, DEFAULT_FORMAT).write)


def _between(text: str, opening: str, closing: str) -> tuple[list[str], list[str]]:
    """Return the pieces of a text outside of pairs of tags, and those inside."""
    first, *pieces = text.split(opening)
    outside, inside = [first], []
    for piece in pieces:
        block, rest = piece.split(closing, 1)
        inside.append(block)
        outside.append(rest)
    return outside, inside


def _json_call(text: str) -> ToolCall:
    if not isinstance(call := _loads(text), dict):
        raise ValueError("a call is no object")
    arguments = call.get("arguments", call.get("parameters", {}))
    return _call(call.get("name"), _loads(arguments) if isinstance(arguments, str) else arguments)


def _call(name: Any, arguments: Any) -> ToolCall:
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("a call needs a name and an object of arguments")
    return ToolCall(name, arguments)


def _typed_call(name: str, texts: dict[str, str], tools: list[Tool]) -> ToolCall:
    """Build a call from a format that does not quote strings, so that only the schema tells "7" from 7."""
    function: dict[str, Any] = next((tool["function"] for tool in tools if tool["function"]["name"] == name), {})
    schemas = (function.get("parameters") or {}).get("properties", {})
    return ToolCall(name, {key: _typed(text, _types_of(schemas.get(key))) for key, text in texts.items()})


def _typed(text: str, types: list[Any]) -> Any:
    word = text.strip()
    if "string" in types and not ("null" in types and word in ("null", "None")):
        return text
    try:
        return _PYTHON_CONSTANTS[word] if word in _PYTHON_CONSTANTS else _loads(word)
    except ValueError:
        return text


def _types_of(schema: Any) -> list[Any]:
    if not isinstance(schema, dict):
        return []
    own = schema.get("type")
    options = schema.get("anyOf") or schema.get("oneOf")
    nested = [kind for option in options for kind in _types_of(option)] if isinstance(options, list) else []
    return (own if isinstance(own, list) else [own]) + nested


def _loads(text: str) -> Any:
    """Parse strict JSON: NaN or half a character could not be sent on to the client."""
    return from_json(text, allow_inf_nan=False)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
