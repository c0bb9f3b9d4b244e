"""The driver's view of all engines of a job, on whichever nodes they run."""

from collections import Counter
from dataclasses import replace
from typing import Any

from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.config.layout import EnginePlace, engine_places
from slime.engines.external import external_address
from slime.engines.spec import EngineAddress, EngineSpec, Rendezvous, Speculation
from slime.memory.plan import Plan
from slime.memory.snapshot import DraftAudit, engine_parts
from slime.ray.actor_group import NodeGroup
from slime.ray.engine_handle import EngineLaunch


class EngineGroup:
    """Starts the engines in the background when it is constructed, and calls them through their node actors."""

    def __init__(self, plan: Plan, sources: ModelSources, nodes: NodeGroup) -> None:
        self._nodes = nodes
        cluster, groups = plan.workload.config.cluster, plan.groups or (plan,)
        places = {f"engine-{rank}": place for rank, place in enumerate(engine_places(cluster))}
        self.plans = {name: groups[place.group] for name, place in places.items()}
        self._launches = _launches(places, [_spec(group, sources) for group in groups], nodes)
        self._models = {name: own.workload.config.cluster.group.model for name, own in self.plans.items()}
        self._policy = cluster.group.model
        if cluster.is_external:
            external = [
                external_address(f"engine-{rank}", str(group.address), group.gpus_per_engine)
                for rank, group in enumerate(cluster.groups)
            ]
            nodes.wait({"node-0": nodes.actors["node-0"].adopt_engines.remote(external)})
            self._launches = {address.name: [] for address in external}
            self._models = dict.fromkeys(self._launches, self._policy)
        # The names that the monitor has for each engine, in the order of ranks.
        self.parts = {
            engine: [part for launch in launches for part in engine_parts(launch.name, launch.gpus)]
            for engine, launches in self._launches.items()
        }
        self.allocated: dict[str, list[int]] = {}  # by engine and rank, as of the last `inspect`
        self._start(list(self._launches))

    def addresses(self) -> list[EngineAddress]:
        """Return the addresses of the policy's engines."""
        return self.addresses_by_model()[self._policy]

    def addresses_by_model(self) -> dict[str, list[EngineAddress]]:
        """Return the addresses of each model's engines, the policy's first."""
        found: dict[str, list[EngineAddress]] = {self._policy: []}
        for name, address in self.call("address").items():
            found.setdefault(self._models[name], []).append(address)
        return found

    def addresses_by_node(self) -> list[dict[str, EngineAddress]]:
        """Return, for each node, the addresses of the policy's engines there, as a process on that node needs them."""
        firsts = self.call("address")
        return [
            {
                engine: replace(firsts[engine], rpc_path=own.rpc_path, local_ranks=own.local_ranks)
                for engine, own in servers.items()
                if self._models[engine] == self._policy
            }
            for servers in self._nodes.call("call_servers", "address")
        ]

    def wait_until_ready(self) -> None:
        self._nodes.wait(self._starting)

    def call(self, method: str, *arguments: Any) -> dict[str, Any]:
        """Call a method of each `EngineHandle`, and return the results by engine name."""
        by_node = self._nodes.call("call_engines", method, *arguments)
        return {name: result for own in by_node for name, result in own.items()}

    def inspect(self) -> dict[str, DraftAudit]:
        """Read all ranks' allocators, and return the audit of each draft. The engines must be idle, with weights."""
        found = self.call("inspect")
        self.allocated = {engine: allocated for engine, (allocated, _) in found.items()}
        return {engine: audit for engine, (_, audit) in found.items() if audit}

    def check_alive(self) -> None:
        self._nodes.call("call_servers", "check_alive")

    def failures(self) -> dict[str, str]:
        """Probe all engines, and return the error messages of each that has failed on any of its nodes."""
        failures: dict[str, list[str]] = {}
        for servers in self._nodes.call("call_servers", "failure"):
            for engine, failure in servers.items():
                if failure:
                    failures.setdefault(engine, []).append(failure)
        return {engine: "\n".join(own) for engine, own in failures.items()}

    def replace(self, names: list[str]) -> None:
        """Restart the named engines, on all their nodes. An external one is only waited for."""
        self._nodes.call("call_servers", "stop", names)
        for name in names:
            self._launches[name] = [launch.again() for launch in self._launches[name]]
            self.allocated.pop(name, None)
        self._start(names)
        self.wait_until_ready()

    def _start(self, names: list[str]) -> None:
        rendezvous = self._start_servers([launch for name in names for launch in self._launches[name][:1]])
        self._start_servers(
            [replace(launch, rendezvous=rendezvous[name]) for name in names for launch in self._launches[name][1:]]
        )
        self._starting = self._nodes.begin("call_servers", "wait_until_ready", names)

    def _start_servers(self, launches: list[EngineLaunch]) -> dict[str, Rendezvous]:
        by_node: list[list[EngineLaunch]] = [[] for _ in self._nodes.infos]
        for launch in launches:
            by_node[launch.node].append(launch)
        started = self._nodes.call_each("start_servers", [(own,) for own in by_node])
        return {engine: rendezvous for own in started for engine, rendezvous in own.items()}


