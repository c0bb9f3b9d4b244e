"""A node actor's handle on one engine: its process, its watchdog, and which of its memory is released."""

from dataclasses import dataclass, replace
from pathlib import Path

from slime.config.sections import FaultConfig
from slime.core.errors import RunError
from slime.engines.client import CACHES, WEIGHTS, EngineClient
from slime.engines.process import EngineProcess
from slime.engines.spec import EngineAddress, EngineSpec
from slime.memory.monitor import Watched
from slime.memory.snapshot import DraftAudit, SelfReport, engine_parts
from slime.ray.engine_watchdog import EngineWatchdog

_SEED_STEP = 1_000_003  # a replacement must not repeat the random numbers of an engine before it


@dataclass(frozen=True)
class EngineLaunch:
    name: str
    spec: EngineSpec
    gpus: list[str]  # by rank; none on a CPU
    host: str
    environment: dict[str, str]

    def again(self) -> "EngineLaunch":
        """Return the launch of a replacement, which has another seed."""
        return replace(self, spec=replace(self.spec, seed=self.spec.seed + _SEED_STEP))


class EngineHandle:
    """Controls one engine. A redundant release or resume, as in a retry, is skipped: SGLang would die of it."""

    def __init__(self, launch: EngineLaunch, logs: Path, timeout: float, faults: FaultConfig) -> None:
        self.launch, self._timeout, self._is_probed = launch, timeout, faults.use_fault_tolerance
        environment = launch.environment | {"CUDA_VISIBLE_DEVICES": ",".join(launch.gpus)}
        self._process = EngineProcess(launch.spec, logs / f"{launch.name}.log", launch.name, launch.host, environment)
        self.client = EngineClient(self._process.address, timeout)
        self._watchdog = EngineWatchdog(self._process, launch.spec.kind, faults)
        self._released: set[str] = set()
        self._allocated: list[int] = []

    def address(self) -> EngineAddress:
        return self._process.address

    def wait_until_ready(self) -> None:
        self._process.wait_until_ready(self._timeout)
        if self._is_probed:
            self._watchdog.start()

    def set_serving(self, is_serving: bool) -> None:
        self._watchdog.set_serving(is_serving)

    def abort_requests(self) -> None:
        if not self._released:
            self.client.post("abort_request", abort_all=True)

    def release(self) -> None:
        """Flush the prefix cache, which new weights would outdate, and release the memory if the engine offloads."""
        if not self._released:
            self.client.flush_cache()
        held = tuple(tag for tag in (*WEIGHTS, *CACHES) if tag not in self._released)
        if held and self.launch.spec.releases_memory:
            self.client.release(held)
            self._released.update(held)

    def resume(self, tags: tuple[str, ...]) -> None:
        if self._released.issuperset(tags):
            self.client.resume(tags)
            self._released.difference_update(tags)

    def inspect(self) -> DraftAudit | None:
        """Read the engine's allocator and return the audit of its draft. The engine must be idle, with its weights."""
        audit = self.client.audit_draft() if self.launch.spec.draft_dir else None
        self._allocated = self.client.allocator_bytes()
        return DraftAudit(**audit) if audit else None

    def watched(self) -> dict[str, Watched]:
        """Return what the memory monitor should measure: one entry for each GPU of the engine."""
        parts = {}
        for name, gpu in engine_parts(self.launch.name, self.launch.gpus).items():
            allocated = sum(size for own, size in zip(self.launch.gpus, self._allocated, strict=False) if own == gpu)
            report = SelfReport(self._process.pid, allocated)
            parts[name] = Watched(report, gpu, is_engine=True, counts_host=name == self.launch.name)
        return parts

    def check_alive(self) -> None:
        if self._watchdog.kill_reason:
            raise RunError(self._watchdog.kill_reason)
        self._process.check_alive()

    def failure(self) -> str | None:
        """Probe the engine now, and return why it has failed, or None."""
        self._watchdog.probe()
        try:
            self.check_alive()
        except RunError as error:
            return str(error)
        return None

    def stop(self) -> None:
        self._watchdog.stop()
        self._process.stop()
