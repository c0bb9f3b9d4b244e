"""The prompts of a run: templated, measured, and known to fit."""

import itertools
from pathlib import Path
from typing import Any

from slime.config.sections import DataConfig
from slime.core import heartbeat
from slime.core.errors import UsageError
from slime.data.chat_template import ChatTemplate
from slime.data.loss_masks import MultiTurnLossMaskGenerator
from slime.data.prompt_rows import PromptRow, read_prompt_rows
from slime.data.tokenizer import encode_prompts, load_tokenizer

_ROWS_PER_BATCH = 512
_RENDERER_OPTIONS = ("add_generation_prompt", "chat_template", "continue_final_message", "tokenize")


class PromptSet:
    """A run's prompts, kept as text: a Python int for each token of a million prompts would fill the memory."""

    def __init__(
        self, data: DataConfig, model: Path | Any, context_length: int, limit_name: str = "", is_sft: bool = False
    ) -> None:
        """Read, template and measure the prompts.

        `model` is a model's folder, or its tokenizer. `limit_name` says what limits the prompts, if no flag does.
        With `is_sft`, each conversation is checked and measured as it will be trained.
        """
        self._data, self._limit_name = data, limit_name
        self._tokenizer = load_tokenizer(model, local_files_only=True) if isinstance(model, Path) else model
        self.context_length = min(context_length, data.rollout_max_context_len or context_length)
        self.rows: list[PromptRow] = []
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
        self._load()

    def token_ids(self, rows: list[PromptRow]) -> list[list[int]]:
        texts = [row.prompt if isinstance(row.prompt, str) else self._rendered(row) for row in rows]
        for row, text in zip(rows, texts, strict=True):
            try:
                text.encode()
            except UnicodeEncodeError as error:
                raise UsageError(
                    f"{row.place}: the prompt holds {text[error.start]!r}, half of a character. Remove it."
                ) from None
        heartbeat.beat()
        return encode_prompts(self._tokenizer, texts)

    def _load(self) -> None:
        limit = self._data.rollout_max_prompt_len
        marks = tuple(token.content for token in self._tokenizer.added_tokens_decoder.values() if token.special)
        too_long, templated_twice = [], []
        rows = read_prompt_rows(self._data)
        while batch := list(itertools.islice(rows, _ROWS_PER_BATCH)):
            if self._data.apply_chat_template:
                for row in batch:
                    if isinstance(row.prompt, str) and row.prompt.startswith(marks):
                        templated_twice.append(row.place)
                    row.prompt = self._rendered(row)
            for row, length in zip(batch, map(len, self.token_ids(batch)), strict=True):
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

    def _keep(self, row: PromptRow, length: int) -> None:
        if length >= self.context_length:
            by_flag = self.context_length == self._data.rollout_max_context_len
            owner = "--rollout-max-context-len allows" if by_flag else "the engine accepts"
            raise UsageError(
                f"{row.place}: a prompt of {length} tokens leaves no room for a response within the "
                f"{self.context_length} that {owner}. "
                f"Leave such rows out with --rollout-max-prompt-len {self.context_length - 1} or less."
            )
        self.rows.append(row)
        self.longest = max(self.longest, length)

    def _rendered(self, row: PromptRow) -> str:
        messages = [{"role": "user", "content": row.prompt}] if isinstance(row.prompt, str) else row.prompt
        tools = row.metadata.get("tools")
        try:
            if self._masks:
                self._template.check_tools(tools)
                return self._masks.text_and_spans(messages, tools)[0]
            if self._data.apply_chat_template:
                return self._template.prompt(messages, tools)
            return self._template.rough_prompt(messages, tools)
        except UsageError as error:
            raise UsageError(f"{row.place}: {error}") from None
