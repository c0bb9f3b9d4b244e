"""Memory snapshots, taken at the end of each phase, and the guard's violations. All sizes are bytes.

The fields of `ProcessSnapshot`, `PoolSnapshot` and `Violation` are keys of memory.jsonl, and the names of pools and
processes are stored there too. In these, "card" means GPU.
"""

from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT_VERSION = 1
START = -1  # the round of the boundaries before the first


@dataclass(frozen=True)
class SelfReport:
    """The memory figures that only a process itself can report."""

    pid: int
    allocated: int = 0  # by torch, on the GPU
    reserved: int = 0  # the same as the driver sees it, without the CUDA context
    movable_host: int = 0  # buffers that come and go, or grow with the batch, on purpose
    movable_gpu: int = 0
    borrowed_host: int = 0  # mapped, but counted for another process


@dataclass(frozen=True)
class ProcessSnapshot:
    """The memory of a process together with its children."""

    node: str
    host: int
    gpu: str | None = None
    card: int = 0
    card_is_exact: bool = False  # in many containers the driver does not say which process holds what
    allocated: int = 0
    movable_host: int = 0
    movable_card: int = 0

    @property
    def device(self) -> str:
        """The name of the pool in which the process computes: its GPU, or else its host."""
        return pool_name(self.node, self.gpu)

    @property
    def footprint(self) -> int:
        return self.host if self.gpu is None else self.card


@dataclass(frozen=True)
class PoolSnapshot:
    """The memory of one pool: a GPU, or the host memory of a node."""

    is_card: bool
    used: int  # by this job
    free: int
    peak: int  # of `used`, since the last boundary
    peak_by_process: dict[str, int]


@dataclass(frozen=True)
class DraftAudit:
    fingerprints: dict[str, int]  # of its own parameters and buffers
    borrowed: list[str]  # tensors that are the target's
    nbytes: int


@dataclass(frozen=True)
class Snapshot:
    """The memory of all processes and pools at the end of `phase`."""

    round: int
    phase: str
    processes: dict[str, ProcessSnapshot]
    pools: dict[str, PoolSnapshot]
    drafts: dict[str, DraftAudit] = field(default_factory=dict)
    busy: tuple[str, ...] = ()  # processes in the middle of a rollout, whose figures compare with nothing

    def peak(self, of_gpus: bool) -> int:
        return max((pool.peak for pool in self.pools.values() if pool.is_card == of_gpus), default=0)

    def to_json(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "round": self.round,
            "phase": self.phase,
            "pools": {name: vars(pool) for name, pool in self.pools.items()},
            "processes": {name: asdict(process) for name, process in self.processes.items()},
            "draft_bytes": {name: audit.nbytes for name, audit in self.drafts.items()},
        }


@dataclass(frozen=True)
class Violation:
    """A check of the guard that failed, with the process and the phase at fault."""

    check: str
    process: str
    phase: str
    message: str
    growth_per_round: int | None = None
    rounds_left: int | None = None
    fatal: bool = True


def engine_parts(engine: str, gpus: list[str]) -> dict[str, str | None]:
    """Return the names under which an engine is measured, one for each of its GPUs, with that GPU.

    The first is the engine's own name, and also counts its host memory.
    """
    first, *rest = dict.fromkeys(gpus) or [None]
    return {engine: first, **{f"{engine} on card {gpu}": gpu for gpu in rest}}


def pool_name(node: str, gpu: str | None = None) -> str:
    return f"{node} host" if gpu is None else f"{node} card {gpu}"
