"""Computes an advantage for each response token from a shard's rewards and log-probs."""

from argparse import Namespace
from collections.abc import Callable

import torch
from torch import Tensor

from slime.algorithms.policy_loss import kl_estimate
from slime.algorithms.responses import Responses
from slime.config import Config
from slime.config.sections import AlgorithmConfig
from slime.core.batch import Batch
from slime.core.errors import RunError
from slime.core.plugins import load_function

# Adds a few numbers up over the shards of a round.
RoundSum = Callable[[Tensor], list[float]]
# The column with the student's log-probs at temperature 1, if `Config.has_untempered_teacher`.
UNTEMPERED_LOG_PROBS = "untempered_log_probs"


def add_advantages(data: Batch, config: Config, args: Namespace, round_sum: RoundSum) -> None:
    """Add `kl`, `advantages` and `returns` to the shard, each with a tensor per sample."""
    algorithm, responses = config.algorithm, Responses(data["loss_masks"])
    old = data.get("rollout_log_probs" if algorithm.use_rollout_logprobs else "log_probs", [])
    kl = torch.zeros_like(responses.mask)
    if algorithm.kl_coef:
        kl = kl_estimate(torch.cat(old), torch.cat(data["ref_log_probs"]), algorithm.kl_loss_type)
    data["kl"] = responses.split(kl)
    if path := config.trainer_plugins.custom_advantage_function_path:
        load_function(path)(args, data)
        advantages, returns = (_per_token(data, name, responses, path) for name in ("advantages", "returns"))
    else:
        advantages, returns = _estimate(data, responses, algorithm.kl_coef * kl, algorithm)
        if algorithm.has_critic and algorithm.kl_coef:  # its targets have no penalty
            _, returns = _estimate(data, responses, torch.zeros_like(kl), algorithm)
    if algorithm.use_opd:
        student = data.get(UNTEMPERED_LOG_PROBS) or old
        reverse_kl = torch.cat(student) - torch.cat(data["teacher_log_probs"])
        advantages, data["opd_reverse_kl"] = (
            advantages - algorithm.opd_kl_coef * reverse_kl,
            responses.split(reverse_kl),
        )
    if algorithm.normalize_advantages:
        advantages = _whitened(advantages, responses.mask, round_sum)
    if algorithm.advantage_clip:
        advantages = advantages.clamp(-algorithm.advantage_clip, algorithm.advantage_clip)
    data["advantages"], data["returns"] = responses.split(advantages), responses.split(returns.clone())


def _estimate(data: Batch, responses: Responses, penalty: Tensor, config: AlgorithmConfig) -> tuple[Tensor, Tensor]:
    """Return advantages and returns: GAE for PPO, discounted returns for REINFORCE++, else the sample's reward."""
    if config.advantage_estimator == "ppo":
        values = torch.cat(data["values"])
        token_rewards = responses.at_last_trained(data["rewards"]) - penalty
        td_errors = token_rewards + config.gamma * responses.at_next_trained(values) - values
        advantages = responses.discounted_sums(td_errors, config.gamma * config.lambd)
        return advantages, advantages + values
    if config.advantage_estimator == "reinforce_plus_plus":
        advantages = responses.discounted_sums(responses.at_last_trained(data["rewards"]) - penalty, config.gamma)
    else:
        advantages = responses.broadcast(data["rewards"]) - penalty
    return advantages, advantages


def _whitened(advantages: Tensor, mask: Tensor, round_sum: RoundSum) -> Tensor:
    trained = advantages[mask != 0].double()
    count, total = round_sum(torch.stack([trained.new_tensor(len(trained)), trained.sum()]))
    mean = total / max(count, 1)
    [squares] = round_sum((trained - mean).square().sum()[None])
    return (advantages - mean) / (squares / max(count - 1, 1) + 1e-8) ** 0.5


def _per_token(data: Batch, name: str, responses: Responses, path: str) -> Tensor:
    values = data.get(name) or []
    if [getattr(value, "shape", None) for value in values] != [(length,) for length in responses.lengths]:
        raise RunError(f"{path} must set rollout_data['{name}'] to a list with a tensor as long as each response.")
    return torch.cat(values).detach().to(responses.mask)
