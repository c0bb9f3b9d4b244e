"""Measures the memory that a run's prompts take."""

import sys
from collections.abc import Iterable

from slime.config import Config
from slime.config.mix import source_args
from slime.config.section import section_of
from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.data.prompt_rows import PromptRow, read_prompt_rows

_ROW_BYTES = 160  # the row's own object, and its entries in the list of rows and in an epoch's order


def prompt_set_bytes(config: Config) -> int | None:
    """Return the bytes of the rows of --prompt-data, or None if they cannot be read. A run then says why."""
    if not config.data.prompt_data or config.rollout.load_debug_rollout_data or config.rollout.num_rollout == 0:
        return 0
    sources = [section_of(DataConfig, own) for own in source_args(config.flat()).values()]
    try:
        return sum(rows_bytes(read_prompt_rows(data)) for data in sources)
    except UsageError:
        return None


def rows_bytes(rows: Iterable[PromptRow]) -> int:
    return sum(_ROW_BYTES + sum(_size(getattr(row, name)) for name in PromptRow.__slots__) for row in rows)


def _size(value: object) -> int:
    if isinstance(value, dict) and value:
        return sys.getsizeof(value) + sum(map(_size, (*value, *value.values())))
    return sys.getsizeof(value) + (sum(map(_size, value)) if isinstance(value, list | tuple) else 0)
