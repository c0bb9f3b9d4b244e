from slime.rollout.http import get, post

__all__ = ["get", "post"]
