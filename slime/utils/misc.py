from slime.core.plugins import load_function

__all__ = ["load_function"]
