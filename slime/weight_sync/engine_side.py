"""The steps of a sync that are taken on an engine's node, for all its ranks. Needs no torch."""

from collections.abc import Mapping, Sequence
from typing import Any

from slime.core.errors import RunError
from slime.engines.client import EngineClient
from slime.weight_sync.checksum import Arrived
from slime.weight_sync.rpc import Role


def prepare(engine: EngineClient, manifest: dict[str, Any], role: Role = "target") -> None:
    engine.ask_ranks("prepare", role=role, **manifest)


def join(engine: EngineClient, meeting: dict[str, Any], first_ranks: Mapping[str, int], role: Role = "target") -> None:
    first = first_ranks[engine.address.name]
    engine.ask_ranks("join", [{"rank": first + rank} for rank in range(engine.address.tp_size)], role, **meeting)


def get_ready(engine: EngineClient) -> None:
    """Finds a dead, busy or released engine while no trainer waits for it yet."""
    engine.flush_cache()  # SGLang would go on using prefixes that the old weights computed
    engine.ask_ranks("prepared_for")


def receive(engine: EngineClient, role: Role = "target") -> list[Arrived]:
    return engine.ask_ranks("receive", role=role)


def scramble(engine: EngineClient, folder: str | None) -> list[dict[str, int]]:
    """Returns what `check_restored` needs."""
    return engine.ask_ranks("scramble", folder=folder)


def check_restored(engine: EngineClient, expected: Mapping[str, Sequence[dict[str, int]]]) -> None:
    own = expected[engine.address.name]
    for rank, names in enumerate(engine.ask_ranks("unrestored", [{"expected": each} for each in own])):
        if names:
            fault = "are not as the engine itself loads them from --hf-checkpoint" if own[rank] else "hold NaN"
            mend = " If --ref-load has other weights, leave the flag out." * bool(own[rank])
            raise RunError(
                f"--check-weight-update-equal: after the first sync, {names[0]} and {len(names) - 1} other "
                f"parameters of {engine.address.name} (rank {rank}) {fault}.{mend}"
            )
