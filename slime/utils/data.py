from slime.data.dataset import Dataset

__all__ = ["Dataset"]
