from slime.engines.client import EngineClient

__all__ = ["EngineClient"]
