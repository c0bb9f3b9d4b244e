"""Has trainers and engines do their sides of a weight sync."""

import functools
from collections.abc import Callable
from typing import Any

from slime.backends.engine_client import EngineClient
from slime.backends.engine_spec import EngineAddress
from slime.config import Config
from slime.config.layout import engine_places
from slime.ray.actor_group import NodeGroup, TrainerGroup
from slime.weight_sync import engine_side
from slime.weight_sync.outcomes import attempt, settled
from slime.weight_sync.proof import prove

_BUCKET_SECONDS = 120  # NCCL may notice a dead engine only by this deadline


class WeightSync:
    def __init__(self, config: Config, trainers: TrainerGroup, nodes: NodeGroup) -> None:
        self._cluster, self._trainers, self._nodes = config.cluster, trainers, nodes
        self._wants_check = config.cluster.check_weight_update_equal

    def connect(self, engines: list[EngineAddress]) -> None:
        """`engines` are all of them, by rank. Call it once the trainers are built, and again after a replacement."""
        self._engines, self._has_group, cluster = engines, False, self._cluster
        if not engines:
            return
        doors: list[tuple[EngineAddress | None, int]] = [(None, 0)] * cluster.trainer_count
        if cluster.colocate:
            for engine, place in zip(engines, engine_places(cluster), strict=True):
                for rank, slot in enumerate(place.slots):
                    doors[place.node * cluster.actor_num_gpus_per_node + slot] = engine, rank
        self._trainers.call_each("connect_engine", list(doors))

    def send(self, version: int) -> str | None:
        """The trainers must be awake, and the engines idle with their weights resumed. Returns a checksum of those.

        After a RunError that an engine caused, the trainers can go on, and every engine needs a new sync.
        """
        if not self._engines:
            return None
        if self._wants_check:
            expected, _ = self._step(engine_side.scramble, self._trainers.call("first_weights")[0])
        checksum = settled(self._trainers.call("sync", version))[0] if self._cluster.colocate else self._cast(version)
        if self._wants_check:
            self._step(engine_side.check_restored, expected)
            self._wants_check = False
        return checksum

    def _cast(self, version: int) -> str:
        had_group, self._has_group = self._has_group, False  # any failure may have broken it
        self._step(engine_side.get_ready)
        if not had_group:
            self._form_group()
        arrived, sent = self._step(engine_side.receive, trainers=("broadcast",))
        checksum = prove(version, sent, arrived)
        self._step(EngineClient.name_version, version)
        self._has_group = True
        return checksum

    def _form_group(self) -> None:
        host, (name, first) = self._nodes.host(0), next(iter(self._trainers.actors.items()))
        [(port, manifest, size)] = self._trainers.wait({name: first.offer_broadcast.remote(host)})
        self._step(engine_side.prepare, manifest)
        first_ranks = {}
        for engine in self._engines:
            first_ranks[engine.name], size = size, size + engine.tp_size
        seconds = min(_BUCKET_SECONDS, 30 * self._cluster.distributed_timeout_minutes)
        meeting = {"host": host, "port": port, "size": size, "seconds": seconds}
        self._step(engine_side.join, meeting, first_ranks, trainers=("join_broadcast", meeting))

    def _step(
        self, work: Callable[..., Any], *arguments: Any, trainers: tuple[Any, ...] = ()
    ) -> tuple[dict[str, Any], list[Any]]:
        """Does `work` on each engine while the trainers take a call. Returns the results by engine and by trainer."""
        on_nodes = self._nodes.begin("on_engines", functools.partial(attempt, work), *arguments)
        results = self._trainers.wait(on_nodes | (self._trainers.begin(*trainers) if trainers else {}))
        engines = {name: outcome for node in results[: len(on_nodes)] for name, outcome in node.items()}
        return engines, settled([*engines.values(), *results[len(on_nodes) :]])[len(engines) :]
