"""Times each phase of the loop, runs the memory guard around it, and logs the metrics."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import asdict
from statistics import fmean

from slime.core import preemption
from slime.core.errors import RunError
from slime.core.units import GIB
from slime.memory.draft_watch import accept_length_of
from slime.memory.guard import Guard
from slime.memory.plan import Plan
from slime.memory.snapshot import FORMAT_VERSION, START, Snapshot, Violation
from slime.observability.phase_times import SWITCH_PHASES, time_metric
from slime.observability.run_files import MEMORY
from slime.observability.run_folder import RunFolder
from slime.observability.terminal import Terminal
from slime.ray.job import Job
from slime.ray.rollout import Evaluation, Rollout


class GuardStop(RunError):
    """The memory guard has stopped the run. All actors are still alive, so it can be saved."""


class Supervisor:
    def __init__(
        self, job: Job, plan: Plan, rounds: range, folder: RunFolder, terminal: Terminal, job_restarts: int
    ) -> None:
        self._job, self._rounds, self._folder, self._terminal = job, rounds, folder, terminal
        config = plan.workload.config
        plans = {name: job.engines.plans[engine] for engine, parts in job.engines.parts.items() for name in parts}
        self._is_async, self._tolerates_faults = config.is_async, config.faults.use_fault_tolerance
        self._restarts, self._job_restarts = 0, job_restarts
        self._is_continuous = config.is_continuous
        self._mode, self._guard = config.memory.memory_guard, Guard(plan, list(plans), rounds.stop - 1, plans)
        self._warned: set[tuple[str, str, str]] = set()
        self.begin_round(START)

    def begin_round(self, rollout_id: int) -> None:
        self.round, self._began = rollout_id, time.perf_counter()
        self.seconds: dict[str, float] = {}
        self._snapshots: list[Snapshot] = []
        self._metrics: dict[str, float] = {}
        self._rollout: Rollout | None = None
        self._terminal.show_rounds(max(rollout_id, self._rounds.start), self._rounds.stop)

    @contextlib.contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time the block as that phase. The guard checks for room before it, and takes a snapshot after it."""
        preemption.check()
        self._terminal.show_phase(name)
        if self._snapshots:
            self._judge(self._guard.check_room(name))
        started = time.perf_counter()
        with self._timed(name):
            yield
        seconds = time.perf_counter() - started
        if self._mode != "off":
            with self._timed("guard"):
                self._snapshots.append(snapshot := self._job.read_memory(self.round, name))
                self._folder.append(MEMORY, snapshot.to_json() | {"seconds": seconds})
                self._judge(self._guard.observe(snapshot))

    def warn(self, warnings: list[str]) -> None:
        self._terminal.warnings(warnings)

    def note_replacement(self, engine: str, failure: str) -> None:
        self._restarts += 1
        self._guard.forget(self._job.engines.parts[engine])
        self.warn([f"Replacing {engine}. {failure}"])

    def log_rollout(self, rollout: Rollout) -> None:
        if rollout is self._rollout:  # an engine failed just after it
            return
        self._rollout = rollout
        self._folder.samples.add(rollout.extremes)
        self._log(rollout.metrics | {"rollout/step": self.round})
        self._terminal.warnings(rollout.warnings)
        if rollout.examples and self.round in (self._rounds[0], self._rounds[-1]):
            self._terminal.show_samples(f"Answers in round {self.round}:", rollout.examples)
        self._judge(self._guard.note_batch(rollout.tokens, accept_length_of(rollout.metrics)))

    def log_training(self, records: list[dict[str, float]], receive_seconds: float) -> None:
        for record in records:
            self._folder.log_metrics(record)
        keys = {key for record in records for key in record}
        self._metrics |= {key: fmean(record[key] for record in records if key in record) for key in keys}
        self.seconds["transport_receive"] = receive_seconds

    def log_evaluation(self, evaluation: Evaluation, rollout_id: int) -> None:
        self._folder.log_metrics(evaluation.metrics | {"eval/step": max(rollout_id, 0)})
        self._terminal.warnings(evaluation.warnings)
        self._terminal.show_evaluation(rollout_id + 1, evaluation.metrics)

    def end_round(self, checksum: str | None) -> None:
        """Log the round's times and memory peaks, and run the guard's leak check."""
        seconds = self.seconds | {
            "switch": sum(self.seconds.get(name, 0) for name in SWITCH_PHASES),
            "step": time.perf_counter() - self._began,
        }
        if self._is_async and self._rollout:  # the loop only waits for what is left of a rollout
            waited = seconds["generate"] + seconds.pop("prefetch", 0)
            seconds |= {"generate": self._rollout.seconds, "rollout_wait": waited}
        seconds["train_wait"] = seconds["step"] - seconds.get("train", 0)
        record: dict = {time_metric(name): value for name, value in seconds.items()}
        record["perf/wait_time_ratio"] = seconds["train_wait"] / seconds["step"]
        if self._is_continuous:
            record["perf/trainer_idle_ratio"] = record["perf/wait_time_ratio"]
        if self._tolerates_faults:
            record |= {"faults/engine_restarts": self._restarts, "faults/job_restarts": self._job_restarts}
        if self._snapshots:
            for name, of_gpus in ("gpu", True), ("host", False):
                record[f"memory/{name}_peak_gib"] = max(snapshot.peak(of_gpus) for snapshot in self._snapshots) / GIB
        self._log(record | ({"sync/checksum": checksum} if checksum else {}) | {"rollout/step": self.round})
        self._terminal.show_round(self.round, self._metrics)
        if self._snapshots:
            self._judge(self._guard.end_round())

    def _log(self, record: dict) -> None:
        self._folder.log_metrics(record)
        self._metrics |= record

    def _judge(self, violations: list[Violation]) -> None:
        """Record the violations and warn of them. Raise GuardStop for a fatal one under --memory-guard error."""
        stops = []
        for violation in violations:
            record = {"format_version": FORMAT_VERSION, "round": self.round, "verdict": asdict(violation)}
            self._folder.append(MEMORY, record)
            key = violation.check, violation.process, violation.phase
            if violation.fatal and self._mode == "error":
                stops.append(violation.message)
            elif key not in self._warned or violation.check == "acceptance":
                self._warned.add(key)
                self._terminal.warnings([violation.message])
        if stops:
            when = "at the start" if self.round == START else f"in round {self.round}"
            raise GuardStop("\n".join([f"The memory guard stopped the run {when}.", *stops]))

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:  # a phase that failed may be done again
            self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - started
