"""The prompts of a run: measured, known to fit, and templated when they are taken."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, overload

from slime.config.sections import DataConfig
from slime.core import heartbeat
from slime.core.errors import UsageError
from slime.core.image_tokens import PLACEHOLDER
from slime.data.chat_template import ChatTemplate, Tools
from slime.data.image_processor import PromptImages
from slime.data.loss_masks import MultiTurnLossMaskGenerator
from slime.data.messages import Messages
from slime.data.prompt_lengths import FramedTemplate, TokenCounter
from slime.data.prompt_rows import PromptRow, read_prompt_rows
from slime.data.tokenizer import encode_prompts, load_tokenizer

_ROWS_PER_BATCH = 512
_RENDERER_OPTIONS = ("add_generation_prompt", "chat_template", "continue_final_message", "tokenize")


class _LazyRows(Sequence[PromptRow]):
    def __init__(self, rows: list[PromptRow], prepare: Callable[[PromptRow], PromptRow]) -> None:
        self._rows, self._prepare = rows, prepare

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, index: int) -> PromptRow: ...

    @overload
    def __getitem__(self, index: slice) -> list[PromptRow]: ...

    def __getitem__(self, index: int | slice) -> PromptRow | list[PromptRow]:
        if isinstance(index, slice):
            return list(map(self._prepare, self._rows[index]))
        return self._prepare(self._rows[index])


class PromptSet:
    """A run's prompts. `raw_rows` are those that fit, as the file has them, and `rows` templates each on access."""

    def __init__(
        self, data: DataConfig, model: Path | Any, context_length: int, limit_name: str = "", is_sft: bool = False
    ) -> None:
        """Read, check and measure the prompts.

        `model` is a model's folder, or its tokenizer. `limit_name` says what limits the prompts, if no flag does.
        With `is_sft`, each conversation is checked and measured as it will be trained.
        """
        self._data, self._limit_name = data, limit_name
        self._tokenizer = load_tokenizer(model, local_files_only=True) if isinstance(model, Path) else model
        self.context_length = min(context_length, data.rollout_max_context_len or context_length)
        self.raw_rows: list[PromptRow] = []
        self.rows: Sequence[PromptRow] = _LazyRows(self.raw_rows, self._prepared)
        self.longest = 0
        self.notices: list[str] = []
        if data.apply_chat_template and not self._tokenizer.chat_template:
            name = self._tokenizer.name_or_path
            raise UsageError(f"The tokenizer in {name} has no chat template. Leave --apply-chat-template out.")
        options = data.apply_chat_template_kwargs
        self._template = ChatTemplate(self._tokenizer, options)
        self._masks = (
            MultiTurnLossMaskGenerator(self._tokenizer, apply_chat_template_kwargs=options) if is_sft else None
        )
        source = str(self._tokenizer.chat_template)
        if unread := [name for name in options if name not in source and name not in _RENDERER_OPTIONS]:
            self.notices.append(f"The chat template does not read {', '.join(unread)} of --apply-chat-template-kwargs.")
        reads_images = data.multimodal_keys is not None
        self._images = PromptImages(data, Path(self._tokenizer.name_or_path)) if reads_images else None
        self._load()
        if (column := (data.multimodal_keys or {}).get("image")) and not any(row.images for row in self.raw_rows):
            self.notices.append(f"No prompt has an image, in the column '{column}' of --multimodal-keys or elsewhere.")

    def token_ids(self, rows: Sequence[PromptRow]) -> list[list[int]]:
        """Return the ids of items of `rows`."""
        texts = [row.prompt if isinstance(row.prompt, str) else _text_of(row, self._render) for row in rows]
        return encode_prompts(self._tokenizer, texts)

    def _prepared(self, row: PromptRow) -> PromptRow:
        """Return a row as its samples get it. What is slow or large is done here, and not at the start."""
        row = self._images.decoded(row) if self._images else row
        return replace(row, prompt=_text_of(row, self._render)) if self._data.apply_chat_template else row

    def _load(self) -> None:
        limit = self._data.rollout_max_prompt_len
        marks = tuple(token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        too_long, templated_twice = [], []
        template = FramedTemplate(self._render, self._template_source())
        counter = TokenCounter(self._tokenizer)
        rows = read_prompt_rows(self._data)
        while batch := list(itertools.islice(rows, _ROWS_PER_BATCH)):
            heartbeat.beat()
            if self._data.apply_chat_template:
                texts = [_text_of(row, template.text) for row in batch]
                templated_twice += [
                    row.place
                    for row in batch
                    if isinstance(row.prompt, str) and row.prompt.replace(PLACEHOLDER, " ").startswith(marks)
                ]
            else:
                texts = [row.prompt if isinstance(row.prompt, str) else _text_of(row, template.text) for row in batch]
            for row, length in zip(batch, self._lengths(batch, texts, counter), strict=True):
                if limit and length > limit:
                    too_long.append(row.place)
                else:
                    self._keep(row, length)
        flags = "--rollout-max-prompt-len"
        if self._data.rollout_max_context_len:
            flags += " or --rollout-max-context-len"
        flags = self._limit_name or flags
        if not self.rows:
            raise UsageError(f"All {len(too_long)} prompts have more than {limit} tokens. Raise {flags}.")
        if too_long:
            self.notices.append(
                f"{len(too_long)} of {len(too_long) + len(self.rows)} prompts have more than {limit} tokens "
                f"({flags}) and are left out. The first is {too_long[0]}."
            )
        if templated_twice:
            self.notices.append(
                f"{len(templated_twice)} prompts seem to be in chat format already, and --apply-chat-template wraps "
                f"them again. The first is {templated_twice[0]}."
            )

    def _lengths(self, rows: list[PromptRow], texts: list[str], counter: TokenCounter) -> list[int]:
        """Return each text's tokens, or 0 for one that cannot be longer than a prompt that is already kept."""
        matters, for_images = [], self._images.added_tokens(rows) if self._images else [0] * len(rows)
        for row, text, added in zip(rows, texts, for_images, strict=True):
            try:
                matters.append(not counter.is_within(text, len(text.encode()), self.longest - added))
            except UnicodeEncodeError as error:
                raise UsageError(
                    f"{row.place}: the prompt holds {text[error.start]!r}, half of a character. Remove it."
                ) from None
        lengths = iter(counter.lengths(list(itertools.compress(texts, matters))))
        return [next(lengths) + added if matter else 0 for matter, added in zip(matters, for_images, strict=True)]

    def _keep(self, row: PromptRow, length: int) -> None:
        if length >= self.context_length:
            by_flag = self.context_length == self._data.rollout_max_context_len
            owner = "--rollout-max-context-len allows" if by_flag else "the engine accepts"
            raise UsageError(
                f"{row.place}: a prompt of {length} tokens leaves no room for a response within the "
                f"{self.context_length} that {owner}. "
                f"Leave such rows out with --rollout-max-prompt-len {self.context_length - 1} or less."
            )
        self.raw_rows.append(row)
        self.longest = max(self.longest, length)

    def _template_source(self) -> str:
        """Return the text of every template that may render a row. A tokenizer may have one more for tools."""
        own = self._tokenizer.chat_template or ""
        given = self._data.apply_chat_template_kwargs.get("chat_template") or ""
        return "".join([*own.values(), given] if isinstance(own, dict) else [own, given])

    def _render(self, messages: Messages, tools: Tools) -> str:
        if self._masks:
            self._template.check_tools(tools)
            return self._masks.text_and_spans(messages, tools)[0]
        if self._data.apply_chat_template:
            return self._template.prompt(messages, tools)
        return self._template.rough_prompt(messages, tools)


def _text_of(row: PromptRow, render: Callable[[Messages, Tools], str]) -> str:
    messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
    try:
        return render(messages, row.metadata.get("tools"))
    except UsageError as error:
        raise UsageError(f"{row.place}: {error}") from None
