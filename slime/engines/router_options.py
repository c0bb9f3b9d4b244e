"""Whether a run has a router of its own, and that router's command line."""

import argparse
from importlib.util import find_spec

from slime.config import Config
from slime.config.flags import suggestion
from slime.config.section import flag_name
from slime.core.errors import UsageError
from slime.core.installation import install_command
from slime.engines.access import LARGEST_BODY

_DEFAULTS = {
    # Requests with one routing key go to one engine, and a new key to the engine that is working on the fewest.
    "policy": ["manual"],
    "assignment_mode": ["min_group"],
    "max_idle_secs": ["600"],
    "balance_abs_threshold": ["10"],
    "balance_rel_threshold": ["1.2"],
    "log_level": ["warn"],
    "max_payload_size": [str(LARGEST_BODY)],  # else it would take in 512 MiB, only for an engine to refuse them
    "prometheus_host": ["127.0.0.1"],
    # A released engine is not ill, and a probe that made it generate would kill it.
    "disable_health_check": [],
    "disable_circuit_breaker": [],
}
_OWNED = {
    "host": "leave it out",
    "port": "use --sglang-router-port",
    "worker_urls": "leave it out",
    "request_timeout_secs": "use --sglang-router-request-timeout-secs",
}
_DROPS_ROUTING = "sglang-router drops return_routed_experts from a request"


def starts_router(config: Config) -> bool:
    is_needed = config.cluster.engine_count > 1 and not config.training.use_rollout_routing_replay
    return is_needed and not config.router.sglang_router_ip


def router_options(config: Config) -> dict[str, list[str]]:
    timeout = {"request_timeout_secs": [str(config.router.sglang_router_request_timeout_secs)]}
    return _DEFAULTS | timeout | config.router_options


def check_router(config: Config) -> None:
    """Check the router's flags, as far as that is possible without starting it."""
    given, router = [flag_name(f"router_{name}") for name in config.router_options], config.router
    if config.training.use_rollout_routing_replay and (given or router != type(router)()):
        raise UsageError(
            f"With --use-rollout-routing-replay no router is used, for {_DROPS_ROUTING}. Leave the router's flags out."
        )
    if given and router.sglang_router_ip:
        raise UsageError(f"{', '.join(given)} cannot change the router at --sglang-router-ip. Start it with them.")
    if given and find_spec("sglang_router"):
        _check_options(config.router_options)


def check_router_is_installed(config: Config) -> None:
    if starts_router(config) and not find_spec("sglang_router"):
        raise UsageError(
            f"{config.cluster.engine_count} engines need sglang-router, which is not installed. "
            f"Run: {install_command('router')}"
        )


def _check_options(options: dict[str, list[str]]) -> None:
    from sglang_router.router_args import RouterArgs

    parser = argparse.ArgumentParser(allow_abbrev=False, exit_on_error=False, add_help=False)
    RouterArgs.add_cli_args(parser, use_router_prefix=True)
    known = list(parser._option_string_actions)
    for name, words in options.items():
        flag = flag_name(f"router_{name}")
        if name in _OWNED:
            raise UsageError(f"{flag} is set by the library: {_OWNED[name]}.")
        if flag not in known:
            raise UsageError(f"Unknown flag {flag}: sglang-router has no such option.{suggestion(flag, known)}")
        try:
            _, extra = parser.parse_known_args([flag, *words])
        except argparse.ArgumentError as error:
            raise UsageError(f"sglang-router refuses {error}.") from None
        if extra:
            raise UsageError(f"sglang-router refuses {' '.join(extra)} after {flag}. Leave that out.")
