"""The actor around one Megatron rank. The driver imports this file, so torch is imported only inside the actor."""

import functools
import os
import time
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.core import heartbeat
from slime.core.errors import RunError
from slime.core.plugins import load_function
from slime.engines.client import EngineClient
from slime.engines.spec import EngineAddress
from slime.memory.heap import freeze_objects
from slime.memory.sizes import DRAFT_STAGING_BYTES, Placement
from slime.memory.snapshot import SelfReport
from slime.models.fp8 import serves_fp8
from slime.ray.placement_group import ActorContext
from slime.transport import Ticket
from slime.weight_sync.checksum import Sent
from slime.weight_sync.control import Loader
from slime.weight_sync.rpc import Role, attempt

if TYPE_CHECKING:
    from slime.weight_sync.files import FileWriter
    from slime.weight_sync.source import WeightSource


class TrainRayActor:
    def __init__(self, context: ActorContext, config: Config, sources: ModelSources, rank: int) -> None:
        context.enter()
        with heartbeat.beating():
            import torch

            import slime.trainer.trainer  # noqa: F401 (slow, and all ranks can do it at once)
            from slime.engines.sglang.compat import match_nccl_settings

        match_nccl_settings()
        self._config, self._sources, self._rank = config, sources, rank
        self._serves_fp8 = serves_fp8(config, sources.spec)
        self._device = torch.device("cpu" if config.device == "cpu" else "cuda:0")
        self._timeout = timedelta(minutes=config.cluster.distributed_timeout_minutes)
        self._weights: dict[Role, WeightSource] = {}
        self._writers: dict[Role, FileWriter] = {}
        self._rendezvous_stores: dict[Role, object] = {}
        self._is_built = False
        self._finished: tuple[int, int, bytes] | None = None  # a round, and the steps and RNG states after it

    def open_store(self, host: str) -> int:
        from slime.trainer.process_group import open_store

        self._store = open_store(host, self._config.cluster.trainer_count, self._timeout)
        return self._store.port

    def prepare(self, host: str, port: int, placement: Placement, allocator_limit: int | None) -> None:
        """Join the process group and create the trainer, which allocates only CPU memory until `build`."""
        import torch

        from slime.trainer.process_group import join
        from slime.trainer.trainer import Trainer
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
        freeze_objects()

    def connect_engine(self, engine: EngineAddress | None, rank: int, are_wide: bool) -> None:
        """Set up this rank's weight sync. If colocated, `rank` of `engine` shares its GPU.

        The engines `are_wide` if each has several ranks.
        """
        from slime.weight_sync.broadcast import Broadcaster
        from slime.weight_sync.colocated import WeightSender
        from slime.weight_sync.source import WeightSource

        # A hung engine must be given up before the other trainers give this one up.
        self.engine = EngineClient(engine, self._timeout.total_seconds() / 2) if engine else None
        self._engine_rank = rank
        if not self._weights:
            limit = self._config.cluster.update_weight_buffer_size
            self._weights["target"] = WeightSource(self.trainer.weight_shards(), limit, self._serves_fp8)
            if self._config.syncs_draft:
                self._weights["draft"] = WeightSource(self.trainer.draft_shards(), min(limit, DRAFT_STAGING_BYTES))
            self._senders = {role: WeightSender(source, role) for role, source in self._weights.items()}
            self._broadcasters = {role: Broadcaster(source, are_wide) for role, source in self._weights.items()}

    def first_weights(self) -> str | None:
        """Return the Hugging Face folder that the policy started from, or None if the engines get other weights."""
        sources = self._sources
        if self._config.tuning.lora_adapter_path or self._serves_fp8 or sources.spec.is_fp8:
            return None
        return str(sources.hf_folder) if sources.policy in (sources.hf_folder, sources.reference) else None

    def sync(self, version: int, role: Role) -> tuple[str, str | None] | RunError:
        """Sync to colocated engines. Return the checksum, and the reason if they use the general loader."""
        sender = self._senders[role]
        checksum = attempt(sender.send, self.engine, version, self._engine_rank)
        return checksum if isinstance(checksum, RunError) else (checksum, sender.fallback)

    def offer_broadcast(self, host: str, role: Role) -> tuple[int, dict[str, Any], int]:
        """Open a rendezvous store on rank 0, and return its port with the result of `Broadcaster.offer`."""
        from slime.trainer.process_group import open_store

        store = self._rendezvous_stores[role] = open_store(host, 1, self._timeout)
        return store.port, *self._broadcasters[role].offer()

    def join_broadcast(self, rendezvous: dict[str, Any], role: Role) -> RunError | None:
        return attempt(self._broadcasters[role].join, rendezvous)

    def plan_exchange(self, wants: dict[int, Any], role: Role) -> dict[int, Any]:
        with heartbeat.beating():
            return self._broadcasters[role].plan(wants)

    def broadcast(self, loader: Loader, role: Role) -> Sent | RunError:
        return attempt(self._broadcasters[role].send, loader)

    def manifest(self, role: Role) -> dict[str, Any]:
        return self._weights[role].manifest()

    def write_weights(self, folder: Path, role: Role, engines: list[EngineAddress]) -> Sent | RunError:
        """Write the weights to `folder` together with the other ranks, and then call the post-write hook."""
        from slime.checkpoint.hf_export import write_config_and_tokenizer
        from slime.weight_sync.files import FileWriter

        config, sources = self._config, self._sources
        if role not in self._writers:
            self._writers[role] = FileWriter(self._weights[role])
        describe = functools.partial(
            write_config_and_tokenizer,
            origin=sources.hf_folder,
            spec=sources.spec,
            dtype=config.training.dtype,
            fp8=self._serves_fp8,
        )
        sent = attempt(self._writers[role].write, folder, describe if role == "target" else None)
        if (hook := config.cluster.custom_update_weight_post_write_path) and not isinstance(sent, RunError):
            load_function(str(hook))(config.flat(), str(folder), engines)
        return sent

    def train(self, rollout_id: int, handle: Ticket) -> tuple[list[dict[str, float]], float]:
        """Receive this rank's shard and train on it. Return the metric records, and the seconds it took to arrive."""
        import torch

        from slime.checkpoint.rng_states import generator_states

        started = time.perf_counter()
        batch = self._receiver.receive(handle)
        seconds = time.perf_counter() - started
        try:
            records = self.trainer.train(rollout_id, batch)
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"The GPU ran out of memory in round {rollout_id}. Lower --max-tokens-per-gpu, or add "
                f"--recompute-granularity full, or end what else uses the GPU.\n{error}"
            ) from None
        self._finished = rollout_id, self.trainer.steps_begun, generator_states(self._device.type == "cuda")
        return records, seconds

    def return_to_round(self, rollout_id: int) -> bool:
        """Undo a round that failed before its first optimizer step. Return whether this rank now holds that round."""
        from slime.checkpoint.rng_states import set_generator_states

        if not self._finished or self._finished[:2] != (rollout_id, self.trainer.steps_begun):
            return False
        set_generator_states(self._finished[2], self._device.type == "cuda")
        return True

    def wake(self, for_training: bool) -> None:
        self.trainer.wake(for_training)
        if self._device.type == "cuda":
            import torch

            torch.cuda.synchronize()

    def sleep(self) -> None:
        self.trainer.sleep()

    def save(self, rollout_id: int, wait: bool) -> None:
        self.trainer.save(rollout_id, wait)

    def finish_saving(self) -> None:
        self.trainer.actor.checkpoints.finish()

    def report(self) -> SelfReport:
        import torch

        from slime.memory.process import settled_allocator_bytes

        allocated, on_gpu = settled_allocator_bytes(), self._device.type == "cuda"
        movable = self.trainer.movable_bytes if self._is_built else 0
        staged = sum(source.gpu_bytes for source in self._weights.values())
        return SelfReport(
            pid=os.getpid(),
            allocated=allocated,
            reserved=torch.cuda.memory_reserved() + staged if on_gpu else 0,
            movable_host=self._receiver.held_bytes + (0 if on_gpu else movable),
            movable_gpu=self._receiver.held_device_bytes + (movable if on_gpu else 0),
            borrowed_host=self.trainer.borrowed_host_bytes,
        )
