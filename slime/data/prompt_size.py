"""Measures the memory that a run's prompts take, without keeping them."""

import sys
from dataclasses import fields

from slime.config import Config
from slime.core.errors import UsageError
from slime.data.prompt_rows import read_prompt_rows

_ROW_BYTES = 160  # the row's own object, and its entries in the list of rows and in an epoch's order


def prompt_set_bytes(config: Config) -> int | None:
    """Return the bytes of the rows of --prompt-data, or None if they cannot be read. A run then says why."""
    if not config.data.prompt_data or config.rollout.load_debug_rollout_data or config.rollout.num_rollout == 0:
        return 0
    try:
        rows = read_prompt_rows(config.data)
        return sum(_ROW_BYTES + sum(_size(getattr(row, item.name)) for item in fields(row)) for row in rows)
    except UsageError:
        return None


def _size(value: object) -> int:
    if isinstance(value, dict):
        return sys.getsizeof(value) + sum(map(_size, (*value, *value.values())))
    return sys.getsizeof(value) + (sum(map(_size, value)) if isinstance(value, list) else 0)