def _launches(
    places: dict[str, EnginePlace], specs: list[EngineSpec], nodes: NodeGroup
) -> dict[str, list[EngineLaunch]]:
    """Return, for each engine, how to launch its server on each of its nodes."""
    processes = Counter(node for place in places.values() for node in place.nodes for _ in place.slots)
    launches: dict[str, list[EngineLaunch]] = {}
    for rank, (name, place) in enumerate(places.items()):
        own_spec = replace(specs[place.group], seed=specs[place.group].seed + rank)
        launches[name] = []
        for node_rank, node in enumerate(place.nodes):
            gpus = [gpu for slot in place.slots if (gpu := nodes.gpu(node, slot)) is not None]
            environment = nodes.environment(node, name, processes[node])
            launches[name].append(EngineLaunch(name, node, own_spec, gpus, nodes.host(node), environment, node_rank))
    return launches


def _spec(plan: Plan, sources: ModelSources) -> EngineSpec:
    config = plan.workload.config
    engine, layout, speculation = config.engine, plan.workload.engine_layout, None
    if engine.sglang_speculative_algorithm:
        speculation = Speculation(
            sources.hf_folder if config.drafts_with_mtp else sources.draft_folder,
            engine.sglang_speculative_num_steps,
            engine.sglang_speculative_eagle_topk,
            engine.sglang_speculative_num_draft_tokens,
            engine.speculative_max_batch_size,
            is_mtp=config.drafts_with_mtp,
        )
    spec = EngineSpec(
        kind=engine.rollout_engine,
        model_dir=sources.hf_folder,
        device=config.device,
        dtype=config.training.dtype,
        # A resumed run must not repeat the random numbers of its start.
        seed=config.training.seed + sources.first_round * config.cluster.engine_count,
        max_total_tokens=plan.kv_tokens,
        max_running_requests=plan.workload.running_requests,
        state_slots=plan.workload.state_slots,
        context_length=plan.workload.shortened_context,
        patience_seconds=max(
            60 * config.cluster.distributed_timeout_minutes, config.faults.rollout_health_check_timeout
        ),
        reads_images=config.reads_images,
        releases_memory=plan.workload.engines_release,
        speculation=speculation,
        tp_size=layout.size,
        node_count=config.cluster.nodes_per_engine,
        dp_size=layout.dp_size,
        returns_routed_experts=config.training.use_rollout_routing_replay,
        trusts_remote_code=config.checkpoint.trust_remote_code,
        ties_head=sources.spec.head.is_tied if sources.has_stray_head else None,
        dequantizes=sources.spec.is_fp8 and not config.rollout.debug_rollout_only,
        fp8=plan.workload.has_fp8_engines
        and (engine.rollout_engine == "embedded" or not config.rollout.debug_rollout_only),
        sglang_options=_sglang_options(config) | config.sglang_options,
    )
    if plan.workload.is_frozen:
        folder, model = sources.frozen[config.cluster.group.model]
        spec = replace(spec, reads_images=spec.reads_images and model.vision is not None)
        return replace(spec, model_dir=folder, is_frozen=True, ties_head=None, dequantizes=False, fp8=False)
    return spec


def _sglang_options(config: Config) -> dict[str, list[str]]:
    engine, options = config.engine, {}
    if config.rollout.debug_rollout_only:  # without trainers, no sync brings the weights
        options["load_format"] = ["auto"]
    if engine.sglang_ep_size > 1:
        options["ep_size"] = [str(engine.sglang_ep_size)]
    if engine.sglang_moe_dense_tp_size:
        options["moe_dense_tp_size"] = [str(engine.sglang_moe_dense_tp_size)]
    if engine.sglang_enable_dp_lm_head:
        options["enable_dp_lm_head"] = []
    return options
