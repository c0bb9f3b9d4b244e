"""A node actor's handles on the engines' servers. An engine has one on each of its nodes; the first takes all calls."""

import time
from dataclasses import dataclass, replace
from pathlib import Path

from slime.config.sections import FaultConfig
from slime.core.errors import RunError
from slime.engines.client import CACHES, WEIGHTS, EngineClient
from slime.engines.process import EngineProcess
from slime.engines.spec import EngineAddress, EngineSpec, Rendezvous
from slime.memory.monitor import Watched
from slime.memory.snapshot import DraftAudit, SelfReport, engine_parts
from slime.ray.engine_watchdog import EngineWatchdog

_SEED_STEP = 1_000_003  # a replacement must not repeat the random numbers of an engine before it


@dataclass(frozen=True)
class EngineLaunch:
    """How to start an engine's server on one node."""

    engine: str
    node: int
    spec: EngineSpec
    gpus: list[str]  # by rank on this node; none on a CPU
    host: str
    environment: dict[str, str]
    node_rank: int = 0  # among the engine's nodes
    rendezvous: Rendezvous | None = None  # for a follower

    @property
    def name(self) -> str:
        """The name of the server, and of its log."""
        return f"{self.engine}-node-{self.node}" if self.node_rank else self.engine

    def again(self) -> "EngineLaunch":
        """Return the launch of a replacement, which has another seed."""
        return replace(self, spec=replace(self.spec, seed=self.spec.seed + _SEED_STEP))


class ServerHandle:
    """Runs and measures the ranks that an engine has on this node."""

    def __init__(self, launch: EngineLaunch, logs: Path, timeout: float) -> None:
        self.launch, self._timeout = launch, timeout
        environment = launch.environment | {"CUDA_VISIBLE_DEVICES": ",".join(launch.gpus)}
        log_path = logs / f"{launch.name}.log"
        self._process = EngineProcess(
            launch.spec, log_path, launch.name, launch.host, environment, launch.node_rank, launch.rendezvous
        )

    def address(self) -> EngineAddress:
        return self._process.address

    def rendezvous(self) -> Rendezvous:
        return self._process.rendezvous

    def wait_until_ready(self) -> None:
        self._process.wait_until_ready(self._timeout)

    def watched(self, allocated: list[int]) -> dict[str, Watched]:
        """Return what the memory monitor should measure: one entry for each GPU. `allocated` has all ranks' bytes."""
        gpus, parts = self.launch.gpus, {}
        by_gpu = list(zip(gpus, allocated[self.launch.node_rank * len(gpus) :], strict=False))
        for name, gpu in engine_parts(self.launch.name, gpus).items():
            report = SelfReport(self._process.pid, sum(size for own, size in by_gpu if own == gpu))
            parts[name] = Watched(report, gpu, is_engine=True, counts_host=name == self.launch.name)
        return parts

    def check_alive(self) -> None:
        self._process.check_alive()

    def failure(self) -> str | None:
        """Return why the server has failed, or None."""
        try:
            self.check_alive()
        except RunError as error:
            return str(error)
        return None

    def stop(self) -> None:
        self._process.stop()


class EngineHandle(ServerHandle):
    """Controls a whole engine through its first server, whose probes pass through all ranks.

    A redundant release or resume, as in a retry, is skipped: SGLang would die of it.
    """

    def __init__(self, launch: EngineLaunch, logs: Path, timeout: float, faults: FaultConfig) -> None:
        super().__init__(launch, logs, timeout)
        self.client, self._is_probed = EngineClient(self._process.address, timeout), faults.use_fault_tolerance
        self._watchdog = EngineWatchdog(self._process, launch.spec.kind, faults)
        self._released: set[str] = set()
        self.is_synced = not launch.spec.is_frozen

    def wait_until_ready(self) -> None:
        super().wait_until_ready()
        if self._is_probed:
            self._watchdog.start()

    def set_serving(self, is_serving: bool) -> None:
        self._watchdog.set_serving(is_serving)

    def abort_requests(self) -> None:
        if not self._released:
            self.client.post("abort_request", abort_all=True)

    def release(self) -> None:
        """Flush the prefix cache, which new weights would outdate, and release the memory if the engine offloads."""
        if not self._released and (self.launch.spec.releases_memory or self.is_synced):
            self.client.flush_cache()
        held = tuple(tag for tag in (*WEIGHTS, *CACHES) if tag not in self._released)
        if held and self.launch.spec.releases_memory:
            self.client.release(held)
            self._released.update(held)

    def resume(self, tags: tuple[str, ...]) -> None:
        if self._released.issuperset(tags):
            self.client.resume(tags)
            self._released.difference_update(tags)

    def inspect(self) -> tuple[list[int], DraftAudit | None]:
        """Return each rank's allocated bytes, and the audit of the draft. The engine must be idle, with its weights."""
        audit = self.client.audit_draft() if self.launch.spec.draft_dir else None
        return self.client.allocator_bytes(), DraftAudit(**audit) if audit else None

    def check_alive(self) -> None:
        if self._watchdog.kill_reason:
            raise RunError(self._watchdog.kill_reason)
        super().check_alive()

    def failure(self) -> str | None:
        """Probe the engine now, and return why it has failed, or None."""
        self._watchdog.probe()
        return super().failure()

    def stop(self) -> None:
        self._watchdog.stop()
        super().stop()


class ExternalHandle:
    """Stands for an engine that the user runs. It is never measured, released, stopped or restarted."""

    is_synced = True

    def __init__(self, address: EngineAddress, timeout: float) -> None:
        self.client, self._timeout = EngineClient(address, timeout), timeout

    def address(self) -> EngineAddress:
        return self.client.address

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + self._timeout
        while failure := self.failure():
            if time.monotonic() > deadline:
                raise RunError(f"{failure} It has not come back within {self._timeout:.0f} s.")
            time.sleep(1)

    def failure(self) -> str | None:
        if self.client.is_up():
            return None
        return f"{self.client.name}, the external engine at {self.client.address.url}, does not answer."

    def abort_requests(self) -> None:
        self.client.post("abort_request", abort_all=True)

    def release(self) -> None:
        self.client.flush_cache()

    def inspect(self) -> tuple[list[int], None]:
        return [], None

    def watched(self, allocated: list[int]) -> dict[str, Watched]:
        return {}

    def _nothing(self, *_: object) -> None:
        pass

    set_serving = resume = check_alive = stop = _nothing
