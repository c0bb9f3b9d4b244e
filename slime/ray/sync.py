"""Has trainers and engines do their sides of a weight sync."""

import functools
from collections.abc import Callable
from typing import Any

from slime.config import Config
from slime.config.layout import engine_places
from slime.engines.client import EngineClient
from slime.engines.spec import EngineAddress
from slime.ray.actor_group import NodeGroup, TrainerGroup
from slime.weight_sync import engine_side
from slime.weight_sync.checksum import prove
from slime.weight_sync.outcomes import attempt, settled
from slime.weight_sync.rpc import Role

_BUCKET_SECONDS = 120  # NCCL may notice a dead engine only by this deadline


class WeightSync:
    def __init__(self, config: Config, trainers: TrainerGroup, nodes: NodeGroup) -> None:
        self._cluster, self._trainers, self._nodes = config.cluster, trainers, nodes
        self._wants_check = config.cluster.check_weight_update_equal

    def connect(self, engines: list[EngineAddress]) -> None:
        """`engines` are all of them, by rank. Call it once the trainers are built, and again after a replacement."""
        self._engines, cluster = engines, self._cluster
        self._with_group: set[Role] = set()
        if not engines:
            return
        doors: list[tuple[EngineAddress | None, int]] = [(None, 0)] * cluster.trainer_count
        if cluster.colocate:
            for engine, place in zip(engines, engine_places(cluster), strict=True):
                for rank, slot in enumerate(place.slots):
                    doors[place.node * cluster.actor_num_gpus_per_node + slot] = engine, rank
        self._trainers.call_each("connect_engine", list(doors))

    def send(self, version: int, role: Role) -> str | None:
        """The trainers must be awake, and the engines idle with their weights resumed. Returns a checksum of those.

        After a RunError that an engine caused, the trainers can go on, and every engine needs a new sync.
        """
        if not self._engines:
            return None
        if checks := self._wants_check and role == "target":
            expected, _ = self._step(engine_side.scramble, self._trainers.call("first_weights")[0])
        if self._cluster.colocate:
            checksum = settled(self._trainers.call("sync", version, role))[0]
        else:
            checksum = self._cast(version, role)
        if checks:
            self._step(engine_side.check_restored, expected)
            self._wants_check = False
        return checksum

    def _cast(self, version: int, role: Role) -> str:
        with_group, self._with_group = self._with_group, set()  # any failure may have broken them
        self._step(engine_side.get_ready)
        if role not in with_group:
            self._form_group(role)
        arrived, sent = self._step(engine_side.receive, role, trainers=("broadcast", role))
        checksum = prove(version, sent, arrived)
        if role == "target":
            self._step(EngineClient.name_version, version)
        self._with_group = with_group | {role}
        return checksum

    def _form_group(self, role: Role) -> None:
        host, (name, first) = self._nodes.host(0), next(iter(self._trainers.actors.items()))
        [(port, manifest, size)] = self._trainers.wait({name: first.offer_broadcast.remote(host, role)})
        self._step(engine_side.prepare, manifest, role)
        first_ranks = {}
        for engine in self._engines:
            first_ranks[engine.name], size = size, size + engine.tp_size
        seconds = min(_BUCKET_SECONDS, 30 * self._cluster.distributed_timeout_minutes)
        meeting = {"host": host, "port": port, "size": size, "seconds": seconds}
        self._step(engine_side.join, meeting, first_ranks, role, trainers=("join_broadcast", meeting, role))

    def _step(
        self, work: Callable[..., Any], *arguments: Any, trainers: tuple[Any, ...] = ()
    ) -> tuple[dict[str, Any], list[Any]]:
        """Does `work` on each engine while the trainers take a call. Returns the results by engine and by trainer."""
        on_nodes = self._nodes.begin("on_engines", functools.partial(attempt, work), *arguments)
        results = self._trainers.wait(on_nodes | (self._trainers.begin(*trainers) if trainers else {}))
        engines = {name: outcome for node in results[: len(on_nodes)] for name, outcome in node.items()}
        return engines, settled([*engines.values(), *results[len(on_nodes) :]])[len(engines) :]
