from slime.trainer.loss import get_log_probs_and_entropy, icepop_function

__all__ = ["get_log_probs_and_entropy", "icepop_function"]
