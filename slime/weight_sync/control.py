"""The steps that drive all ranks of an engine through a sync. They run in one node actor, and need no torch."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from slime.core.errors import RunError
from slime.weight_sync.checksum import Arrived
from slime.weight_sync.rpc import Engine, Role

Loader = Literal["direct", "general"]


class Status(TypedDict):
    """What a rank of an engine reports before a sync."""

    sender_id: str | None  # the colocated sender whose staging buffer it is prepared to read
    loader: Loader | None  # None until a sync has compared the two
    fallback: str | None  # why it cannot use the direct loader
    # After a dry run of the general loader: each tensor that this rank reads, with its number of elements and the
    # (offset, elements) of each read. Only rank 0 also lists those that it does not read.
    reads: dict[str, tuple[int, list[tuple[int, int]]]] | None


class Receipt(TypedDict):
    """What a rank of an engine reports after it has loaded the weights."""

    sums: Arrived
    fallback: str | None


def choose_loaders(statuses: Iterable[Status]) -> list[Loader]:
    """Return a loader for each time that the weights must be sent: both, if a rank has yet to compare them."""
    ranks = list(statuses)
    _check_all_is_read([rank for rank in ranks if rank["reads"] is not None])
    loaders = {rank["loader"] for rank in ranks}
    if "general" in loaders:
        return ["general"]
    return ["direct", "general"] if None in loaders else ["direct"]


def _check_all_is_read(ranks: Sequence[Status]) -> None:
    """Raise if the ranks together leave out any of a tensor. SGLang skips unknown names and surplus rows in silence."""
    sizes: dict[str, int] = {}
    reads: defaultdict[str, set[tuple[int, int]]] = defaultdict(set)
    for rank in ranks:
        for name, (numel, own) in (rank["reads"] or {}).items():
            sizes[name] = numel
            reads[name].update((offset, count) for offset, count in own)
    for name, numel in sizes.items():
        if (read := sum(count for _, count in reads[name])) < numel:
            raise RunError(
                f"SGLang's load_weights would read {read} of the {numel} elements of {name}, so its name or shape "
                f"is not the engine's. The direct loader does not apply either: {ranks[0]['fallback']}"
            )


def first_fallback(receipts: Iterable[Receipt]) -> str | None:
    """Return why the engines use the general loader, if they do."""
    return next((receipt["fallback"] for receipt in receipts if receipt["fallback"]), None)


def get_ready(engine: Engine, role: Role = "target") -> list[Status]:
    """Flush the prefix cache. This finds a dead, busy or released engine before a trainer waits for it."""
    engine.flush_cache()  # SGLang would go on using prefixes that the old weights computed
    return engine.ask_ranks("status", role=role)


def prepare(engine: Engine, manifest: dict[str, Any], role: Role = "target") -> list[Status]:
    return engine.ask_ranks("prepare", role=role, **manifest)


def join(engine: Engine, rendezvous: dict[str, Any], first_ranks: Mapping[str, int], role: Role = "target") -> None:
    first = first_ranks[engine.name]
    engine.ask_ranks("join", [{"rank": first + rank} for rank in range(engine.tp_size)], role, **rendezvous)


def wants(engine: Engine, role: Role = "target") -> list[dict[Loader, Any]]:
    """Return, by rank, the slices that it needs for each loader. A loader that needs the whole model is left out."""
    return engine.ask_ranks("wants", role=role)


def follow(engine: Engine, schedules: Mapping[int, Any], first_ranks: Mapping[str, int], role: Role = "target") -> None:
    """Give each rank its schedule for the loaders that are fed by an exchange."""
    first = first_ranks[engine.name]
    engine.ask_ranks("follow", [{"schedules": schedules[first + rank]} for rank in range(engine.tp_size)], role)


def receive_broadcast(engine: Engine, loader: Loader, role: Role = "target") -> list[Receipt]:
    return engine.ask_ranks("receive_broadcast", role=role, loader=loader)


def receive_files(engine: Engine, loader: Loader, folder: str, role: Role = "target") -> list[Receipt]:
    return engine.ask_ranks("receive_files", role=role, loader=loader, folder=folder)


def poison(engine: Engine, folder: str | None) -> list[dict[str, int]]:
    """Fill the policy's weights with NaN. Return, by rank, the fingerprints that `check_restored` expects."""
    return engine.ask_ranks("poison", folder=folder)


def check_restored(engine: Engine, expected: Mapping[str, Sequence[dict[str, int]]]) -> None:
    """Raise unless a sync has undone `poison`."""
    own = expected[engine.name]
    for rank, names in enumerate(engine.ask_ranks("unrestored", [{"expected": each} for each in own])):
        if names:
            fault = "hold NaN."
            if own[rank]:
                fault = (
                    "are not as the engine itself loads them from --hf-checkpoint. "
                    "If --ref-load has other weights, leave the flag out."
                )
            raise RunError(
                f"--check-weight-update-equal: after the first sync, {names[0]} and {len(names) - 1} other "
                f"parameters of {engine.name} (rank {rank}) {fault}"
            )
