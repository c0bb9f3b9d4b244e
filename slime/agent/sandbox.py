"""THUDM/slime's sandboxes, which are refused by name."""

from typing import NoReturn

from slime.core.errors import UsageError


def __getattr__(name: str) -> NoReturn:
    if not (name.endswith("Sandbox") or name == "exec_and_wait"):
        raise AttributeError(name)
    raise UsageError(
        f"slime.agent.sandbox.{name} is not included: slime runs no sandboxes. Use your provider's own client in the "
        "function of --agent-function-path, and let the sandbox reach its base_url with --agent-endpoint-host."
    )
