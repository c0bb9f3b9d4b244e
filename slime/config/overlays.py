"""Applies the YAML files that override flags: --custom-config-path and --megatron-config-path."""

from pathlib import Path
from typing import Any

import yaml

from slime.config import support
from slime.config.flags import FLAGS, ParsedFlags, canonical, claim, suggestion
from slime.config.refusals import REFUSAL_OF
from slime.config.section import flag_name
from slime.config.sections import SECTION_OF, AlgorithmConfig, OptimizerConfig
from slime.core.errors import UsageError

# Actor and critic share their ranks, and so their layout, their batches and the form of their state.
_SHARED_STATE = {
    "optimizer_cpu_offload",
    "defer_optimizer_step",
    "use_precision_aware_optimizer",
    "exp_avg_dtype",
    "exp_avg_sq_dtype",
}
_OF_EACH_ROLE = {*OptimizerConfig.model_fields, "load", "save", "no_load_optim", "no_save_optim"} - _SHARED_STATE
CRITIC_OPTIONS = {*_OF_EACH_ROLE, "value_clip"}
_ROLES = {"actor": {*_OF_EACH_ROLE, *AlgorithmConfig.model_fields}, "critic": CRITIC_OPTIONS}
_REFUSED = {flag for flag, refusal in REFUSAL_OF.items() if not refusal.is_left_to_plugins}
_OWN_FLAGS = {*FLAGS, *map(flag_name, SECTION_OF), *support.FIXED, *support.ALWAYS_ON, *support.HINTS, *_REFUSED}


def apply_overlays(parsed: ParsedFlags) -> dict[str, Any] | None:
    """Apply the overrides for the actor in place. Return the critic's, if there is a file for the roles."""
    settings = {str(key): value for key, value in _read(parsed, "custom_config_path").items()}
    for key, value in settings.items():
        set_option(parsed, key, value)
    if own_keys := [key for key in settings if _is_for_plugins(key)]:
        names = sorted(flag[2:].replace("-", "_") for flag in _OWN_FLAGS)
        guesses = "".join(suggestion(key, names, cutoff=0.75) for key in own_keys)
        parsed.notices.append(
            f"In --custom-config-path, these are no options and reach only plugins: {', '.join(own_keys)}.{guesses}"
        )
    if not (content := _read(parsed, "megatron_config_path")):
        return None
    roles = _overrides_by_role(content, parsed.values["megatron_config_path"])
    if "critic" in roles and (parsed.values | roles.get("actor", {})).get("advantage_estimator") != "ppo":
        parsed.notices.append("The critic of --megatron-config-path has no effect without --advantage-estimator ppo.")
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


def _flag_of(key: str) -> str:
    return canonical(flag_name(key.lstrip("-")))


def _is_for_plugins(key: str) -> bool:
    flag = _flag_of(key)
    return not (flag in _OWN_FLAGS or flag.startswith(("--sglang-", "--router-")))


def set_option(parsed: ParsedFlags, key: str, value: Any) -> None:
    """Set one key of a YAML file. A key that names a flag obeys the flag's rules; all others are for plugins."""
    flag = _flag_of(key)
    name = flag[2:].replace("-", "_")
    is_passed_on = name.startswith(("sglang_", "router_")) and value is not None and value is not False  # 0 is a value
    if name in SECTION_OF and not (is_passed_on and flag in support.SGLANG_TOKEN_COUNTS):
        parsed.values[name] = value
    elif flag in FLAGS and not FLAGS[flag].switch_value:  # such as no_fused_kernels
        if value not in (True, False, None):
            raise UsageError(f"{key} in --custom-config-path is a switch. Set it to true or false, not {value!r}.")
        parsed.inert[key] = value
        if value:
            parsed.values[FLAGS[flag].field_name] = False
        elif parsed.values.get(FLAGS[flag].field_name) is False:  # it takes back what the command line said
            del parsed.values[FLAGS[flag].field_name]
    elif name == "use_critic":
        raise UsageError("use_critic follows from --advantage-estimator ppo. Take it out of --custom-config-path.")
    elif flag in support.FIXED or (value and flag in _REFUSED) or is_passed_on:
        claim(flag, [] if value is True else list(map(str, value if isinstance(value, list) else [value])), parsed)
    else:
        parsed.inert[key] = value
        if (flag in support.HINTS and value) or (flag in support.ALWAYS_ON and not value):
            parsed.hints.append(flag)
        for prefix, options in ("sglang_", parsed.sglang_options), ("router_", parsed.router_options):
            if name.startswith(prefix):  # false or null takes back what the command line said
                options.pop(name.removeprefix(prefix), None)


def _read(parsed: ParsedFlags, option: str) -> dict[str, Any]:
    path = parsed.values.get(option)
    if not path:
        return {}
    if parsed.values.get("dry_run") and not Path(path).expanduser().exists():
        parsed.notices.append(f"{flag_name(option)} {path} does not exist, so its settings are not checked.")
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
