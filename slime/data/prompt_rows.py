"""Finds the prompt, label, metadata and tools in each row. Needs no tokenizer."""

import copy
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from slime.config.section import flag_name
from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.core.sample import Sample
from slime.data.prompt_files import folder_of, read_rows
from slime.data.prompt_images import RowImages, take_images
from slime.data.prompt_text import MAX_ROW_CHARACTERS, MESSAGES, nested_value, too_large

_ABSENT: Any = object()


@dataclass(slots=True)
class PromptRow:
    place: str
    prompt: str | list[dict[str, Any]]
    label: Any
    metadata: dict[str, Any]  # with the row's tools, if it has any
    images: RowImages | None = None

    def blank_group(self, group_index: int, indices: range, template_options: dict[str, Any]) -> list[Sample]:
        """Return a group of new samples. They are deep copies, so a plugin's edit reaches no other sample or epoch."""
        shared: dict[str, Any] = {"prompt": self.prompt, "label": self.label, "metadata": self.metadata}
        shared["apply_chat_template_kwargs"] = template_options
        samples = [Sample(group_index, index, **copy.deepcopy(shared)) for index in indices]
        for sample in samples:
            sample.multimodal_inputs = self.multimodal_inputs()
        return samples

    def multimodal_inputs(self) -> dict[str, Any] | None:
        """Return a new list of the same images, which are processed once for all samples that hold them."""
        return {"images": list(self.images.items)} if self.images else None


def read_prompt_rows(data: DataConfig) -> Iterator[PromptRow]:
    # An optional column may be absent from any row, but one that the user named must be somewhere.
    optional = ("metadata_key", "tool_key")
    unseen = {name for name in optional if getattr(data, name) not in ("", getattr(DataConfig(), name))}
    row, folder = None, folder_of(str(data.prompt_data))
    for place, row in read_rows(data):
        if unseen:
            unseen = {name for name in unseen if _cell(row, getattr(data, name)) is _ABSENT}
        prompt = _checked_prompt(_required_cell(row, data, "input_key", place), data.input_key, place)
        label = _required_cell(row, data, "label_key", place) if data.label_key else None
        metadata = _optional_cell(row, data, "metadata_key", dict, place) or {}
        if tools := _optional_cell(row, data, "tool_key", list, place):
            metadata = metadata | {"tools": tools}
        images = None
        if data.multimodal_keys is not None:
            prompt, items = _with_placeholders(prompt, row, data.multimodal_keys.get("image"), place)
            images = RowImages(items, folder) if items else None
        yield PromptRow(place, prompt, label, metadata, images)
    if row is None:
        raise UsageError(f"{data.prompt_data} has no rows. Name a file, or a selection, that has some.")
    if unseen:
        raise _no_column(str(data.prompt_data), row, data, min(unseen))


def _with_placeholders(prompt: Any, row: dict[str, Any], key: str | None, place: str) -> tuple[Any, list[Any]]:
    """Return the prompt with a placeholder for each image, and those. A cell holds a list of images, or one."""
    cell = _cell(row, key) if key else None
    if isinstance(cell, str) and cell.lstrip().startswith(("[", "{")):
        cell = nested_value(cell)
    is_empty = cell is _ABSENT or cell is None or cell != cell or cell == ""  # pandas fills gaps with NaN
    column = [] if is_empty else cell if isinstance(cell, list) else [cell]
    try:
        return take_images(prompt, column if key else None)
    except ValueError as error:
        columns = ", ".join(map(repr, _column_names(row)))
        hint = f" --multimodal-keys names '{key}', and the row has only {columns}." if cell is _ABSENT else ""
        raise UsageError(f"{place}: {error}{hint}") from None


def _cell(row: dict[str, Any], key: str) -> Any:
    """Look up a key in a row. `a.b` is a column of that name, or else the field `b` of the column `a`."""
    if key in row:
        return row[key]
    value: Any = row
    for part in key.split("."):
        value = nested_value(value) if isinstance(value, str) else value
        if not isinstance(value, dict) or part not in value:
            return _ABSENT
        value = value[part]
    return value


def _required_cell(row: dict[str, Any], data: DataConfig, option: str, place: str) -> Any:
    value = _cell(row, getattr(data, option))
    if value is _ABSENT:
        raise _no_column(place, row, data, option)
    return value


def _optional_cell(row: dict[str, Any], data: DataConfig, option: str, kind: type, place: str) -> Any:
    key = getattr(data, option)
    cell = _cell(row, key) if key else _ABSENT
    if cell is _ABSENT or cell != cell or (isinstance(cell, str) and not cell.strip()):  # pandas fills gaps with NaN
        return None
    value = nested_value(cell) if isinstance(cell, str) else cell
    if value is not None and not isinstance(value, kind):
        raise UsageError(
            f"{place}: '{key}' holds {reprlib.repr(cell)}, not {'an object' if kind is dict else 'a list'}. "
            f"Fix or rename the column, or name another with {flag_name(option)}."
        )
    return value


def _no_column(place: str, row: dict[str, Any], data: DataConfig, option: str) -> UsageError:
    columns = ", ".join(map(repr, _column_names(row))) or "none"
    return UsageError(
        f"{place} has no column '{getattr(data, option)}'. Its columns are: {columns}. "
        f"Name one with {flag_name(option)}, or fix the row."
    )


def _column_names(row: dict[str, Any]) -> Iterator[str]:
    for name, value in row.items():
        yield name
        if isinstance(value, dict):
            yield from (f"{name}.{field}" for field in value)


def _checked_prompt(prompt: Any, key: str, place: str) -> Any:
    if isinstance(prompt, str) and MESSAGES.match(prompt):
        prompt = nested_value(prompt)
    if prompt is None or prompt == [] or (isinstance(prompt, str) and not prompt.strip()):
        raise UsageError(f"{place}: the prompt in '{key}' is empty. Fill it in, or remove the row.")
    if isinstance(prompt, str) or (isinstance(prompt, list) and all(map(_is_message, prompt))):
        texts = [prompt] if isinstance(prompt, str) else [str(message.get("content")) for message in prompt]
        if sum(map(len, texts)) > MAX_ROW_CHARACTERS:  # in Parquet and in a table of columns, a row has no text
            raise too_large(place)
        return prompt
    raise UsageError(
        f"{place}: '{key}' holds {reprlib.repr(prompt)}. A prompt is a string, or a list of messages such as "
        '[{"role": "user", "content": "..."}]. Fix the row, or name another column with --input-key.'
    )


def _is_message(message: Any) -> bool:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        return False
    return message.get("content") is not None or "tool_calls" in message or "function_call" in message
