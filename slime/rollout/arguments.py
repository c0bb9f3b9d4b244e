"""The flat `args` that plugins get, for a script that has flags of its own."""

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any

from slime.config import parse_config
from slime.config.config_file import expanded
from slime.config.flags import parse_flags


def parse_args(add_custom_arguments: Callable[[ArgumentParser], Any] | None = None) -> Namespace:
    """Parse `sys.argv` into flat `args`. A flag that neither slime nor the function declares raises UsageError."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    if add_custom_arguments:
        parser = add_custom_arguments(parser) or parser
    own, rest = parser.parse_known_args(sys.argv[1:])
    rest = expanded(rest)
    given = parse_flags(rest).values  # which win over the parser's defaults
    defaults = {name: value for name, value in vars(own).items() if name not in given}
    return Namespace(**vars(parse_config(rest).flat()) | defaults)
