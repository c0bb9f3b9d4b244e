from slime.trainer.optimizer import PiecewiseAdamW, PolicyOptimizer

__all__ = ["PiecewiseAdamW", "PolicyOptimizer"]
