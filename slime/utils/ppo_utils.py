from slime.algorithms.policy_loss import compute_approx_kl, compute_policy_loss

__all__ = ["compute_approx_kl", "compute_policy_loss"]
