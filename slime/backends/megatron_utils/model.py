from slime.trainer.model import PolicyModel

__all__ = ["PolicyModel"]
