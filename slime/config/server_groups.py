"""Reads --sglang-config: the models that the engines serve, each with its groups of engines."""

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from slime.config import support
from slime.config.flags import ParsedFlags, canonical
from slime.config.overlays import read_yaml, set_option
from slime.config.section import flag_name
from slime.config.sections import SECTION_OF, Config, EngineConfig
from slime.config.sections.cluster import ServerGroup
from slime.core.errors import UsageError

# The declared options in which groups may differ. Those that SGLang alone reads may differ too.
_OF_EACH_GROUP = """sglang_mem_fraction_static sglang_max_total_tokens sglang_max_running_requests
    sglang_enable_dp_attention sglang_dp_size sglang_enable_dp_lm_head sglang_ep_size
    sglang_moe_dense_tp_size""".split()
_DISAGGREGATED = ("prefill", "decode", "encoder")


class _Entry(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, protected_namespaces=())

    num_gpus_per_engine: int | None = Field(None, ge=1)


class _Group(_Entry):
    worker_type: str = "regular"
    num_gpus: int = Field(ge=1)
    overrides: dict[str, Any] | None = None


class _Model(_Entry):
    name: str = Field(min_length=1)
    model_path: str | None = Field(None, min_length=1)
    update_weights: bool | None = None
    server_groups: list[_Group] = Field(min_length=1, validation_alias=AliasChoices("server_groups", "engine_groups"))


class _File(BaseModel):
    model_config = ConfigDict(extra="forbid")

    sglang: list[_Model] = Field(min_length=1)


def with_server_groups(config: Config, parsed: ParsedFlags) -> Config:
    """Return the config with the groups of its --sglang-config. It then describes the first of them."""
    path = str(config.cluster.sglang_config)
    if config.run.dry_run and not Path(path).expanduser().exists():
        parsed.notices.append(f"--sglang-config {path} does not exist, so its settings are not checked.")
        return config
    try:
        models = _File.model_validate(read_yaml(path, "--sglang-config")).sglang
    except ValidationError as error:
        faults = (f"{'.'.join(map(str, item['loc']))}: {item['msg'].lower()}" for item in error.errors())
        raise UsageError(f"In --sglang-config {path}, {'; '.join(faults)}.") from None
    try:
        _check_models(models, config)
        groups = [
            _group(model, group, config, parsed, is_frozen=model is not models[0])
            for model in models
            for group in model.server_groups
        ]
    except UsageError as error:
        raise UsageError(f"In --sglang-config {path}: {error}") from None
    total = sum(group.num_gpus for group in groups)
    if config.cluster.rollout_num_gpus not in (None, total):
        raise UsageError(
            f"The groups of --sglang-config have {total} GPUs, and --rollout-num-gpus is "
            f"{config.cluster.rollout_num_gpus}. Make them equal, or leave that flag out."
        )
    config = config.updated(rollout_num_gpus=total)
    return config.model_copy(update={"cluster": config.cluster.with_groups(groups)}).for_groups()[0]


def _check_models(models: Sequence[_Model], config: Config) -> None:
    if len({model.name for model in models}) < len(models):
        raise UsageError("Two models have the same name. Rename one.")
    for model in models:
        is_policy = model.model_path is None or _is_same(model.model_path, config.checkpoint.hf_checkpoint)
        is_updated = is_policy if model.update_weights is None else model.update_weights
        if model is models[0] and not (is_updated and is_policy):
            raise UsageError(
                f"The first model, {model.name}, generates the rollouts, so it must be the one that is trained. "
                "Leave out its model_path and update_weights, or put the trained model first."
            )
        if model is not models[0] and is_updated:
            raise UsageError(f"Only the first model is trained. Give {model.name} `update_weights: false`.")
        if all(group.worker_type == "placeholder" for group in model.server_groups):
            raise UsageError(f"{model.name} has no engines. Give it a group with `worker_type: regular`.")


def _is_same(path: str, other: str | None) -> bool:
    return Path(path).expanduser().resolve() == Path(other or "").expanduser().resolve()


def _group(model: _Model, group: _Group, config: Config, parsed: ParsedFlags, is_frozen: bool) -> ServerGroup:
    if group.worker_type in _DISAGGREGATED:
        raise UsageError(
            f"`worker_type: {group.worker_type}` is refused: prefill and decode disaggregation is not built. "
            "Use `worker_type: regular`."
        )
    if group.worker_type == "placeholder":
        return ServerGroup(model.name, group.num_gpus, is_placeholder=True)
    if group.worker_type != "regular":
        raise UsageError(f"`worker_type: {group.worker_type}` is unknown. Use regular or placeholder.")
    own = copy.deepcopy(parsed)
    for key, value in (group.overrides or {}).items():
        flag = canonical(flag_name(f"sglang_{key}"))
        name = flag[2:].replace("-", "_")
        is_shared = name in SECTION_OF or name.removeprefix("sglang_") in (
            "context_length",
            *support.SGLANG_RESTATEMENTS,
        )
        if is_shared and name not in _OF_EACH_GROUP:
            raise UsageError(f"{key} cannot be set for one group. Give it as {flag}.")
        set_option(own, name, value)
    try:
        engine = EngineConfig(**{name: own.values[name] for name in _OF_EACH_GROUP if name in own.values})
    except ValidationError as error:
        item = error.errors()[0]
        raise UsageError(f"{str(item['loc'][0]).removeprefix('sglang_')}: {item['msg'].lower()}.") from None
    return ServerGroup(
        model.name,
        group.num_gpus,
        group.num_gpus_per_engine or model.num_gpus_per_engine or config.cluster.rollout_num_gpus_per_engine,
        frozen_path=(model.model_path or config.checkpoint.hf_checkpoint or "") if is_frozen else None,
        engine_values={name: getattr(engine, name) for name in _OF_EACH_GROUP},
        sglang_options=own.sglang_options,
    )
