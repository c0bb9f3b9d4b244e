"""Per-token losses and KL estimators. They know nothing of packing or of Megatron."""

from argparse import Namespace
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from slime.config.sections import AlgorithmConfig


def kl_estimate(log_probs: Tensor, base_log_probs: Tensor, kind: str, ratio: Tensor | float = 1.0) -> Tensor:
    log_ratio = log_probs - base_log_probs
    if kind == "k1":
        return ratio * log_ratio
    if kind == "k2":
        return ratio * log_ratio.square() / 2
    if kind == "k3":
        return ratio * (torch.expm1(-log_ratio) + log_ratio)
    log_ratio = log_ratio.clamp(min=-60)  # past the bound anyway; an infinite exp would turn its zero gradient into NaN
    return (ratio * (torch.expm1(-log_ratio) + log_ratio)).clamp(-10, 10)


def clipped_loss(
    config: AlgorithmConfig, ratio: Tensor, advantages: Tensor, log_probs: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the clipped PPO (or CISPO) loss per token, and a mask of the clipped tokens."""
    bounded = ratio.clamp(1 - config.eps_clip, 1 + config.eps_clip_high)
    if config.advantage_estimator == "cispo":
        return -bounded.detach() * advantages * log_probs, (bounded != ratio).float()
    unclipped, clipped = -ratio * advantages, -bounded * advantages
    is_clipped = clipped > unclipped
    loss = torch.where(is_clipped, clipped, unclipped)
    if config.eps_clip_c:
        loss = torch.where(advantages < 0, loss.minimum(-config.eps_clip_c * advantages), loss)
    return loss, is_clipped.float()


def compute_approx_kl(
    log_probs: Tensor, log_probs_base: Tensor, kl_loss_type: str, importance_ratio: Tensor | None = None
) -> Tensor:
    """Return `kl_estimate`, by THUDM/slime's signature."""
    AlgorithmConfig.model_validate({"kl_loss_type": kl_loss_type})  # a ValueError names the known types
    ratio = 1.0 if importance_ratio is None else importance_ratio
    return kl_estimate(log_probs.float(), log_probs_base.float(), kl_loss_type, ratio)


def compute_policy_loss(
    ppo_kl: Tensor, advantages: Tensor, eps_clip: float, eps_clip_high: float, eps_clip_c: float | None = None
) -> tuple[Tensor, Tensor]:
    """Return PPO's `clipped_loss`, by THUDM/slime's signature."""
    config = AlgorithmConfig(eps_clip=eps_clip, eps_clip_high=eps_clip_high, eps_clip_c=eps_clip_c)
    return clipped_loss(config, (-ppo_kl).exp(), advantages, -ppo_kl)


def value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> tuple[Tensor, Tensor]:
    """Return the clipped value loss per token, and a mask of the clipped tokens."""
    moved = values - old_values
    unclipped, clipped = (values - returns).square(), (old_values + moved.clamp(-clip, clip) - returns).square()
    return unclipped.maximum(clipped), (moved.abs() > clip).float()


Correction = tuple[Tensor, Sequence[Tensor], dict[str, Tensor]]


def truncated_importance_sampling(
    args: Namespace,
    *,
    pg_loss: Tensor,
    train_log_probs: Sequence[Tensor],
    rollout_log_probs: Sequence[Tensor],
    loss_masks: Sequence[Tensor],
    drops_outliers: bool = False,
    **_: Any,
) -> Correction:
    """Apply truncated importance sampling (TIS): weight each token by its clamped trainer-to-engine ratio."""
    weights = (torch.cat(list(train_log_probs)) - torch.cat(list(rollout_log_probs))).detach().clamp(max=60).exp()
    bounded = weights.clamp(args.tis_clip_low, args.tis_clip)
    is_outlier = bounded != weights
    metrics = {"tis": weights, "tis_abs": (weights - 1).abs(), "tis_clipfrac": is_outlier.float()}
    return pg_loss * (bounded.masked_fill(is_outlier, 0) if drops_outliers else bounded), loss_masks, metrics


def icepop_function(args: Namespace, **columns: Any) -> Correction:
    """Apply IcePop: like TIS, but a token whose ratio is out of bounds gets weight 0."""
    return truncated_importance_sampling(args, **columns, drops_outliers=True)
