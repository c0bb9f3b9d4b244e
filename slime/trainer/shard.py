"""A rank's shard of a round, as plugins know it under the name `rollout_data`."""

from collections.abc import Sequence

import torch

from slime.config import Config
from slime.core.batch import COLUMNS, Batch, Layout
from slime.core.errors import RunError
from slime.models import ModelSpec

_UNUSABLE_COLUMNS = {
    "rollout_top_p_token_ids": "the trainer takes log-probs over the whole vocabulary",
}
_NOT_PER_SAMPLE = {"raw_reward", *(name for name, column in COLUMNS.items() if column.layout is Layout.SCHEDULE)}


def open_shard(batch: Batch, config: Config, spec: ModelSpec) -> Batch:
    """Check that this run can train on `batch`, and return it with the derived columns."""
    unusable = dict(_UNUSABLE_COLUMNS)
    if not spec.tower:
        reason = "without --multimodal-keys this run" if spec.vision else "this model"
        unusable["multimodal_train_inputs"] = f"{reason} reads only text"
    for column, reason in unusable.items():
        if any(value is not None and len(value) for value in batch.get(column, ())):
            raise RunError(f"The samples have {column}, but {reason}. Leave that field of Sample unset.")
    algorithm = config.algorithm
    for flag, is_given, column in [
        ("--use-tis", algorithm.use_tis, "rollout_log_probs"),
        ("--get-mismatch-metrics", algorithm.get_mismatch_metrics, "rollout_log_probs"),
        ("--use-rollout-logprobs", algorithm.use_rollout_logprobs, "rollout_log_probs"),
        ("--opd-type sglang", algorithm.opd_type == "sglang", "teacher_log_probs"),
        ("--use-rollout-routing-replay", config.training.use_rollout_routing_replay, "rollout_routed_experts"),
    ]:
        if is_given and column not in batch:
            raise RunError(f"{flag} needs Sample.{column}, and the samples have none. Fix the plugin or the dump.")
    if "teacher_log_probs" in batch and not (algorithm.opd_type == "sglang" or config.trainer_plugins.read_tokens):
        raise RunError("The samples have teacher_log_probs, which nothing reads. Add --use-opd --opd-type sglang.")
    _check_tokens(batch["tokens"], spec.vocab_size)
    _check_experts(batch.get("rollout_routed_experts", []), spec, config.training.use_rollout_routing_replay)
    data = batch | {"total_lengths": [len(tokens) for tokens in batch["tokens"]]}
    if "raw_reward" in batch:
        data["local_raw_reward"] = [batch["raw_reward"][position] for position in batch["partition"]]
    return data


def columns_of(data: Batch, samples: Sequence[int]) -> Batch:
    """Select `samples` from each column that has an entry per sample."""
    taken: Batch = {}
    count = len(data["tokens"])
    for name in data.keys() - _NOT_PER_SAMPLE:
        values = data[name]
        if isinstance(values, list | tuple) and len(values) == count:
            taken[name] = [values[sample] for sample in samples]
        elif isinstance(values, torch.Tensor) and values.shape[:1] == (count,):
            taken[name] = values[torch.tensor(samples).to(values.device, non_blocking=True)]
    return taken


def _check_tokens(tokens: list[torch.Tensor], vocab_size: int) -> None:
    """Refuse token ids outside the vocabulary. On a GPU, they would end in an assertion that names nothing."""
    low, high = map(int, torch.cat(tokens).aminmax())
    if low < 0 or high >= vocab_size:
        raise RunError(
            f"A sample has the token {low if low < 0 else high}, and the model has {vocab_size}. "
            "Use samples that were made with this model's tokenizer."
        )


def _check_experts(experts: list[torch.Tensor], spec: ModelSpec, is_wanted: bool) -> None:
    if experts and not is_wanted:
        fix = "Add --use-rollout-routing-replay" if spec.num_experts else "This model has no experts: leave it unset"
        raise RunError(f"The samples have rollout_routed_experts, which this run would not use. {fix}.")
    expected = spec.num_layers, spec.router_top_k
    for chosen in experts:
        if chosen.shape[1:] != expected or ((chosen < 0) | (chosen >= spec.num_experts)).any():
            raise RunError(
                f"A sample's rollout_routed_experts are not, for each token, {list(expected)} ids below "
                f"{spec.num_experts}. Use samples that this model generated."
            )
