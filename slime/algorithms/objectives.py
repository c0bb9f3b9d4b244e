"""The loss of a micro-batch, with the terms that are logged beside it. The step's divisor is not applied yet."""

from argparse import Namespace
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from slime.algorithms.policy_loss import clipped_loss, kl_estimate, truncated_importance_sampling, value_loss
from slime.algorithms.responses import Responses
from slime.config import Config
from slime.core.batch import Batch
from slime.core.errors import RunError
from slime.core.plugins import load_function

Terms = dict[str, Tensor]  # scalars; "loss" has the gradient
Reducer = Callable[[Tensor], Tensor]

GAP = "train_rollout_logprob_abs_diff"
# These are zero for a sample whose advantage is. If such samples are skipped, the others are means over the rest.
ZERO_WITHOUT_ADVANTAGE = ("loss", "pg_loss", "pg_clipfrac", "opsm_clipfrac")


def may_skip_zero_rewards(config: Config) -> bool:
    """Return whether a sample's gradient is a multiple of its reward, and nothing else needs its log-probs."""
    algorithm = config.algorithm
    adds = algorithm.entropy_coef, algorithm.kl_loss_coef, algorithm.kl_coef, algorithm.normalize_advantages
    is_plain = algorithm.loss_type == "policy_loss" and algorithm.compute_advantages_and_returns
    has_own_losses = config.balances_experts or config.training.enable_mtp_training
    needs_all = algorithm.use_opd or algorithm.has_critic or has_own_losses or needs_masked_tokens(config)
    return is_plain and not (any(adds) or needs_all)


def needs_masked_tokens(config: Config) -> bool:
    """Return whether masked tokens need outputs too, because a plugin may read any."""
    return config.trainer_plugins.read_tokens


class Objectives:
    """The policy, SFT, critic and custom losses of a micro-batch.

    `batch` has the shard's columns for the samples of the micro-batch. The other tensors are flat.
    """

    def __init__(self, config: Config, args: Namespace) -> None:
        self._algorithm, self._plugins, self._args = config.algorithm, config.trainer_plugins, args

    def policy(self, batch: Batch, log_probs: Tensor, entropy: Tensor) -> Terms:
        algorithm, responses = self._algorithm, Responses(batch["loss_masks"])
        reduce = self._reducer(batch, responses, responses.mask)
        log_probs = responses.detach_masked(log_probs)
        own_old = _flat(batch.get("log_probs"), log_probs.detach())
        old = torch.cat(batch["rollout_log_probs"]) if algorithm.use_rollout_logprobs else own_old
        token_ppo_kl = responses.masked(old - log_probs)
        ppo_kl = token_ppo_kl
        if algorithm.advantage_estimator == "gspo":
            ppo_kl = responses.detach_masked(responses.broadcast(responses.masked_means(token_ppo_kl)))
        advantages, terms = torch.cat(batch["advantages"]), {}
        pg_loss, is_clipped = clipped_loss(algorithm, (-ppo_kl).exp(), advantages, log_probs)
        if algorithm.use_opsm:
            drift = responses.broadcast(responses.masked_means(token_ppo_kl.detach()))
            is_dropped = (advantages < 0) & (drift > algorithm.opsm_delta)
            pg_loss, terms["opsm_clipfrac"] = pg_loss.masked_fill(is_dropped, 0), reduce(is_dropped)
        if batch.get("rollout_log_probs"):
            terms[GAP] = reduce((own_old - torch.cat(batch["rollout_log_probs"])).abs())
        if algorithm.use_tis or algorithm.get_mismatch_metrics:
            pg_loss, masks, logged = self._apply_tis(batch, pg_loss, responses.split(own_old))
            terms |= {name: reduce(values) for name, values in (logged | {"ois": (-ppo_kl).exp()}).items()}
            reduce = self._reducer(batch, responses, torch.cat(list(masks)).to(responses.mask))
            batch = batch | {"loss_masks": masks}
        terms |= {"pg_clipfrac": reduce(is_clipped), "ppo_kl": reduce(ppo_kl), "entropy_loss": reduce(entropy)}
        loss = terms["pg_loss"] = (self._custom_reducer(batch) or reduce)(responses.masked(pg_loss))
        if algorithm.entropy_coef:
            loss = loss - algorithm.entropy_coef * terms["entropy_loss"]
        if algorithm.use_kl_loss:
            ratio = (-token_ppo_kl).exp() if algorithm.use_unbiased_kl else 1.0
            kl = kl_estimate(log_probs, torch.cat(batch["ref_log_probs"]), algorithm.kl_loss_type, ratio)
            terms["kl_loss"] = reduce(kl)
            if algorithm.kl_loss_coef:
                loss = loss + algorithm.kl_loss_coef * terms["kl_loss"]
        return {"loss": loss, **terms}

    def sft(self, batch: Batch, log_probs: Tensor, _entropy: Tensor) -> Terms:
        return {"loss": -self.sum_of_sample_mean(batch)(log_probs)}

    def critic(self, batch: Batch, values: Tensor) -> Terms:
        old, returns, reduce = torch.cat(batch["values"]), torch.cat(batch["returns"]), self.sum_of_sample_mean(batch)
        values = Responses(batch["loss_masks"]).detach_masked(values)
        loss, is_clipped = map(reduce, value_loss(values, old, returns, self._algorithm.value_clip))
        return {"loss": loss, "value_loss": loss, "value_clipfrac": is_clipped}

    def custom(self, batch: Batch, logits: Tensor) -> Terms:
        path = str(self._plugins.custom_loss_function_path)
        result = load_function(path)(self._args, batch, logits[None], self.sum_of_sample_mean(batch))
        try:
            loss, logged = result
            terms = {name: torch.as_tensor(value).to(logits).reshape(()) for name, value in logged.items()}
            return terms | {"loss": loss.reshape(())}
        except (TypeError, ValueError, AttributeError, RuntimeError) as error:
            raise RunError(f"{path} must return a scalar tensor, and a dict of scalars to log: {error}") from None

    def sum_of_sample_mean(self, batch: Batch) -> Reducer:
        responses = Responses(batch["loss_masks"])
        return self._reducer(batch, responses, responses.mask)

    def _reducer(self, batch: Batch, responses: Responses, mask: Tensor) -> Reducer:
        per_token = self._algorithm.calculate_per_token_loss
        weights = mask if per_token else mask / responses.broadcast(batch["rollout_mask_sums"]).clamp(min=1)
        return lambda values: values.float().where(weights != 0, 0) @ weights

    def _custom_reducer(self, batch: Batch) -> Reducer | None:
        path, columns = self._plugins.custom_pg_loss_reducer_function_path, _lengths_and_masks(batch).values()
        return load_function(path)(*columns, self._algorithm.calculate_per_token_loss) if path else None

    def _apply_tis(self, batch: Batch, pg_loss: Tensor, old: list[Tensor]) -> tuple[Tensor, Sequence[Tensor], Terms]:
        path = self._plugins.custom_tis_function_path
        return (load_function(path) if path else truncated_importance_sampling)(
            args=self._args,
            pg_loss=pg_loss,
            train_log_probs=old,
            rollout_log_probs=batch["rollout_log_probs"],
            **_lengths_and_masks(batch),
        )


def _lengths_and_masks(batch: Batch) -> Batch:
    return {name: batch[name] for name in ("total_lengths", "response_lengths", "loss_masks")}


def _flat(per_sample: list[Tensor] | None, default: Tensor) -> Tensor:
    return torch.cat(per_sample) if per_sample else default
