"""The prompts of a run: templated, measured, and known to fit."""

import itertools
from pathlib import Path
from typing import Any

from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.data.prompt_rows import PromptRow, read_prompt_rows
from slime.data.tokenizer import encode_prompts, load_tokenizer, render_prompt

_ROWS_PER_BATCH = 512


class PromptSet:
    """A run's prompts, kept as text: a Python int for each token of a million prompts would fill the memory."""

    def __init__(self, data: DataConfig, model: Path | Any, context_length: int, limit_name: str = "") -> None:
        """Read, template and measure the prompts.

        `model` is a model's folder, or its tokenizer. `limit_name` says what limits the prompts, if no flag does.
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
        try:
            return render_prompt(self._tokenizer, messages, row.metadata, self._data.apply_chat_template_kwargs)
        except Exception as error:  # a template is a program, and may raise anything
            raise UsageError(
                f"{row.place}: the chat template failed with {type(error).__name__}: {error}. "
                "Fix the row, or --apply-chat-template-kwargs."
            ) from None
