from slime.engines.client import CACHES, WEIGHTS, EngineClient

__all__ = ["CACHES", "WEIGHTS", "EngineClient"]
