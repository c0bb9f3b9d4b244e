from slime.rollout.event_loop import run

__all__ = ["run"]
