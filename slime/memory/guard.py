"""The memory guard: checks a run's snapshots for leaks, failed releases and exceeded limits."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from slime.core.units import MIB, format_bytes
from slime.memory.allocations import GPU, HOST
from slime.memory.draft_watch import DraftWatch
from slime.memory.growth import RELEASE_AND_RESUME, GrowthWatch
from slime.memory.plan import Plan
from slime.memory.snapshot import START, PoolSnapshot, ProcessSnapshot, Snapshot, Violation, pool_name

_LEAST_FREED = 0.9
_NOISE = 16 * MIB
# A single snapshot may be off by this much. Less than that is left to the comparison of rounds.
_ONE_OFF = 192 * MIB


class Guard:
    """Turns snapshots into violations. It does no I/O, and leaves it to its caller to warn or stop."""

    def __init__(
        self, plan: Plan, engines: list[str], last_round: int, group_plans: Mapping[str, Plan] | None = None
    ) -> None:
        """`group_plans` has, by engine, the plan of its group, where engines differ."""
        self._plans = dict.fromkeys(engines, plan) | dict(group_plans or {})
        self._plan, self._engines, self._last_round = plan, engines, last_round
        self._growth: defaultdict[tuple[str, str], GrowthWatch] = defaultdict(GrowthWatch)
        config = plan.workload.config
        self._drafts = DraftWatch(config.syncs_draft, config.engine.sglang_speculative_algorithm == "NGRAM")
        self._latest: Snapshot | None = None
        self._round: dict[str, Snapshot] = {}  # the latest boundary of each phase
        self._freed: dict[str, int] = {}
        self._resumed: dict[str, dict[str, int]] = defaultdict(dict)
        self._most_tokens = 0
        self._is_recovering = False  # until the engines serve again, their colocation switches are not the usual ones

    def note_batch(self, tokens: int, accept_length: float | None) -> list[Violation]:
        """Record a rollout's size, and check its accept length.

        Heaps keep some of the memory that the largest batch took, and that is no leak.
        """
        self._most_tokens = max(self._most_tokens, tokens)
        return [] if accept_length is None else self._drafts.check_acceptance(accept_length)

    def forget(self, engines: list[str]) -> None:
        """Drop the history of engines that are being replaced, so that a new one's warm-up does not count as growth."""
        for engine in engines:
            self._resumed.pop(engine, None)
            self._drafts.forget(engine)
            for place in GPU, HOST:
                self._growth.pop((engine, place), None)
        self._freed.clear()
        self._is_recovering = True

    def observe(self, reading: Snapshot) -> list[Violation]:
        """Check the snapshot that was taken at the end of a phase."""
        snapshot = reading  # callers may pass it by that name
        before, self._latest = self._latest, snapshot
        self._round[snapshot.phase] = snapshot
        violations = [*self._drafts.check(snapshot), *self._track(snapshot)]
        if before and self._plan.workload.engines_release and not self._is_recovering:
            violations += self._check_switch(before, snapshot)
        self._is_recovering &= snapshot.phase != "resume_cache"
        return violations + list(self._check_limits(before, snapshot))

    def end_round(self) -> list[Violation]:
        """Return a violation for each process whose memory keeps growing from round to round."""
        assert self._latest is not None
        violations = []
        for (name, place), watch in self._growth.items():
            if growth := watch.end_round():
                violations.append(self._leak("leak", name, place, growth.phase, growth.per_round, growth.is_slow))
        return violations

    def check_room(self, phase: str) -> list[Violation]:
        """Check that the engines have room to resume in `phase`. Call it before, while the job can still be saved."""
        assert self._latest is not None
        by_pool: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for name, nbytes in self._needs(phase).items():
            by_pool[self._latest.processes[name].device][name] = nbytes
        violations = []
        for name, needs in by_pool.items():
            pool, need = self._latest.pools[name], sum(needs.values())
            if need > (room := min(pool.free, self._limit(pool) - pool.used)):
                process = max(needs, key=needs.__getitem__)
                message = (
                    f"{process} has no room for {phase}: that takes {format_bytes(need)} of {name}, and "
                    f"{format_bytes(max(room, 0))} are left. {self._holders(name)} "
                    "End what else uses that memory, or lower --sglang-max-total-tokens."
                )
                violations.append(Violation("room", process, phase, message, rounds_left=0))
        return violations

    def _needs(self, phase: str) -> Mapping[str, int]:
        workload = self._plan.workload
        if not workload.engines_release or phase not in ("resume_weights", "resume_cache"):
            return {}
        return {engine: self._resumed[engine].get(phase, self._planned(engine)[phase]) for engine in self._engines}

    def _planned(self, engine: str) -> dict[str, int]:
        """Return the bytes that an engine takes back in each phase of a resume."""
        plan = self._plans[engine]
        cache_bytes = plan.kv_tokens * plan.workload.kv_token_bytes
        return {"resume_weights": plan.workload.engine_weight_bytes, "resume_cache": cache_bytes}

    def _track(self, snapshot: Snapshot) -> Iterator[Violation]:
        for name, process in snapshot.processes.items():
            if name in snapshot.busy:
                continue
            for place, value in self._unexplained(process).items():
                change = self._growth[name, place].add(snapshot.phase, value)
                is_first = snapshot.round == START or self._is_recovering  # a first sync sets up buffers and groups
                if snapshot.phase in ("sync", "sync_draft") and not is_first and change >= _ONE_OFF:
                    yield self._leak("sync", name, place, snapshot.phase, change)

    def _unexplained(self, process: ProcessSnapshot) -> dict[str, int]:
        """Return the process's host and GPU bytes, without those that are expected to come and go."""
        values = {HOST: process.host - process.movable_host - self._most_tokens * self._plan.workload.host_token_bytes}
        if process.gpu is not None:
            # A figure that is inferred from the whole GPU would make another job's growth ours.
            values[GPU] = (process.card if process.card_is_exact else process.allocated) - process.movable_card
        return values

    def _check_switch(self, before: Snapshot, after: Snapshot) -> Iterator[Violation]:
        """Check that each engine's release freed its memory, and that its resume took no more than that."""
        workload, phase = self._plan.workload, after.phase
        for engine in self._engines:
            held = sum(self._planned(engine).values())
            change = after.processes[engine].footprint - before.processes[engine].footprint
            if phase == "release":
                self._freed[engine] = -change
                if -change < _LEAST_FREED * held - _NOISE:
                    message = (
                        f"The release of {engine} freed {format_bytes(max(-change, 0))} of the {format_bytes(held)} "
                        "that its weights and KV cache take. Check its log, and that torch_memory_saver is active."
                    )
                    yield Violation("release", engine, phase, message)
            elif phase in ("resume_weights", "resume_cache"):
                self._resumed[engine][phase] = change
            if phase == "resume_cache" and after.round != START and engine in self._freed:
                excess = sum(self._resumed[engine].values()) - self._freed[engine]
                if excess >= _ONE_OFF:
                    yield self._leak("resume", engine, GPU if workload.on_gpu else HOST, RELEASE_AND_RESUME, excess)

    def _check_limits(self, before: Snapshot | None, snapshot: Snapshot) -> Iterator[Violation]:
        for name, pool in snapshot.pools.items():
            if pool.peak > self._limit(pool):
                earlier = {process: self._usage(before, process, pool) for process in pool.peak_by_process}
                process = max(earlier, key=lambda process: pool.peak_by_process[process] - earlier[process])
                message = (
                    f"During {snapshot.phase}, {name} reached {format_bytes(pool.peak)}, over the limit of "
                    f"{format_bytes(self._limit(pool))}. {process} rose most, to "
                    f"{format_bytes(pool.peak_by_process[process])}. Compare that with the plan in plan.json."
                )
                yield Violation("limit", process, snapshot.phase, message, rounds_left=0)

    def _leak(self, check: str, name: str, place: str, phase: str, per_round: int, is_slow: bool = False) -> Violation:
        assert self._latest is not None
        process = self._latest.processes[name]
        pool = process.device if place == GPU else pool_name(process.node)
        now, peak = self._latest.pools[pool], max(snapshot.pools[pool].peak for snapshot in self._round.values())
        rounds_left = max(0, min(self._limit(now), now.used + now.free) - peak) // per_round
        kind = "GPU" if place == GPU else "host"
        message = (
            f"{name} grows by {format_bytes(per_round)} of {kind} memory per round, in {phase}. "
            f"At that rate, {rounds_left} rounds are left."
        )
        outlasts_run = is_slow and self._latest.round + rounds_left >= self._last_round
        return Violation(check, name, phase, message, per_round, rounds_left, fatal=not outlasts_run)

    def _limit(self, pool: PoolSnapshot) -> int:
        return self._plan.limits.gpu if pool.is_card else self._plan.limits.host

    def _holders(self, pool: str) -> str:
        assert self._latest is not None
        here = {name: process for name, process in self._latest.processes.items() if process.device == pool}
        return f"This job holds: {', '.join(f'{name} {format_bytes(item.footprint)}' for name, item in here.items())}."

    @staticmethod
    def _usage(snapshot: Snapshot | None, name: str, pool: PoolSnapshot) -> int:
        process = snapshot.processes.get(name) if snapshot else None
        return 0 if process is None else process.card if pool.is_card else process.host
