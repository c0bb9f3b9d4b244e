"""Finds the assistant's tokens in a conversation, for SFT."""

import functools
import os
import re
from typing import Any

from slime.core.errors import UsageError
from slime.data.chat_template import MARK, QUESTION, ChatTemplate, Tools, check_texts
from slime.data.messages import END_THINK, THINK, Message, Messages, is_trained, normalize_tools, split_reasoning

_TYPES = ("qwen", "qwen3", "qwen3_5", "distill_qwen")
_MARKED_TURN = {"role": "assistant", "content": MARK}
_TAG = r"<[^<>\s]+>"  # a control token that the tokenizer does not list as special
_CALL_ENDS = ("<|eom_id|>", "<|call|>")  # Llama 3 and gpt-oss end a turn of tool calls with a token of its own


class MultiTurnLossMaskGenerator:
    """Builds the loss mask of a conversation, which is rendered and encoded once, as the model will see it.

    A turn is found by rendering the conversation with a marker in its place. That asks the template itself, so all
    values of `tokenizer_type` work alike, and no text within a message can be taken for the start of a turn.
    """

    def __init__(
        self, tokenizer: Any, tokenizer_type: str = "qwen", apply_chat_template_kwargs: dict[str, Any] | None = None
    ) -> None:
        if tokenizer_type not in _TYPES:
            raise UsageError(f"The loss mask type {tokenizer_type!r} is unknown. Use one of {', '.join(_TYPES)}.")
        if not tokenizer.chat_template:
            raise UsageError(f"The tokenizer of {tokenizer.name_or_path} has no chat template. Give it one for SFT.")
        self.tokenizer, self.tokenizer_type = tokenizer, tokenizer_type
        self.template = ChatTemplate(tokenizer, apply_chat_template_kwargs)
        asked, prompted = (self.template.render([QUESTION], None, prompt) for prompt in (False, True))
        # What the model is given before it writes: its header and, in some templates, the opening of its reasoning.
        given = prompted[_common_length(asked, prompted) :]
        self._header = given.partition(THINK)[0]
        self._opening = given.removeprefix(self._header)
        before, _, tail = self.template.render([QUESTION, _MARKED_TURN]).partition(MARK)
        self._last_lead = before.rpartition(self._header)[2] if self._header else ""
        self._has_end = bool(tail.strip())
        specials = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
        token = rf"\s*(?:{'|'.join([*specials, _TAG])})"
        # Whatever the template writes before its end-of-turn token is a part of the end.
        to_special = re.match(rf"(?s).*?(?:{'|'.join(specials) or '(?!)'})", tail)
        end = re.escape(to_special[0] if to_special else tail.rstrip())
        self._end_of_turn = re.compile(f"{end}|{token}" if self._has_end else f"{token}|{re.escape(tail)}")

    def get_loss_mask(self, messages: Messages, tools: Tools = None) -> tuple[list[int], list[int]]:
        """Return the token ids, and a mask with 1 for each that the assistant wrote, its end-of-turn included."""
        text, spans = self.text_and_spans(messages, tools)
        trained = bytearray(len(text))
        for start, end in spans:
            trained[start:end] = b"\1" * (end - start)
        encoded = self.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        # Some tokenizers give a token of spaces no width.
        mask = [int(1 in trained[min(start, end - 1) : end]) for start, end in encoded["offset_mapping"]]
        return encoded["input_ids"], mask

    def get_response_lengths(self, loss_masks: list[list[int]]) -> list[int]:
        """Return each response's length, counted from its first trained token."""
        return [len(mask) - mask.index(1) if 1 in mask else 0 for mask in loss_masks]

    def text_and_spans(self, messages: Messages, tools: Tools) -> tuple[str, list[tuple[int, int]]]:
        """Return the conversation's text, and the range of characters of each turn that is trained."""
        tools = normalize_tools(tools)
        messages = self.template.adapt(messages, tools)
        if any("tool_calls" in message for message in messages):
            self.template.check_tools(tools)
        text, spans = self.template.render(messages, tools), []
        for index, message in enumerate(messages):
            if not is_trained(message):
                continue
            start, end = self._span(text, messages, index, tools)
            if index == len(messages) - 1:
                turn = self._last_turn(text[start:end], messages, tools)
                text, end = text[:start] + turn + text[end:], start + len(turn)
            if text.startswith(self._opening, start):
                start += len(self._opening)
            spans.append((start, end))
        check_texts(messages, text)
        return text, spans

    def _span(self, text: str, messages: Messages, index: int, tools: Tools) -> tuple[int, int]:
        marked = [*messages[:index], _MARKED_TURN, *messages[index + 1 :]]
        before, found, after = self.template.render(marked, tools).partition(MARK)
        ending = self._ending(after)
        rest, lead = after.removeprefix(ending), self._lead(before)
        start, end = len(before) - len(lead or ""), len(text) - len(rest)
        # A template may take the first message for the user's, whatever its role.
        is_misplaced = self._header and lead is None and all(other["role"] == "system" for other in messages[:index])
        tail = rest if "tool_calls" in messages[index] else after  # calls may end otherwise
        if is_misplaced or not (found and text.startswith(before[:start]) and text.endswith(tail) and start <= end):
            raise UsageError(
                f"Cannot tell where message {index} lies in the chat template's output, because the text around it "
                "depends on it. Use a template that writes each turn by itself, or set sample.loss_mask in a plugin."
            )
        if lead and END_THINK in lead and text.startswith(lead.rstrip(), start) and not _skips_thought(messages[index]):
            start += _common_length(lead, text[start:end])  # the template's empty block, not the assistant's
        self._check_end(text[start:end], ending.strip(), messages, index)
        return start, end

    def _ending(self, text: str) -> str:
        found = self._end_of_turn.match(text)
        return found[0] if found else ""

    def _lead(self, before: str) -> str | None:
        """Return what the template wrote between a turn's header and its content, or None if it has no header."""
        if not self._header:
            return None
        if before.endswith(self._header + self._last_lead):
            return self._last_lead
        return self._earlier_lead if before.endswith(self._header + self._earlier_lead) else None

    @functools.cached_property
    def _earlier_lead(self) -> str:
        before = self.template.render([QUESTION, _MARKED_TURN, QUESTION]).partition(MARK)[0]
        return before.rpartition(self._header)[2]

    def _check_end(self, turn: str, ending: str, messages: Messages, index: int) -> None:
        if not ending:
            return
        if self._has_end:
            is_ended = turn.endswith((ending, *_CALL_ENDS)) and turn.count(ending) <= 1 + str(messages[index]).count(
                ending
            )
        else:  # the next turn's header ends it, and only a user's or a tool's stops the model
            is_ended = index + 1 < len(messages) and messages[index + 1]["role"] not in ("assistant", "system")
        if not is_ended:
            raise UsageError(
                f"The chat template does not close message {index} with one end-of-turn token, so the model would not "
                'learn where to stop. Give that message "step_loss_mask": 0, or use a template that ends each turn.'
            )

    def _last_turn(self, turn: str, messages: Messages, tools: Tools) -> str:
        """Complete the last turn: DeepSeek-R1's template drops even its reasoning, and GLM's gives it no end."""
        message = messages[-1]
        content = message["content"] or ""
        if END_THINK not in turn:
            reasoning = ""
            if END_THINK in content:
                reasoning = content.removesuffix(content.rpartition(END_THINK)[2].lstrip())
                reasoning = reasoning if THINK in reasoning else self._opening + reasoning
            elif "reasoning_content" in message and message["reasoning_content"].strip() not in turn:
                reasoning = f"{THINK}\n{message['reasoning_content']}\n{END_THINK}\n\n"
            turn = reasoning + turn.lstrip() if reasoning else turn
        if not self._has_end:
            reply = {"role": "tool" if "tool_calls" in message else "user", "content": "?"}
            ending = self._ending(self.template.render([*messages[:-1], _MARKED_TURN, reply], tools).partition(MARK)[2])
            if ending.strip():
                turn = turn.rstrip() + ending
        return turn


def _common_length(first: str, second: str) -> int:
    return len(os.path.commonprefix([first, second]))  # noqa: RUF071 (these are not paths)


def _skips_thought(message: Message) -> bool:
    """Return whether the assistant itself wrote an empty block of reasoning."""
    content = message["content"] or ""
    return END_THINK in content and not split_reasoning(content)[1].strip()
