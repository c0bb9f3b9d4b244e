"""Coordinates the trainers and the engines in a weight sync."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ray

from slime.config import Config
from slime.config.layout import engine_places
from slime.engines.client import EngineClient
from slime.engines.spec import EngineAddress
from slime.ray.actor_group import NodeGroup, TrainerGroup
from slime.weight_sync import control
from slime.weight_sync.checksum import Sent, verify
from slime.weight_sync.rpc import Role, attempt, results_or_raise

_BUCKET_SECONDS = 120  # NCCL may notice a dead engine only by this deadline


class WeightSync:
    def __init__(self, config: Config, trainers: TrainerGroup, nodes: NodeGroup) -> None:
        self._cluster, self._trainers, self._nodes = config.cluster, trainers, nodes
        self._wants_check = config.cluster.check_weight_update_equal
        self._with_fallback: set[Role] = set()
        self._warnings: list[str] = []

    def connect(self, by_node: list[dict[str, EngineAddress]]) -> None:
        """Pair the trainers with each node's engines. Call it once they are built, and again after a replacement."""
        self._engines = list({name: engine for own in by_node for name, engine in own.items()}.values())
        self._prepared: set[Role] = set()
        if not self._engines:
            return
        cluster, self._are_wide = self._cluster, all(engine.tp_size > 1 for engine in self._engines)
        engine_ranks: list[tuple[EngineAddress | None, int]] = [(None, 0)] * cluster.trainer_count
        if cluster.colocate and not cluster.syncs_through_files:
            for engine, place in zip(self._engines, engine_places(cluster), strict=False):  # frozen ones come last
                ranks = iter(range(engine.tp_size))
                for node in place.nodes:
                    for slot in place.slots[: engine.tp_size // place.node_count]:  # an embedded server takes one
                        trainer = node * cluster.actor_num_gpus_per_node + slot
                        engine_ranks[trainer] = by_node[node][engine.name], next(ranks)
        self._trainers.call_each("connect_engine", [(*own, self._are_wide) for own in engine_ranks])

    def send(self, version: int, role: Role) -> str | None:
        """Sync the weights and return their checksum. Trainers must be awake, and engines idle with weights resumed.

        After a RunError that an engine caused, the trainers can go on, and every engine needs a new sync.
        """
        if not self._engines:
            return None
        if checks := self._wants_check and role == "target":
            expected, _ = self._step(control.poison, self._trainers.call("first_weights")[0])
        if self._cluster.syncs_through_files:
            checksum, fallback = self._through_files(version, role)
        elif self._cluster.colocate:
            checksum, fallback = results_or_raise(self._trainers.call("sync", version, role))[0]
        else:
            checksum, fallback = self._broadcast(version, role)
        if checks:
            self._step(control.check_restored, expected)
            self._wants_check = False
        if fallback and role not in self._with_fallback:
            self._with_fallback.add(role)
            self._warnings.append(
                f"The engines load the {role} model with SGLang's own load_weights, which is slower than direct "
                f"writes. The direct loader does not apply: {fallback}"
            )
        return checksum

    def take_warnings(self) -> list[str]:
        """Return the warnings of the syncs since the last call. Each comes once in a run."""
        warnings, self._warnings = self._warnings, []
        return warnings

    def _broadcast(self, version: int, role: Role) -> tuple[str, str | None]:
        def receive(loader: control.Loader) -> tuple[dict[str, Any], list[Sent]]:
            return self._step(control.receive_broadcast, loader, role, trainers=("broadcast", loader, role))

        return self._load(version, role, self._form_group, receive)

    def _through_files(self, version: int, role: Role) -> tuple[str, str | None]:
        name = f"{'weight' if role == 'target' else role}_v{version:06d}"
        folder = Path(str(self._cluster.update_weight_disk_dir)).expanduser().absolute() / name
        sent = results_or_raise(self._trainers.call("write_weights", folder, role, self._engines))

        def prepare(role: Role) -> dict[str, list[control.Status]]:
            return self._step(control.prepare, self._ask_first_trainer("manifest", role), role)[0]

        def receive(loader: control.Loader) -> tuple[dict[str, Any], list[Sent]]:
            return self._step(control.receive_files, loader, str(folder), role)[0], sent

        if self._cluster.group.is_stock:
            result: tuple[str, str | None] = verify(version, sent, {}), None
            self._step(EngineClient.load_folder, str(folder), version)
        else:
            result = self._load(version, role, prepare, receive)
        if not self._cluster.update_weight_disk_keep_files:
            self._nodes.call("remove_folder", folder)
        return result

    def _load(
        self,
        version: int,
        role: Role,
        prepare: Callable[[Role], dict[str, list[control.Status]]],
        receive: Callable[[control.Loader], tuple[dict[str, Any], list[Sent]]],
    ) -> tuple[str, str | None]:
        """Load the engines by a route's steps. Return the checksum, and the reason if they use the general loader."""
        prepared, self._prepared = self._prepared, set()  # any failure may have broken their groups
        statuses, _ = self._step(control.get_ready, role)
        if role not in prepared:
            statuses = prepare(role)
        for loader in control.choose_loaders(status for ranks in statuses.values() for status in ranks):
            receipts, sent = receive(loader)
            checksum = verify(version, sent, {name: [each["sums"] for each in own] for name, own in receipts.items()})
        if role == "target":
            self._step(EngineClient.name_version, version)
        self._prepared = prepared | {role}
        return checksum, control.first_fallback(receipt for ranks in receipts.values() for receipt in ranks)

    def _ask_first_trainer(self, method: str, *arguments: Any) -> Any:
        name, first = next(iter(self._trainers.actors.items()))
        return self._trainers.wait({name: getattr(first, method).remote(*arguments)})[0]

    def _form_group(self, role: Role) -> dict[str, list[control.Status]]:
        """Prepare the engines for the trainers' buckets, and join both in a broadcast group."""
        host = self._nodes.host(0)
        port, manifest, size = self._ask_first_trainer("offer_broadcast", host, role)
        statuses, _ = self._step(control.prepare, manifest, role)
        first_ranks = {}
        for engine in self._engines:
            first_ranks[engine.name], size = size, size + engine.tp_size
        if self._are_wide:
            wants, _ = self._step(control.wants, role)
            by_rank = {first_ranks[name] + rank: own for name in first_ranks for rank, own in enumerate(wants[name])}
            schedules = self._trainers.call("plan_exchange", ray.put(by_rank), role)[0]
            self._step(control.follow, ray.put(schedules), first_ranks, role)
        seconds = min(_BUCKET_SECONDS, 30 * self._cluster.distributed_timeout_minutes)
        rendezvous = {"host": host, "port": port, "size": size, "seconds": seconds}
        self._step(control.join, rendezvous, first_ranks, role, trainers=("join_broadcast", rendezvous, role))
        return statuses

    def _step(
        self, work: Callable[..., Any], *arguments: Any, trainers: tuple[Any, ...] = ()
    ) -> tuple[dict[str, Any], list[Any]]:
        """Run `work` on each engine while the trainers run a method. Return the results by engine and by trainer."""
        on_nodes = self._nodes.begin("on_engines", functools.partial(attempt, work), *arguments)
        results = self._trainers.wait(on_nodes | (self._trainers.begin(*trainers) if trainers else {}))
        engines = {name: outcome for node in results[: len(on_nodes)] for name, outcome in node.items()}
        return engines, results_or_raise([*engines.values(), *results[len(on_nodes) :]])[len(engines) :]
