"""GRPO's loss, token by token. Knows nothing of packing or of Megatron."""

import torch

from slime.config.sections import AlgorithmConfig


def kl_estimate(log_probs: torch.Tensor, base_log_probs: torch.Tensor, kind: str) -> torch.Tensor:
    gap = log_probs - base_log_probs
    if kind == "k1":
        return gap
    if kind == "k2":
        return gap.square() / 2
    if kind == "k3":
        return torch.expm1(-gap) + gap
    gap = gap.clamp(min=-20)  # past the bound anyway; an infinite exp would turn its zero gradient into NaN
    return (torch.expm1(-gap) + gap).clamp(-10, 10)


def policy_loss_terms(
    config: AlgorithmConfig,
    log_probs: torch.Tensor,
    entropy: torch.Tensor,
    old_log_probs: torch.Tensor,
    advantages: torch.Tensor,
    ref_log_probs: torch.Tensor | None,
) -> dict[str, torch.Tensor]:
    """`loss`, and the terms that are logged beside it."""
    ppo_kl = old_log_probs - log_probs
    ratio = torch.exp(-ppo_kl)
    unclipped = -ratio * advantages
    clipped = -ratio.clamp(1 - config.eps_clip, 1 + config.eps_clip_high) * advantages
    is_clipped = clipped > unclipped
    loss = torch.where(is_clipped, clipped, unclipped)
    terms = {"pg_loss": loss, "pg_clipfrac": is_clipped.float(), "ppo_kl": ppo_kl, "entropy_loss": entropy}
    if config.entropy_coef:
        loss = loss - config.entropy_coef * entropy
    if ref_log_probs is not None:
        terms["kl_loss"] = kl_estimate(log_probs, ref_log_probs, config.kl_loss_type)
        if config.kl_loss_coef:
            loss = loss + config.kl_loss_coef * terms["kl_loss"]
    return {"loss": loss, **terms}


# These are zero for a sample that `has_gradient` leaves out. The other terms are then means over the rest.
ZERO_WITHOUT_GRADIENT = ("loss", "pg_loss", "pg_clipfrac")


def has_gradient(config: AlgorithmConfig, advantage: float) -> bool:
    return bool(advantage or config.entropy_coef or config.kl_loss_coef)
