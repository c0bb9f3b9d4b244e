"""The one place where an agent's messages become prompt ids, and sampled ids become a reply.

A request that continues an earlier one keeps that one's ids, the sampled ones included, and only its new messages are
encoded. `Renderer.continuation` decides whether it does, by what the chat template makes of the history.
"""

import functools
import itertools
import json
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import jsonschema
import referencing

from slime.agent.chat import IMAGES, ApiError, Reply, Tool, ToolCall, call_of, unsupported
from slime.agent.tool_formats import DEFAULT_FORMAT, FORMATS, ToolFormat, sglang_format
from slime.core.errors import UsageError
from slime.data.chat_template import MARK, QUESTION, ChatTemplate
from slime.data.messages import END_THINK, THINK, Message, Messages, normalize_messages, split_reasoning
from slime.data.tokenizer import encode_prompts, end_token_ids

_PROBE_CALL = ToolCall(MARK, {"x": "y"})
_PROBE_TOOLS: list[Tool] = [
    {"type": "function", "function": {"name": MARK, "description": "?", "parameters": {"type": "object"}}}
]
_RESERVED_OPTIONS = ("messages", "tools", "chat_template", "add_generation_prompt", "continue_final_message")
_RENDERERS_KEPT = 16


@dataclass(frozen=True)
class Prompt:
    """A request's messages as tokens."""

    messages: Messages
    tools: list[Tool]
    new_ids: list[int]  # all of its ids, or those after the reply that it continues
    new_images: list[Any]  # one for each placeholder among those
    opening: str  # the text of the conversation's first request, against which later turns are rendered
    is_thinking: bool  # whether the template has opened the reply's reasoning


@dataclass(frozen=True)
class Sampled:
    text: str
    end: str  # the end token, if one was sampled. It is not in `text`


