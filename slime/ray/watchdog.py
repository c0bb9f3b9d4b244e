"""Keeps the deadline of each call to an actor from outside that actor, and kills one that has hung.

A call may take any time while the actor's heartbeat shows progress. Only once a deadline has passed does the driver
look at heartbeats, through a Ray task on their node, so this depends on no actor and costs a healthy run nothing.
"""

import contextlib
import re
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import psutil
import ray
from ray.exceptions import RayError

from slime.core import heartbeat, preemption
from slime.core.errors import RunError

Calls = Mapping[str, ray.ObjectRef]  # by the actor's name

_TASK_SECONDS, _SECONDS_TO_DIE = 60, 30
_MOST_STACKS = 3
# Thread ids, which differ between equal stacks, and the frames with which every thread begins.
_NOISE = re.compile(r' 0x\w+|\n.*/threading\.py", line \d+ in (run|_bootstrap\w*)')


class ActorDied(RunError):
    """An actor's process has died or was killed for hanging, which is the cause of any other failure from then on."""


class Watchdog:
    """`seconds` is how long the actors that are awaited may all go without progress."""

    def __init__(self, job_id: str, logs: Path, seconds: float, collective_seconds: float) -> None:
        self.logs, self.seconds, self.collective_seconds, self._job_id = logs, seconds, collective_seconds, job_id
        self._options: dict[str, dict[str, Any]] = {}
        self._is_preemptible = False

    def watch(self, name: str, task_options: dict[str, Any]) -> None:
        """Register an actor, with the Ray options that put a task on its node."""
        self._options[name] = task_options

    def deadline(self) -> Callable[[Calls], None]:
        """Start a deadline. The function that is returned takes the pending calls, and raises if they have hung."""
        due = time.monotonic() + self.seconds

        def check(calls: Calls) -> None:
            nonlocal due
            if self._is_preemptible:
                preemption.check()
            if (now := time.monotonic()) < due or not calls:
                return
            silence = min(self._on_nodes(_silences, calls).values(), default=self.seconds)
            due = now + self.seconds - silence
            if silence >= self.seconds and (hung := _unfinished(calls)):
                raise self._kill(hung, f"made no progress for {self.seconds:g} s", "--hang-timeout")

        return check

    @contextlib.contextmanager
    def preemptible(self) -> Iterator[None]:
        """Let a signal end the waits in this block. They may outlast the grace period, and must involve no trainer."""
        self._is_preemptible = True
        try:
            yield
        finally:
            self._is_preemptible = False

    def blame_for_timeout(self, failed: str, others: Calls, seconds: float) -> ActorDied | None:
        """Kill the actors that have not returned, if the one that failed after `seconds` has sat out a collective.

        Their own deadline may not have passed, since they can have made progress after it began to wait.
        """
        limit = self.collective_seconds
        if seconds < limit or not others or self._on_nodes(_silences, [failed]).get(failed, 0) < limit:
            return None
        what = f"had not returned when {failed} gave up after {limit:g} s"
        return self._kill(late, what, "--distributed-timeout-minutes") if (late := _unfinished(others)) else None

    def kill_all(self) -> None:
        """Kill all actors, and wait until they have left their GPUs."""
        self._on_nodes(_kill, self._options)

    def _kill(self, names: list[str], what: str, flag: str) -> ActorDied:
        stacks = self._on_nodes(_dump_and_kill, names, self.logs)
        alike = defaultdict(list)
        for name in names:
            alike[_NOISE.sub("", stacks.get(name, "Its node does not answer."))].append(name)
        rarest = sorted(alike.items(), key=lambda item: len(item[1]))[:_MOST_STACKS]  # the others wait for those
        lines = [
            f"{', '.join(names)} {what}, and was killed. If that work is only slow, raise {flag}. "
            f"The logs in {self.logs} end with the Python stacks.",
            *(f"{', '.join(own)}:\n{stack}" for stack, own in rarest),
        ]
        return ActorDied("\n".join(lines))

    def _on_nodes(self, work: Callable[..., dict[str, Any]], names: Collection[str], *arguments: Any) -> dict[str, Any]:
        """Run `work` on each node that has some of these actors. Those of a node that does not answer are left out."""
        by_node = defaultdict(list)
        for name in names:
            by_node[self._options[name]["scheduling_strategy"].placement_group_bundle_index].append(name)
        task = ray.remote(work)
        calls = [
            task.options(**self._options[own[0]]).remote(self._job_id, own, *arguments) for own in by_node.values()
        ]
        results: dict[str, Any] = {}
        for call in ray.wait(calls, num_returns=len(calls), timeout=_TASK_SECONDS)[0]:
            with contextlib.suppress(RayError):
                results |= ray.get(call)
        return results


def heartbeat_path(job_id: str, name: str) -> Path:
    """Return where an actor on this node has its heartbeat: in Ray's session folder, which is on a local disk."""
    own = ray.get_runtime_context().get_node_id()
    [socket] = [node["RayletSocketName"] for node in ray.nodes() if node["NodeID"] == own]
    return Path(socket).with_name(f"slime-{job_id}-{name}.heartbeat")


def _unfinished(calls: Calls) -> list[str]:
    finished = ray.wait(list(calls.values()), num_returns=len(calls), timeout=0)[0]
    return [name for name, call in calls.items() if call not in finished]


def _silences(job_id: str, names: list[str]) -> dict[str, float]:
    return {name: heartbeat.silence(heartbeat_path(job_id, name)) for name in names}


def _dump_and_kill(job_id: str, names: list[str], logs: Path) -> dict[str, str]:
    stacks = {}
    for name in names:
        path = heartbeat_path(job_id, name)
        process = heartbeat.process_of(path)
        stacks[name] = heartbeat.stacks_of(process, path) if process else "It has not started, or has ended."
        with contextlib.suppress(OSError), (logs / f"{name}.log").open("a") as log:  # the disk may be full
            print(f"Killed for making no progress.\n{stacks[name]}", file=log)
    _kill(job_id, names)
    return stacks


def _kill(job_id: str, names: list[str]) -> dict[str, Any]:
    processes = [process for name in names if (process := heartbeat.process_of(heartbeat_path(job_id, name)))]
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(processes, _SECONDS_TO_DIE)
    return {}
