"""The actor around one Megatron rank. The driver imports this file, so torch is imported only inside the actor."""

import os
import time
from datetime import timedelta
from typing import TYPE_CHECKING

from slime.backends.engine_client import EngineClient
from slime.backends.engine_spec import EngineAddress
from slime.config import Config
from slime.core.errors import RunError
from slime.memory.readings import SelfReport
from slime.memory.sizes import Placement
from slime.models.sources import ModelSources
from slime.models.weight_map import hf_shapes
from slime.ray.placement_group import Workplace
from slime.transport import Ticket

if TYPE_CHECKING:
    from slime.weight_sync.sender import WeightSender


class TrainRayActor:
    def __init__(self, workplace: Workplace, config: Config, sources: ModelSources, rank: int) -> None:
        workplace.enter(f"trainer-{rank}")
        import torch

        import slime.backends.megatron_utils.trainer  # noqa: F401 (slow, and all ranks can do it at once)

        self._config, self._sources, self._rank = config, sources, rank
        self._device = torch.device("cpu" if config.device == "cpu" else "cuda:0")
        self._timeout = timedelta(minutes=config.cluster.distributed_timeout_minutes)
        self.engines: list[EngineClient] = []
        self._sender: WeightSender | None = None
        self._is_built = False

    def open_store(self, host: str) -> int:
        from slime.backends.megatron_utils.process_group import open_store

        self._store = open_store(host, self._config.cluster.trainer_count, self._timeout)
        return self._store.port

    def prepare(self, host: str, port: int, placement: Placement, allocator_limit: int | None) -> None:
        """Takes host memory only."""
        import torch

        from slime.backends.megatron_utils.process_group import join
        from slime.backends.megatron_utils.trainer import Trainer
        from slime.transport import BatchReceiver

        cluster = self._config.cluster
        if self._rank:
            self._store = torch.distributed.TCPStore(host, port, cluster.trainer_count, timeout=self._timeout)
        join(self._store, self._rank, cluster.trainer_count, self._device, self._timeout)
        if allocator_limit:  # it then gives cached blocks back before it would pass the limit
            torch.cuda.set_per_process_memory_fraction(min(1.0, allocator_limit / torch.cuda.mem_get_info()[1]))
        self.trainer = Trainer(self._config, self._sources, placement, self._device)
        self._receiver = BatchReceiver(cluster.rollout_data_transport, self._device, self._timeout.total_seconds())

    def build(self, rounds: int) -> None:
        self.trainer.build(rounds)
        self._is_built = True

    def connect_engines(self, engines: list[EngineAddress]) -> None:
        """`engines` are those that get their weights from this trainer."""
        from slime.weight_sync.sender import WeightSender

        self.engines = [EngineClient(address, self._timeout.total_seconds()) for address in engines]
        if engines:
            cluster, shapes = self._config.cluster, hf_shapes(self._sources.shape)
            views = {part.name: view for share in self.trainer.weight_shares() for part, view in share.views.items()}
            self._sender = WeightSender(views, shapes, cluster.update_weight_buffer_size, same_card=cluster.colocate)

    def train(self, rollout_id: int, ticket: Ticket) -> tuple[list[dict[str, float]], float]:
        """Returns the metrics of each step, and the seconds that the batch took to arrive."""
        import torch

        started = time.perf_counter()
        batch = self._receiver.receive(ticket)
        seconds = time.perf_counter() - started
        try:
            return self.trainer.train(rollout_id, batch), seconds
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"The card ran out of memory in round {rollout_id}. Lower --max-tokens-per-gpu, or add "
                f"--recompute-granularity full, or end what else uses the card.\n{error}"
            ) from None

    def sync(self, version: int) -> list[str]:
        """Returns the checksum of each of its engines."""
        return [self._sender.send(engine, version) for engine in self.engines] if self._sender else []

    def wake(self) -> None:
        self.trainer.wake()
        if self._device.type == "cuda":
            import torch

            torch.cuda.synchronize()

    def sleep(self) -> None:
        self.trainer.sleep()

    def save(self, rollout_id: int, wait: bool) -> None:
        self.trainer.save(rollout_id, wait)

    def finish_saving(self) -> None:
        self.trainer.checkpoints.finish()

    def report(self) -> SelfReport:
        import torch

        from slime.memory.process import settled_allocator_bytes

        allocated, on_card = settled_allocator_bytes(), self._device.type == "cuda"
        movable = self.trainer.movable_bytes if self._is_built else 0
        staging = self._sender.staging.bytes if self._sender else None
        staged = staging.nbytes if staging is not None and staging.is_cuda else 0
        return SelfReport(
            pid=os.getpid(),
            allocated=allocated,
            reserved=torch.cuda.memory_reserved() + staged if on_card else 0,
            movable_host=self._receiver.held_bytes + movable * (not on_card),
            movable_card=self._receiver.held_device_bytes + movable * on_card,
            borrowed_host=self.trainer.reference.borrowed_bytes if self.trainer.reference else 0,
        )
