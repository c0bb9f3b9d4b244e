"""Has trainers and engines do their sides of a weight sync."""

from slime.backends.engine_spec import EngineAddress
from slime.config import Config
from slime.core.errors import RunError
from slime.ray.actor_group import NodeGroup, TrainerGroup


class WeightSync:
    def __init__(self, config: Config, trainers: TrainerGroup, nodes: NodeGroup) -> None:
        self._config, self._trainers, self._nodes = config, trainers, nodes

    def connect(self, engines: list[EngineAddress]) -> None:
        """`engines` are all of them, by rank. Call it once the trainers are built, and again after a replacement."""
        count = len(self._trainers.actors)
        self._trainers.call_each("connect_engines", [(engines[rank::count],) for rank in range(count)])

    def send(self, version: int) -> str | None:
        """The trainers must be awake, and the engines idle with their weights resumed. Returns a checksum of those."""
        checksums = {checksum for own in self._trainers.call("sync", version) for checksum in own}
        if len(checksums) > 1:
            raise RunError(f"After sync {version} the engines hold different weights, so the trainers have diverged.")
        return next(iter(checksums), None)
