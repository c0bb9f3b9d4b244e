"""A chat request and its reply, in the form that both protocols are converted to and from."""

import itertools
import reprlib
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from slime.core.image_tokens import PLACEHOLDER
from slime.data.messages import Message, Messages

Body = TypeVar("Body", bound="Parameters")
Tool = dict[str, Any]  # as in OpenAI's protocol, which is what chat templates expect
Event = tuple[str | None, Any]  # of a stream: its name, if the protocol has names, and its data

IMAGES = "images"  # the key of a message's images, for each of which its text has a placeholder
NEEDS_A_GRAMMAR = "it needs constrained sampling, whose tokens do not come from the policy that is trained"


class ApiError(Exception):
    """A request that is not served. Each protocol writes it in its own form."""

    def __init__(self, message: str, status: int = 400, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code


class ContextFull(ApiError):
    def __init__(self, tokens: int, limit: int) -> None:
        # Agents look for the providers' phrases to know when to compact.
        super().__init__(
            f"prompt is too long: {tokens} tokens > {limit - 1} maximum. The maximum context length is {limit} tokens, "
            "with the reply. Shorten the conversation, or raise --rollout-max-context-len.",
            param="messages",
            code="context_length_exceeded",
        )
        self.tokens = tokens


@dataclass(frozen=True)
class ChatRequest:
    messages: Messages
    tools: list[Tool] = field(default_factory=list)
    most_calls: int | None = None  # in the reply
    max_tokens: int | None = None
    stop: list[str] = field(default_factory=list)
    sampling: dict[str, float] = field(default_factory=dict)  # temperature, top_p and top_k, where given
    template_options: dict[str, Any] = field(default_factory=dict)
    model: str = ""
    streams: bool = False
    streams_usage: bool = False


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = field(default="", compare=False)


@dataclass(frozen=True)
class Reply:
    content: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    is_malformed: bool = False  # it tried a call that cannot be made, which stays in `content`

    def message(self) -> Message:
        message: Message = {"role": "assistant", "content": self.content}
        if self.reasoning:
            message["reasoning_content"] = self.reasoning
        if self.calls:
            message["tool_calls"] = [call_of(call.id, call.name, call.arguments) for call in self.calls]
        return message


@dataclass(frozen=True)
class Completion:
    reply: Reply
    finish: Literal["end", "stop_string", "length"]
    prompt_tokens: int
    reply_tokens: int
    stop_string: str | None = None


class Parameters(BaseModel):
    """The body of a request. A parameter that a subclass does not declare is refused."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @classmethod
    def read(cls: type[Body], body: dict[str, Any], ignored: Collection[str]) -> Body:
        """Validate a body. The `ignored` parameters are those that change nothing in a reply."""
        try:
            return cls.model_validate({k: v for k, v in body.items() if v is not None and k not in ignored})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            if problem["type"] == "extra_forbidden":
                raise unsupported(name, "the endpoint does not implement it") from None
            raise ApiError(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}.", param=name) from None

    def given(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if (value := getattr(self, name)) is not None}


def unsupported(param: str, reason: str, fix: str = "Leave it out.") -> ApiError:
    return ApiError(f"{param} is not supported: {reason}. {fix}", param=param, code="unsupported_parameter")


def converted(name: str, items: Iterable[Any], convert: Callable[[Any], Any]) -> list[Any]:
    """Convert each item of a parameter, and name the one that does not have the protocol's shape."""
    results = []
    for index, item in enumerate(items):
        try:
            results.append(convert(item))
        except KeyError as error:
            raise ApiError(f"{name}[{index}] lacks the field {error}.", param=name) from None
        except (TypeError, AttributeError):
            raise ApiError(f"{name}[{index}] is malformed: {reprlib.repr(item)}.", param=name) from None
        except ValueError as error:
            raise ApiError(f"{name}[{index}] {error}", param=name) from None
    return results


def text_of(content: Any) -> str:
    """Return the text of a message's content, which is a string or a list of parts in both protocols."""
    if content is None or isinstance(content, str):
        return content or ""
    for part in content:
        if part["type"] != "text":
            raise ValueError(f"has a part of type {part['type']!r}, which the endpoint does not take there. Remove it.")
    return "\n".join(part["text"] for part in content)


def message_of(role: str, content: Any) -> Message:
    """Return a message with its text. A user's or a tool's may also have images, in either protocol's form."""
    if role not in ("user", "tool") or not isinstance(content, list):
        return {"role": role, "content": text_of(content)}
    pieces: list[str] = []
    sources: list[Any] = []
    for are_images, parts in itertools.groupby(content, lambda part: part["type"] in ("image_url", "image")):
        run = list(parts)
        pieces.append(PLACEHOLDER * len(run) if are_images else text_of(run))
        sources += map(_source_of, run) if are_images else ()
    return {"role": role, "content": "".join(pieces)} | ({IMAGES: sources} if sources else {})


def _source_of(part: dict[str, Any]) -> str:
    """Return an image's URL or data URI."""
    given = part["image_url" if part["type"] == "image_url" else "source"]
    given = {"url": given} if isinstance(given, str) else given
    if given.get("detail") == "low":
        raise ValueError("asks for an image in low detail. Scale it down, or set --image-max-pixels.")
    if given.get("type") == "file":
        raise ValueError("names an image by its file_id, and the endpoint keeps no files. Send it as base64.")
    source = f"data:{given['media_type']};base64,{given['data']}" if given.get("type") == "base64" else given["url"]
    if not isinstance(source, str):
        raise TypeError
    return source


def call_of(call_id: Any, name: Any, arguments: Any) -> dict[str, Any]:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def tool_of(function: dict[str, Any]) -> Tool:
    schema = function.get("parameters") or {}
    if not isinstance(function["name"], str) or not isinstance(schema.get("properties", {}), dict):
        raise TypeError
    return {"type": "function", "function": function}
