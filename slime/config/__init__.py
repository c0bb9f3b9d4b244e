"""Typed options, made from THUDM/slime's flat flags. Imports neither torch nor Ray."""

from slime.config.derive import parse_config
from slime.config.sections import Config

__all__ = ["Config", "parse_config"]
