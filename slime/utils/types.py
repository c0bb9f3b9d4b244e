from slime.core.sample import Sample

__all__ = ["Sample"]
