"""The flat `args` that plugins get, for a script that has flags of its own."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any, TypeVar

from slime.config import parse_config
from slime.config.flags import parse_flags
from slime.config.section import Section

S = TypeVar("S", bound=Section)


def parse_args(add_custom_arguments: Callable[[ArgumentParser], Any] | None = None) -> Namespace:
    """Parse `sys.argv` into flat `args`. A flag that neither slime nor the function declares raises UsageError."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    if add_custom_arguments:
        parser = add_custom_arguments(parser) or parser
    own, rest = parser.parse_known_args(sys.argv[1:])
    given = parse_flags(rest).values  # which win over the parser's defaults
    defaults = {name: value for name, value in vars(own).items() if name not in given}
    return Namespace(**vars(parse_config(rest).flat()) | defaults)


def section_of(kind: type[S], args: Namespace) -> S:
    """Rebuild a typed config section from flat `args`, with whatever plugins have changed."""
    return kind.model_construct(**{name: getattr(args, name) for name in kind.model_fields if hasattr(args, name)})
