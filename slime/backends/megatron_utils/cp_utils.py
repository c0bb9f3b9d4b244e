from slime.trainer.cp_utils import all_gather_with_cp, slice_log_prob_with_cp

__all__ = ["all_gather_with_cp", "slice_log_prob_with_cp"]
