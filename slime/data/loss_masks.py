"""Finds the assistant's tokens in a conversation, for SFT."""

import re
from typing import Any

from slime.core.errors import UsageError

Messages = list[dict[str, Any]]

_TYPES = ("qwen", "qwen3", "qwen3_5", "distill_qwen")
_MARK = "\ue000turn\ue001"  # private-use characters
_THINK, _END_THINK = "<think>", "</think>"


class MultiTurnLossMaskGenerator:
    """Builds the loss mask of a conversation, which is rendered and encoded once, as the model will see it.

    A turn is found by rendering the conversation with a marker in its place. That asks the template itself, so all
    values of `tokenizer_type` work alike, and no text within a message can be taken for the start of a turn.
    """

    def __init__(self, tokenizer: Any, tokenizer_type: str = "qwen") -> None:
        if tokenizer_type not in _TYPES:
            raise UsageError(f"The loss mask type {tokenizer_type!r} is unknown. Use one of {', '.join(_TYPES)}.")
        if not tokenizer.chat_template:
            raise UsageError(f"The tokenizer of {tokenizer.name_or_path} has no chat template. Give it one for SFT.")
        self.tokenizer, self.tokenizer_type = tokenizer, tokenizer_type
        specials = [re.escape(token.content) for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._end_of_turn = re.compile(rf"(?:\s*(?:{'|'.join(specials) or '(?!)'}))?")
        question = [{"role": "user", "content": "?"}]
        asked, prompted = (self._render(question, None, add_generation_prompt=prompt) for prompt in (False, True))
        # What the model is given before it writes: its header and, in some templates, the opening of its reasoning.
        self._given = prompted.removeprefix(asked) if prompted.startswith(asked) else ""
        self._header = self._given.partition(_THINK)[0]

    def get_loss_mask(self, messages: Messages, tools: list[Any] | None = None) -> tuple[list[int], list[int]]:
        """Return the token ids, and a mask with 1 for each that the assistant wrote, its end-of-turn included."""
        text, spans = self._render(messages, tools), []
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or message.get("step_loss_mask") == 0:
                continue
            start, end = self._span(text, messages, index, tools)
            if index == len(messages) - 1 and _END_THINK not in text[start:end]:
                reasoning = self._reasoning(message)  # DeepSeek-R1's template drops even that of the last turn
                turn = reasoning + text[start:end].lstrip() if reasoning else text[start:end]
                text, end = text[:start] + turn + text[end:], start + len(turn)
            opening = self._given.removeprefix(self._header)
            spans.append((start + len(opening) * text.startswith(opening, start), end))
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

    def _span(self, text: str, messages: Messages, index: int, tools: list[Any] | None) -> tuple[int, int]:
        message = messages[index]
        marked = [*messages[:index], {"role": "assistant", "content": _MARK}, *messages[index + 1 :]]
        before, found, after = self._render(marked, tools).partition(_MARK)
        rest = self._end_of_turn.sub("", after, count=1)
        # The mark may have got an empty <think> block from the template. That is not the assistant's writing.
        start = len(before)
        thinks = message.get("reasoning_content") or _END_THINK in str(message.get("content"))
        if (thinks or not text.startswith(before)) and self._header in before:
            start = before.rindex(self._header) + len(self._header)
        end = len(text) - len(rest)
        if not (found and text.startswith(before[:start]) and text.endswith(rest) and start <= end):
            raise UsageError(
                f"Cannot tell where message {index} lies in the chat template's output, because the text around it "
                "depends on it. Use a template that writes each turn by itself, or set sample.loss_mask in a plugin."
            )
        return start, end

    def _reasoning(self, message: dict[str, Any]) -> str:
        content = message.get("content")
        if not isinstance(content, str) or _END_THINK not in content:
            return ""
        reasoning = content.removesuffix(content.rpartition(_END_THINK)[2].lstrip())
        return reasoning if _THINK in reasoning else self._given.removeprefix(self._header) + reasoning

    def _render(self, messages: Messages, tools: list[Any] | None, **options: Any) -> str:
        try:
            return self.tokenizer.apply_chat_template(messages, tools=tools or None, tokenize=False, **options)
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(f"The chat template failed with {type(error).__name__}: {error}. Fix the row.") from None
