"""Applies the YAML files that override flags: --custom-config-path and --megatron-config-path."""

from pathlib import Path
from typing import Any

import yaml

from slime.config import support
from slime.config.flags import FEATURE_OF, ParsedFlags, claim, suggestion
from slime.config.section import flag_name
from slime.config.sections import SECTION_OF, AlgorithmConfig, OptimizerConfig
from slime.core.errors import UsageError

# Actor and critic share their ranks, and so their layout, their batches and the form of their state.
_SHARED_STATE = {"optimizer_cpu_offload", "use_precision_aware_optimizer", "exp_avg_dtype", "exp_avg_sq_dtype"}
_OF_EACH_ROLE = {*OptimizerConfig.model_fields, "load", "save", "no_load_optim", "no_save_optim"} - _SHARED_STATE
CRITIC_OPTIONS = {*_OF_EACH_ROLE, "value_clip"}
_ROLES = {"actor": {*_OF_EACH_ROLE, *AlgorithmConfig.model_fields}, "critic": CRITIC_OPTIONS}


def apply_overlays(parsed: ParsedFlags) -> dict[str, Any] | None:
    """Apply the overrides for the actor in place. Return the critic's, if there is a file for the roles."""
    for name, value in _read(parsed, "custom_config_path").items():
        _set(parsed, str(name), value)
    if not (content := _read(parsed, "megatron_config_path")):
        return None
    roles = _overrides_by_role(content, parsed.values["megatron_config_path"])
    own = {name: value for name, value in parsed.values.items() if name not in ("load", "save")}
    critic = own | roles.get("critic", {})
    parsed.values |= roles.get("actor", {})
    return critic


def read_yaml(path: str, flag: str) -> dict[str, Any]:
    try:
        content = yaml.safe_load(Path(path).expanduser().read_bytes())
    except (OSError, yaml.YAMLError) as error:
        raise UsageError(f"Cannot read {flag} {path}: {error}") from None
    if not isinstance(content, dict | None):
        raise UsageError(f"{flag} {path} must hold `name: value` lines at its top level.")
    return content or {}


def _set(parsed: ParsedFlags, name: str, value: Any) -> None:
    """Set one key of a YAML file. A key that names a flag obeys the flag's rules; all others are for plugins."""
    flag = flag_name(name)
    is_passed_on = name.startswith(("sglang_", "router_")) and value is not None and value is not False  # 0 is a value
    if name in SECTION_OF:
        parsed.values[name] = value
    elif name == "use_critic":
        raise UsageError("use_critic follows from --advantage-estimator ppo. Take it out of --custom-config-path.")
    elif flag in support.FIXED or (value and flag in FEATURE_OF) or is_passed_on:
        claim(flag, [] if value is True else list(map(str, value if isinstance(value, list) else [value])), parsed)
    else:
        parsed.inert[name] = value
        for prefix, options in ("sglang_", parsed.sglang_options), ("router_", parsed.router_options):
            if name.startswith(prefix):  # false or null takes back what the command line said
                options.pop(name.removeprefix(prefix), None)


def _read(parsed: ParsedFlags, option: str) -> dict[str, Any]:
    path = parsed.values.get(option)
    if not path or (parsed.values.get("dry_run") and not Path(path).expanduser().exists()):
        return {}
    return read_yaml(path, flag_name(option))


def _overrides_by_role(content: dict[str, Any], path: str) -> dict[str, dict[str, Any]]:
    try:
        roles = {entry["role"]: dict(entry.get("overrides") or {}) for entry in content["megatron"]}
        is_sound = roles.keys() <= _ROLES.keys() and len(roles) == len(content["megatron"])
    except (KeyError, TypeError, ValueError):
        is_sound = False
    if not is_sound:
        raise UsageError(
            f"In {path}, `megatron:` must list at most one entry with `role: actor` and one with `role: critic`, "
            "each with its `overrides:`."
        )
    for role, overrides in roles.items():
        for name in overrides.keys() - _ROLES[role]:
            fix = f" Give it as {flag_name(name)}." if name in SECTION_OF else suggestion(str(name), [*_ROLES[role]])
            raise UsageError(f"In {path}, {name} cannot be set for the {role} alone.{fix}")
    return roles
