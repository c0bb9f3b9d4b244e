"""Renders conversations with a model's chat template, and refuses those of which the template would lose a part.

Templates drop what they do not expect, without an error. To see that, a conversation is rendered a second time with
a marker in place of each text. Rows of one shape share that probe.
"""

import functools
import itertools
import json
from typing import Any

from slime.core.errors import UsageError
from slime.data.messages import (
    END_THINK,
    REASONING_KEYS,
    THINK,
    Message,
    Messages,
    normalize_messages,
    normalize_tools,
    split_reasoning,
)

Tools = list[Any] | None

MARK = "Zq9marker"  # ASCII, which `tojson` leaves alone
QUESTION = {"role": "user", "content": "?"}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "?"}}, "required": ["x"]}
_MARKED_TOOL = {"type": "function", "function": {"name": MARK, "description": "?", "parameters": _PARAMETERS}}
_SHAPES_KEPT = 1024


class ChatTemplate:
    """A tokenizer's chat template, with the arguments of --apply-chat-template-kwargs."""

    def __init__(self, tokenizer: Any, options: dict[str, Any] | None = None) -> None:
        self._tokenizer, self._options = tokenizer, options or {}
        self._whole_shapes: set[str] = set()

    def prompt(self, messages: Messages, tools: Tools) -> str:
        """Return the text that asks the model for its next turn."""
        self.check_tools(tools)
        tools = normalize_tools(tools)
        messages = self.adapt(messages, tools)
        text = self.render(messages, tools, self._options.get("add_generation_prompt", True))
        check_texts(messages, text)
        return text

    def rough_prompt(self, messages: Messages, tools: Tools) -> str:
        """Return a text to measure a conversation by. A plugin may render what the template alone cannot."""
        try:
            return self.prompt(messages, tools)
        except UsageError:
            return self.render(messages, tools, add_generation_prompt=True)

    def render(self, messages: Messages, tools: Tools = None, add_generation_prompt: bool = False) -> str:
        """Return the template's output for the messages as they are."""
        options = {"tools": tools} | self._options | {"add_generation_prompt": add_generation_prompt, "tokenize": False}
        try:
            return self._tokenizer.apply_chat_template(messages, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(
                f"The chat template failed with {type(error).__name__}: {error}. "
                "Fix the row, or --apply-chat-template-kwargs."
            ) from None

    def adapt(self, messages: Messages, tools: Tools) -> Messages:
        """Return the messages in a form of which the template writes every text and tool call."""
        messages = [self._with_reasoning(index, message) for index, message in enumerate(normalize_messages(messages))]
        marked, markers = _marked(messages)
        has_calls = any("tool_calls" in message for message in messages)
        has_values = not all(isinstance(message["content"], str) for message in messages)
        # Templates disagree on whether arguments and results are objects or JSON text, and on `content` beside a call.
        choices = [(False, True) if applies else (False,) for applies in (has_calls, has_calls, has_values)]
        failures = []
        for form in itertools.product(*choices):
            try:
                self._check_shape([_in_form(message, *form) for message in marked], markers, tools)
                return [_in_form(message, *form) for message in messages]
            except UsageError as error:
                failures.append(error)
        raise failures[0]

    def check_tools(self, tools: Tools) -> None:
        if tools and not self.writes_tools:
            raise UsageError(
                "The chat template leaves out the row's tools, so the model would never see them. Describe them in "
                "a message and pass --tool-key '', or use a model whose template writes tools."
            )

    @functools.cached_property
    def writes_tools(self) -> bool:
        return MARK in self.render([QUESTION], [_MARKED_TOOL], add_generation_prompt=True)

    @functools.cached_property
    def reasoning_key(self) -> str | None:
        for key in REASONING_KEYS:
            if MARK in self.render([QUESTION, {"role": "assistant", "content": "!", key: MARK}]):
                return key
        return None

    def _with_reasoning(self, index: int, message: Message) -> Message:
        """Move a message's `reasoning_content` to where the template looks for reasoning."""
        if not (reasoning := message.pop("reasoning_content", None)):
            return message
        if self.reasoning_key:
            return message | {self.reasoning_key: reasoning}
        if END_THINK not in str(self._tokenizer.chat_template):
            raise UsageError(
                f"The chat template has no place for the reasoning of message {index}. "
                f"Write it into the content, as in {THINK}...{END_THINK}, or remove it."
            )
        return message | {"content": f"{THINK}\n{reasoning}\n{END_THINK}\n\n{message['content']}"}

    def _check_shape(self, marked: Messages, markers: dict[str, str], tools: Tools) -> None:
        shape = repr((marked, bool(tools)))
        if shape in self._whole_shapes:
            return
        text, position = self.render(marked, tools), 0
        for marker, what in markers.items():
            if marker not in text:
                raise _lost(what)
            if f"{{'{MARK}': '{marker}'}}" in text or f'\\"{marker}\\"' in text:
                raise UsageError(f"The chat template does not write {what} as JSON. Use a template that does.")
        for index, message in enumerate(marked):
            # Some templates move the leading system prompt into a later turn.
            if message["content"] and (index or message["role"] != "system"):
                position = text.find(_marker(index, "content"), position)
                if position < 0:
                    raise UsageError(f"The chat template moves message {index} before earlier ones. Move it yourself.")
        if len(self._whole_shapes) < _SHAPES_KEPT:
            self._whole_shapes.add(shape)


def check_texts(messages: Messages, text: str) -> None:
    """Refuse a conversation of which the template cut a text because of what it says, such as a second `</think>`."""
    for index, message in enumerate(messages):
        if isinstance(content := message["content"], str):
            before, _, answer = split_reasoning(content) if message["role"] == "assistant" else ("", "", content)
            for piece in before.strip(), answer.strip():
                escaped = (json.dumps(piece, ensure_ascii=ascii_only)[1:-1] for ascii_only in (False, True))
                if piece not in text and not any(spelling in text for spelling in escaped):
                    raise _lost(f"a part of message {index}")


def _lost(what: str) -> UsageError:
    return UsageError(
        f"The chat template leaves out {what}, so the model would never see it. "
        "Rewrite the row without it, or use a model whose template writes it."
    )


def _marker(index: int, field: str) -> str:
    return f"{MARK}{index}{field}Z"


def _marked(messages: Messages) -> tuple[Messages, dict[str, str]]:
    """Return the conversation with a marker for each text, and what each marker stands for."""
    markers: dict[str, str] = {}

    def mark(index: int, field: str, what: str) -> str:
        markers[_marker(index, field)] = f"{what} of message {index} (role {messages[index]['role']!r})"
        return _marker(index, field)

    marked: list[dict[str, Any]] = [item | {key: "?" for key in REASONING_KEYS if key in item} for item in messages]
    for index, message in enumerate(marked):
        if not isinstance(message["content"], str):
            message["content"] = {MARK: mark(index, "content", "the content")}
        else:
            message["content"] = mark(index, "content", "the content") if message["content"].strip() else ""
        calls = []
        for number, call in enumerate(message.get("tool_calls", ())):
            function: dict[str, Any] = {"name": mark(index, f"name{number}", "a tool call"), "arguments": {}}
            if call["function"]["arguments"]:
                function["arguments"] = {MARK: mark(index, f"arguments{number}", "the arguments")}
            calls.append(_with_function(call, function))
        if calls:
            message["tool_calls"] = calls
    return marked, markers


def _in_form(message: Message, arguments_as_text: bool, null_content: bool, result_as_text: bool) -> Message:
    message = dict(message)
    if result_as_text and not isinstance(message["content"], str):
        message["content"] = _json(message["content"])
    if null_content and "tool_calls" in message and not message["content"].strip():
        message["content"] = None
    if arguments_as_text and "tool_calls" in message:
        message["tool_calls"] = [
            _with_function(call, call["function"] | {"arguments": _json(call["function"]["arguments"])})
            for call in message["tool_calls"]
        ]
    return message


def _with_function(call: dict[str, Any], function: dict[str, Any]) -> dict[str, Any]:
    return call | (function if "name" in call else {}) | {"function": function}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)  # Parquet has decimals and dates
