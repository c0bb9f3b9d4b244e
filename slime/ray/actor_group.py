"""Groups of Ray actors that the driver calls as one: the trainer ranks, and the nodes with their engines."""

import os
from typing import Any

from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.engines.process import COMPUTE_ENVIRONMENT
from slime.memory.plan import Plan
from slime.ray.calls import gather
from slime.ray.node_actor import NodeActor, NodeInfo
from slime.ray.placement_group import Nodes, sees_only
from slime.ray.train_actor import TrainRayActor
from slime.ray.watchdog import Watchdog
from slime.transport import actor_options


class ActorGroup:
    """Calls a method on several named actors at once."""

    def __init__(self, actors: dict[str, Any], watchdog: Watchdog) -> None:
        self.actors, self._watchdog = actors, watchdog

    def begin(self, method: str, *arguments: Any) -> dict[str, Any]:
        """Submit the call to each actor, and return the object refs by actor name."""
        return {name: getattr(actor, method).remote(*arguments) for name, actor in self.actors.items()}

    def call(self, method: str, *arguments: Any) -> list[Any]:
        """Call each actor with the same arguments, and return the results in order."""
        return self.wait(self.begin(method, *arguments))

    def call_each(self, method: str, arguments: list[tuple[Any, ...]]) -> list[Any]:
        """Call each actor with its own tuple of arguments, and return the results in order."""
        pairs = zip(self.actors.items(), arguments, strict=True)
        return self.wait({name: getattr(actor, method).remote(*own) for (name, actor), own in pairs})

    def wait(self, calls: dict[str, Any]) -> list[Any]:
        return list(gather(calls, self._watchdog).values())


class NodeGroup(ActorGroup):
    """One `NodeActor` for each node of the job."""

    def __init__(self, config: Config, nodes: Nodes) -> None:
        timeout = 60 * config.cluster.distributed_timeout_minutes
        actors = {
            f"node-{node}": nodes.start(NodeActor, f"node-{node}", node, gpus, timeout, config.faults, num_gpus=gpus)
            for node, gpus in enumerate(nodes.gpus)
        }
        super().__init__(actors, nodes.watchdog)
        self.infos: list[NodeInfo] = self.call("describe")
        peers = [address.rpartition(":")[0].strip("[]") for address in config.cluster.rollout_external_engine_addrs]
        peers.append(config.router.sglang_router_ip or "localhost")
        self._is_local = len(actors) == 1 and all(peer in ("127.0.0.1", "::1", "localhost") for peer in peers)
        self._networks = self.call_each("network", [(self.host(node),) for node in range(len(actors))])

    def host(self, node: int) -> str:
        """Return the address that the node's servers listen on."""
        return "127.0.0.1" if self._is_local else self.infos[node].address

    def gpu(self, node: int, slot: int) -> str | None:
        return self.infos[node].gpus[slot] if self.infos[node].gpus else None

    def environment(self, node: int, name: str, processes: int) -> dict[str, str]:
        """Return the network and thread variables for one of `processes` that compute on the node at once.

        Ray would give each process a single thread.
        """
        info = self.infos[node]
        threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, info.cores // processes))
        # NCCL lets two ranks share a GPU only if it takes them to be on different hosts.
        disguise = {"NCCL_HOSTID": name} if len(set(info.gpus)) < len(info.gpus) else {}
        return self._networks[node] | disguise | {"OMP_NUM_THREADS": threads}


class TrainerGroup(ActorGroup):
    """One `TrainRayActor` for each rank."""

    def __init__(self, config: Config, sources: ModelSources, nodes: Nodes, hosts: NodeGroup) -> None:
        cluster = config.cluster
        self._per_node, self._host = cluster.actor_num_gpus_per_node, hosts.host(0)
        self.places: dict[str, tuple[int, str | None]] = {}  # node and GPU
        actors, options = {}, actor_options(cluster.rollout_data_transport)
        for rank in range(0 if config.rollout.debug_rollout_only else cluster.trainer_count):
            (node, slot), name = divmod(rank, self._per_node), f"trainer-{rank}"
            gpu, env = hosts.gpu(node, slot), COMPUTE_ENVIRONMENT | hosts.environment(node, name, self._per_node)
            self.places[name] = node, gpu
            if gpu is None:  # large tensors in huge pages: faults on fresh ones take a sixth of a step
                env["THP_MEM_ALLOC_ENABLE"] = "1"
            env |= cluster.train_env_vars | sees_only(gpu)
            actors[name] = nodes.start(TrainRayActor, name, node, config, sources, rank, env=env, **options)
        super().__init__(actors, nodes.watchdog)

    def prepare(self, plan: Plan) -> None:
        """Open the rendezvous store on rank 0, and have all ranks join it and allocate their CPU memory."""
        if not (names := list(self.actors)):
            return
        [port] = self.wait({names[0]: self.actors[names[0]].open_store.remote(self._host)})
        self.call("prepare", self._host, port, plan.placement, plan.allocator_limit)
