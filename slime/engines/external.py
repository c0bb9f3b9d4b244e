"""Engines that the user runs, at --rollout-external-engine-addrs: what they are, and how a sync can reach them."""

import os
from pathlib import Path
from typing import Any

from slime.config import Config
from slime.config.sections.cluster import ServerGroup
from slime.core.errors import RunError, UsageError
from slime.engines.client import WEIGHT_LOADERS, EngineClient
from slime.engines.lifeline import ADMIN_KEY_VARIABLE
from slime.engines.spec import EngineAddress

_INFO_SECONDS = 30
_LOADER_OPTION = f"--custom-weight-loader {' '.join(WEIGHT_LOADERS.values())}"


def external_address(name: str, host_and_port: str, tp_size: int = 1) -> EngineAddress:
    """Return the address of an external engine. All its ranks count as being on other nodes."""
    key, log = os.environ.get(ADMIN_KEY_VARIABLE, "none"), Path(f"the log of the server at {host_and_port}")
    return EngineAddress(name, f"http://{host_and_port}", "", key, log, tp_size, local_ranks=range(0))


def with_external_engines(config: Config) -> Config:
    """Ask each external engine for its size, and return the config with a group for each. Raise if one is unfit."""
    groups = []
    for address in config.cluster.rollout_external_engine_addrs:
        info = _server_info(address)
        is_embedded = str(info.get("version")).startswith("slime-embedded")
        has_loader = is_embedded or WEIGHT_LOADERS["target"] in (info.get("custom_weight_loader") or [])
        if obstacle := _obstacle(config, info, has_loader):
            raise UsageError(f"The external engine at {address} {obstacle}")
        size = int(info["nnodes" if is_embedded else "tp_size"])
        groups.append(ServerGroup("default", size, size, address=address, is_stock=not has_loader))
    if len({group.is_stock for group in groups}) > 1:
        raise UsageError(f"Start all external engines with {_LOADER_OPTION}, or none of them.")
    config = config.updated(rollout_num_gpus=sum(group.num_gpus for group in groups))
    return config.model_copy(update={"cluster": config.cluster.with_groups(groups)})


def _server_info(address: str) -> dict[str, Any]:
    try:
        info = EngineClient(external_address("It", address), _INFO_SECONDS).get("server_info")
    except RunError as error:
        raise UsageError(f"Start the external engine at {address} before the run. {error}") from None
    except ValueError:
        info = None
    if not isinstance(info, dict) or not ("tp_size" in info or "nnodes" in info):
        raise UsageError(f"The server at {address} is no SGLang engine: its /server_info has no tp_size.")
    return info


def _obstacle(config: Config, info: dict[str, Any], has_loader: bool) -> str | None:
    """Return why a run cannot use an engine with this /server_info, and the fix."""
    if info.get("disaggregation_mode", "null") != "null":
        return "is refused: prefill and decode disaggregation is not built. Start it without --disaggregation-mode."
    if info.get("pp_size", 1) > 1 or (info.get("dp_size", 1) > 1 and not info.get("enable_dp_attention")):
        return "has pipeline stages, or data parallelism without DP attention. Start several engines instead."
    if config.training.use_rollout_routing_replay and not info.get("enable_return_routed_experts", True):
        return "reports no routes for --use-rollout-routing-replay. Start it with --enable-return-routed-experts."
    if config.rollout.debug_rollout_only:  # nothing is synced
        return None
    through_files, device = config.cluster.syncs_through_files, info.get("device", "cpu")
    if has_loader:
        if not through_files and device != config.device:
            return f"runs on {device}, and the trainers on {config.device}. Use --update-weight-transport disk."
        return None
    if not through_files:
        return f"cannot take a sync by NCCL. Start it with {_LOADER_OPTION}, or use --update-weight-transport disk."
    if info.get("speculative_draft_model_path"):
        return f"would load the policy's files into its draft. Start it with {_LOADER_OPTION}."
    if config.syncs_draft or config.cluster.check_weight_update_equal:
        return f"can take neither a draft nor --check-weight-update-equal. Start it with {_LOADER_OPTION}."
    return None
