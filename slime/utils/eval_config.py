from slime.rollout.eval_sets import EvalDatasetConfig

__all__ = ["EvalDatasetConfig"]
