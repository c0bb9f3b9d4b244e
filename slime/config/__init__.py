"""Typed options, made from THUDM/slime's flat flags. Imports neither torch nor Ray."""

from slime.config.derive import parse_config
from slime.config.sections import Config
from slime.config.shape import ModelShape

__all__ = ["Config", "ModelShape", "parse_config"]
