"""The driver's view of all engines of a job, on whichever nodes they run."""

from dataclasses import replace
from typing import Any

from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.config.layout import engine_places
from slime.engines.spec import EngineAddress, EngineSpec, Speculation
from slime.memory.plan import Plan
from slime.memory.snapshot import engine_parts
from slime.ray.actor_group import NodeGroup
from slime.ray.engine_handle import EngineLaunch


class EngineGroup:
    """Starts the engines in the background when it is constructed, and calls them through their node actors."""

    def __init__(self, plan: Plan, sources: ModelSources, nodes: NodeGroup) -> None:
        self._nodes = nodes
        by_node = _launches(plan.workload.config, _spec(plan, sources), nodes)
        # The names that the monitor has for each engine, in the order of ranks.
        self.parts = {item.name: list(engine_parts(item.name, item.gpus)) for own in by_node for item in own}
        pairs = zip(nodes.actors.items(), by_node, strict=True)
        self._starting = {name: actor.start_engines.remote(own) for (name, actor), own in pairs}

    def addresses(self) -> list[EngineAddress]:
        """Return the engines' addresses, by engine rank."""
        return list(self.call("address").values())

    def wait_until_ready(self) -> None:
        self._nodes.wait(self._starting)

    def call(self, method: str, *arguments: Any) -> dict[str, Any]:
        """Call a method of each `EngineHandle`, and return the results by engine name."""
        by_node = self._nodes.call("call_engines", method, *arguments)
        return {name: result for own in by_node for name, result in own.items()}

    def failures(self) -> dict[str, str]:
        """Probe all engines, and return the error message of each that has failed."""
        return {name: failure for name, failure in self.call("failure").items() if failure}

    def replace(self, names: list[str]) -> None:
        self._nodes.call("replace_engines", names)


def _launches(config: Config, spec: EngineSpec, nodes: NodeGroup) -> list[list[EngineLaunch]]:
    """Return, for each node, how to launch its engines."""
    places = engine_places(config.cluster)
    by_node: list[list[EngineLaunch]] = [[] for _ in nodes.infos]
    for rank, place in enumerate(places):
        name, processes = f"engine-{rank}", sum(len(other.slots) for other in places if other.node == place.node)
        gpus = [gpu for slot in place.slots if (gpu := nodes.gpu(place.node, slot)) is not None]
        own_spec, environment = replace(spec, seed=spec.seed + rank), nodes.environment(place.node, name, processes)
        by_node[place.node].append(EngineLaunch(name, own_spec, gpus, nodes.host(place.node), environment))
    return by_node


def _spec(plan: Plan, sources: ModelSources) -> EngineSpec:
    config = plan.workload.config
    engine, speculation = config.engine, None
    if engine.sglang_speculative_algorithm:
        speculation = Speculation(
            sources.hf_folder if config.drafts_with_mtp else sources.draft_folder,
            engine.sglang_speculative_num_steps,
            engine.sglang_speculative_eagle_topk,
            engine.sglang_speculative_num_draft_tokens,
            engine.speculative_max_batch_size,
            is_mtp=config.drafts_with_mtp,
        )
    return EngineSpec(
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
        releases_memory=plan.workload.engines_release,
        speculation=speculation,
        tp_size=config.cluster.rollout_num_gpus_per_engine,
        returns_routed_experts=config.training.use_rollout_routing_replay,
        trusts_remote_code=config.checkpoint.trust_remote_code,
        ties_head=sources.spec.head.is_tied if sources.has_stray_head else None,
        dequantizes=sources.spec.is_fp8 and not config.rollout.debug_rollout_only,
        # Without trainers, no sync brings the weights.
        sglang_options=({"load_format": ["auto"]} if config.rollout.debug_rollout_only else {}) | config.sglang_options,
    )