class Renderer:
    """A model's chat template with one set of options, and the parsers of the model's replies.

    The parsers are SGLang's where they are named. Otherwise the template shows how the model writes calls.
    """

    def __init__(
        self,
        tokenizer: Any,
        options: dict[str, Any] | None = None,
        tool_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        if not tokenizer.chat_template:
            raise UsageError(
                f"An agent needs a chat template, and the tokenizer in {tokenizer.name_or_path} has none. "
                "Put a chat_template.jinja into that folder."
            )
        self._tokenizer, self._options, self._parsers = tokenizer, options or {}, (tool_parser, reasoning_parser)
        self._template, self._source = ChatTemplate(tokenizer, options), str(tokenizer.chat_template)
        self._end_ids = end_token_ids(tokenizer)
        self._special_ids = {number for number, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._reasons = END_THINK in self._source or bool(self._template.reasoning_key)
        self._split = _sglang_split(reasoning_parser) if reasoning_parser else _split if self._reasons else None
        self._takes = functools.cache(self._probe_message)
        self._format = sglang_format(tool_parser) if tool_parser else self._probe_format()
        self._variants = functools.lru_cache(_RENDERERS_KEPT)(self._variant)

    def with_options(self, options: dict[str, Any]) -> "Renderer":
        """Return the renderer for a request's own template options, or refuse one that the template cannot follow."""
        return self._variants(json.dumps(options, sort_keys=True)) if options else self

    def prompt(self, messages: Messages, tools: list[Tool]) -> Prompt:
        """Encode a whole conversation."""
        text, first = self._render(messages, tools), _first_request(messages)
        opening = text if len(first) == len(messages) else self._render(first, tools)
        return Prompt(messages, tools, self._encode(text), _images_of(messages), opening, _is_thinking(text))

    def continuation(self, earlier: Prompt, sampled: Sampled, messages: Messages, tools: list[Tool]) -> Prompt | None:
        """Encode what follows the reply to an earlier prompt. Return None if the history has been rewritten."""
        count = len(earlier.messages)
        if len(messages) <= count or messages[count]["role"] != "assistant":
            return None
        if tools != earlier.tools or messages[:count] != earlier.messages:
            return None
        if self._renders_turns_alike and not _may_drop_reasoning(earlier.messages, messages[count:]):
            # The turns in between change nothing, and rendering them each time would cost the square of their number.
            added = self._added(earlier.opening, _first_request(earlier.messages) + messages[count:], tools)
        else:
            added = self._added(self._render(earlier.messages, tools), messages, tools)
        if added is None or (rest := self._after_reply(added, sampled, earlier)) is None:
            return None
        # The end token comes along, or a SentencePiece tokenizer would begin the rest with a space.
        ids = self._encode(sampled.end + rest)[1:] if sampled.end else self._encode(rest)
        return Prompt(messages, tools, ids, _images_of(messages[count:]), earlier.opening, _is_thinking(added))

    def decode(self, ids: list[int], has_stopped: bool) -> Sampled:
        has_end = bool(ids) and (ids[-1] in self._end_ids or (has_stopped and ids[-1] in self._special_ids))
        decode = functools.partial(self._tokenizer.decode, clean_up_tokenization_spaces=False)
        return Sampled(decode(ids[:-1]), decode(ids[-1:])) if has_end else Sampled(decode(ids), "")

    def parse(self, text: str, tools: list[Tool], is_thinking: bool) -> Reply:
        """Split a reply into reasoning, content and calls. If any call is broken, all stay in the content."""
        reasoning, content = self._split(text, is_thinking) if self._split else ("", text)
        reply = Reply(content, reasoning.strip())
        if not tools:
            return reply
        assert self._format
        try:
            around, calls = self._format.read(content, tools)
        except (ValueError, RecursionError):
            return replace(reply, is_malformed=True)
        if not all(_is_callable(call, tools) for call in calls):
            return replace(reply, is_malformed=True)
        if not calls:
            return reply
        return replace(reply, content="\n".join(filter(None, map(str.strip, around))), calls=tuple(calls))

    def _encode(self, text: str) -> list[int]:
        return encode_prompts(self._tokenizer, [text])[0]

    def _added(self, before: str, messages: Messages, tools: list[Tool]) -> str | None:
        text = self._render(messages, tools)
        return text[len(before) :] if text.startswith(before) else None

    def _after_reply(self, added: str, sampled: Sampled, earlier: Prompt) -> str | None:
        """Return the text after the template's copy of a reply, if that copy says what was sampled."""
        if added.startswith(sampled.text + sampled.end):
            return added[len(sampled.text + sampled.end) :]
        if not sampled.end:  # many templates trim a message
            text, added = sampled.text.strip(), added.lstrip()
            return added[len(text) :] if added.startswith(text) else None
        copy, found, rest = added.partition(sampled.end)
        if not found:
            return None
        # Other whitespace, or another spelling of the same arguments, is no reason to fork.
        ours, theirs = (self.parse(text, earlier.tools, earlier.is_thinking) for text in (sampled.text, copy))
        is_same = (ours.reasoning, ours.content.strip()) == (theirs.reasoning, theirs.content.strip())
        return rest if is_same and ours.calls == theirs.calls else None

    def _render(self, messages: Messages, tools: list[Tool]) -> str:
        if tools and not self._format:
            raise unsupported(
                "tools", "the model writes calls in an unknown format", "Name its parser with --agent-tool-call-parser."
            )
        try:
            messages = self._writable(without_images(messages))
            if tools and not self._template.writes_tools:
                messages, tools = self._with_tools(messages, tools), []
            return self._template.render(self._template.adapt(messages, tools or None), tools or None, True)
        except UsageError as error:
            raise ApiError(str(error), param="messages") from None

    def _writable(self, messages: Messages) -> Messages:
        """Write as plain text whatever the template would drop or refuse: reasoning, calls, or their results."""
        written: Messages = []
        for is_result, run in itertools.groupby(messages, lambda message: message["role"] == "tool"):
            if is_result and not self._takes("result"):
                results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
                written.append({"role": "user", "content": "\n".join(results)})
            else:
                written += map(self._writable_message, run)
        return written

    def _writable_message(self, message: Message) -> Message:
        if not self._reasons and (reasoning := message.pop("reasoning_content", None)):
            message["content"] = f"{THINK}\n{reasoning}\n{END_THINK}\n\n{message['content']}"
        if calls := message.get("tool_calls"):
            # A template without a field for reasoning finds it in the content.
            has_text = message["content"].strip() or (
                "reasoning_content" in message and not self._template.reasoning_key
            )
            if not self._takes("calls", min(len(calls), 2), bool(has_text)):
                text = (self._format or DEFAULT_FORMAT).write([ToolCall(**call["function"]) for call in calls])
                message["content"] = "\n".join(filter(None, [message["content"].rstrip(), text]))
                del message["tool_calls"]
        return message

    def _with_tools(self, messages: Messages, tools: list[Tool]) -> Messages:
        """Describe the tools in the system message, for a template that does not."""
        assert self._format
        schemas = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self._format.write([ToolCall("NAME", {"KEY": "VALUE"})])
        text = f"You have these tools:\n{schemas}\nTo call one, write:\n{example}"
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": text}, *messages]
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]

    def _probe_message(self, kind: str, count: int = 1, has_text: bool = False) -> bool:
        """Return whether the template writes an assistant's `calls` of that shape, or a tool's `result`."""
        messages = [QUESTION, _probe_reply(count, has_text)]
        if kind == "result":
            reply = messages[1] if self._takes("calls", 1, False) else _probe_reply(0, True)
            messages = [QUESTION, reply, {"role": "tool", "content": "!", "tool_call_id": "call00000"}]
        try:
            self._template.adapt(messages, _PROBE_TOOLS)
        except UsageError:
            return False
        return True

    def _probe_format(self) -> ToolFormat | None:
        """Return the format that reads back a call which the template has written."""
        if not self._takes("calls", 1, False):
            return DEFAULT_FORMAT
        text = self._template.render(self._template.adapt([QUESTION, _probe_reply(1, False)], None))
        for candidate in FORMATS.values():
            try:
                if candidate.read(text, _PROBE_TOOLS)[1] == [_PROBE_CALL]:
                    return candidate
            except ValueError:
                continue
        return None

    @functools.cached_property
    def _renders_turns_alike(self) -> bool:
        """Whether the template adds the same text for a turn, whichever turns came before it. Some count them."""
        tools = _PROBE_TOOLS if self._format else []
        thoughts: list[Message] = [{}, {"reasoning_content": "?"}]
        turns = [[_probe_reply(0, True) | thought, QUESTION] for thought in thoughts]
        if tools:
            result = {"role": "tool", "content": "!", "tool_call_id": "call00000"}
            turns += [[_probe_reply(1, False) | thought, result] for thought in thoughts]
        try:
            opening = self._render([QUESTION], tools)
            for middle, last in itertools.product(turns, turns):
                earlier = [QUESTION, *middle, *middle]
                if not _may_drop_reasoning(earlier, last):
                    whole = self._added(self._render(earlier, tools), earlier + last, tools)
                    if whole != self._added(opening, [QUESTION, *last], tools):
                        return False
        except ApiError:
            return False
        return True

    def _variant(self, encoded: str) -> "Renderer":
        options = json.loads(encoded)
        for name, value in options.items():
            is_read = name not in _RESERVED_OPTIONS and re.search(rf"\b{re.escape(name)}\b", self._source)
            if not is_read and not (name == "enable_thinking" and value == self._reasons):
                param = "thinking" if name == "enable_thinking" else name
                raise unsupported(param, f"the model's chat template has no option {name}")
        if self._options | options == self._options:
            return self
        return Renderer(self._tokenizer, self._options | options, *self._parsers)


def without_images(messages: Messages) -> Messages:
    """Return normalized copies of the messages, with only a placeholder for each image."""
    return normalize_messages([message | {IMAGES: None} for message in messages])


def _images_of(messages: Messages) -> list[Any]:
    """Return the images in the order of their placeholders, which for results is that of their calls."""
    return [image for message in normalize_messages(messages) for image in message.get(IMAGES, ())]


def _first_request(messages: Messages) -> Messages:
    """Return the messages before the first reply to a user."""
    has_user = False
    for index, message in enumerate(messages):
        if has_user and message["role"] == "assistant":
            return messages[:index]
        has_user = has_user or message["role"] == "user"
    return messages


def _may_drop_reasoning(earlier: Messages, added: Messages) -> bool:
    """Return whether a template may now drop the reasoning of old turns, as many do when the user speaks again."""
    if all(message["role"] == "tool" for message in added[1:]):
        return False
    return any("reasoning_content" in message or END_THINK in message["content"] for message in earlier)


def _probe_reply(call_count: int, has_text: bool) -> Message:
    calls = [call_of(f"call0000{index}", _PROBE_CALL.name, _PROBE_CALL.arguments) for index in range(call_count)]
    return {"role": "assistant", "content": "!" if has_text else ""} | ({"tool_calls": calls} if calls else {})


def _is_thinking(prompt: str) -> bool:
    return prompt.rstrip().endswith(THINK)


def _split(text: str, is_thinking: bool) -> tuple[str, str]:
    """Return a reply's reasoning and the rest."""
    if END_THINK in text:
        before, reasoning, answer = split_reasoning(text)
        return reasoning, (before + answer).lstrip()
    if is_thinking or text.lstrip().startswith(THINK):  # it was cut off
        return text.lstrip().removeprefix(THINK), ""
    return "", text


def _sglang_split(name: str) -> Callable[[str, bool], tuple[str, str]]:
    from slime.engines.sglang.compat import allow_importing_on_cpu

    allow_importing_on_cpu()
    from sglang.srt.parser.reasoning_parser import ReasoningParser

    if name not in (known := ReasoningParser.DetectorMap):
        raise UsageError(f"SGLang has no reasoning parser {name!r}. Use one of {', '.join(known)}.")

    def split(text: str, is_thinking: bool) -> tuple[str, str]:
        reasoning, rest = ReasoningParser(name, False, is_thinking or None).parse_non_stream(text)
        return reasoning or "", rest or ""

    return split


def _is_callable(call: ToolCall, tools: list[Tool]) -> bool:
    """Return whether a call names a tool, and fits its schema if the tool is `strict`."""
    function = next((tool["function"] for tool in tools if tool["function"]["name"] == call.name), None)
    if function is None or not function.get("strict"):
        return function is not None
    try:
        # With an empty registry, a $ref to a URL is not fetched.
        validator = jsonschema.Draft202012Validator(function.get("parameters") or {}, registry=referencing.Registry())
        return validator.is_valid(call.arguments)
    except Exception as error:  # jsonschema raises anything for a schema that is none
        raise ApiError(f"The schema of the strict tool {call.name} is invalid: {error}", param="tools") from None
