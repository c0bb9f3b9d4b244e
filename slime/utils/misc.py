from slime.core.plugins import load_function
from slime.rollout.singleton import SingletonMeta

__all__ = ["SingletonMeta", "load_function"]
