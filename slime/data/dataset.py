"""A prompt file as a list of samples, for plugins that bring their own data source."""

import logging
import random
import sys
from pathlib import Path
from typing import Any

from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.core.image_tokens import IMAGE_TOKENS
from slime.core.sample import Sample
from slime.data.prompt_rows import read_prompt_rows
from slime.data.prompts import PromptSet


class Dataset:
    """A file's prompts of up to `max_length` tokens. Without that limit or a template, it needs no tokenizer."""

    def __init__(
        self,
        path: str | Path,
        tokenizer: Any,
        processor: Any,  # unused: images are processed by the files beside the tokenizer's
        max_length: int | None,
        *,
        prompt_key: str = "text",
        multimodal_keys: dict[str, str] | None = None,
        label_key: str | None = None,
        tool_key: str | None = None,
        metadata_key: str | None = "metadata",
        seed: int = 42,
        apply_chat_template: bool = False,
        apply_chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        if multimodal_keys and (tokenizer is None or IMAGE_TOKENS[0] not in tokenizer.get_added_vocab()):
            raise UsageError("Without a vision-language model's tokenizer, Dataset reads only text. Pass one.")
        if others := sorted((multimodal_keys or {}).keys() - {"image"}):
            raise UsageError(f"multimodal_keys names {others[0]}, and Dataset reads only text and images.")
        data = DataConfig(
            prompt_data=str(path),
            input_key=prompt_key,
            label_key=label_key,
            multimodal_keys=multimodal_keys or None,
            tool_key=tool_key or "",
            metadata_key=metadata_key or "",
            apply_chat_template=apply_chat_template,
            apply_chat_template_kwargs=apply_chat_template_kwargs or {},
            rollout_max_prompt_len=max_length,
        )
        if max_length is None and not apply_chat_template and not multimodal_keys:
            rows = list(read_prompt_rows(data))
        elif tokenizer is None:
            raise UsageError("Dataset needs a tokenizer for max_length and apply_chat_template. Pass one.")
        else:
            prompts = PromptSet(data, tokenizer, context_length=sys.maxsize)
            rows = list(prompts.rows)
            for notice in prompts.notices:
                logging.getLogger(__name__).warning(notice)
        self.origin_samples = [
            Sample(prompt=row.prompt, label=row.label, metadata=row.metadata, multimodal_inputs=row.multimodal_inputs())
            for row in rows
        ]
        self.samples, self.seed, self.epoch_id = self.origin_samples, seed, -1

    def shuffle(self, epoch_id: int) -> None:
        """Shuffle as --rollout-shuffle does. The order depends only on the seed and the epoch."""
        self.samples, self.epoch_id = list(self.origin_samples), epoch_id
        random.Random(self.seed + epoch_id).shuffle(self.samples)

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> Sample:
        return self.samples[index]
