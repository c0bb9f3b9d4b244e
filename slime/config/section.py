"""The base of all config sections. Each field is also a flag: `rollout_seed` is `--rollout-seed`."""

from argparse import Namespace
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field

# Counts that `derive.py` always fills in are plain ints, with this default until then.
DERIVED: Any = None


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, protected_namespaces=())


S = TypeVar("S", bound=Section)


def option(default: Any, description: str, *, flag: str | None = None, **limits: Any) -> Any:
    """Declare a field. `flag` is for a switch that turns a field off, such as `--disable-x` for `x`."""
    return Field(default, description=description, json_schema_extra={"flag": flag} if flag else None, **limits)


def flag_name(field_name: str) -> str:
    return "--" + field_name.replace("_", "-")


def section_of(kind: type[S], args: Namespace) -> S:
    """Rebuild a typed config section from flat `args`, with whatever plugins have changed."""
    return kind.model_construct(**{name: getattr(args, name) for name in kind.model_fields if hasattr(args, name)})
