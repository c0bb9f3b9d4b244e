"""THUDM/slime's harnesses for coding agents, which are refused by name."""

from typing import NoReturn

from slime.core.errors import UsageError


def __getattr__(name: str) -> NoReturn:
    if not name.endswith("Harness"):
        raise AttributeError(name)
    raise UsageError(
        f"slime.agent.harness.{name} is not included: it installs and drives another maker's program in a sandbox. "
        "Start that program from the function of --agent-function-path, with its base_url."
    )
