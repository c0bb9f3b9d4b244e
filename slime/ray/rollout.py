"""The rollout manager: the actor that turns prompts into one packed batch for each data-parallel rank."""

import contextlib
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.core import heartbeat
from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.data.schedule import split_round
from slime.data.train_data import SampleArrays, build_train_data, tensorize
from slime.engines.router import Router
from slime.engines.router_bypass import note_engines
from slime.engines.router_options import starts_router
from slime.engines.spec import EngineAddress
from slime.memory.heap import freeze_objects, trim_heap
from slime.memory.sizes import context_length
from slime.memory.snapshot import SelfReport
from slime.observability.samples import Extremes, pick_extremes
from slime.ray.placement_group import ActorContext
from slime.rollout.sample_errors import is_dropped, survivors
from slime.transport import BatchSender, Ticket

NAME = "rollout-manager"


@dataclass(frozen=True)
class Prompts:
    count: int
    longest: int  # of training and evaluation
    longest_eval_sample: int  # prompt and response
    nbytes: int


@dataclass(frozen=True)
class Evaluation:
    metrics: dict[str, float]
    warnings: list[str]


@dataclass(frozen=True)
class Rollout:
    handles: list[Ticket]  # by data-parallel rank
    tokens: int
    seconds: float
    metrics: dict[str, float]
    warnings: list[str]
    examples: list[tuple[str, str, float]]
    extremes: Extremes


class RolloutManager:
    """Generates, scores and sends rollouts. `interrupt`, `save` and `report` may be called while it generates."""

    def __init__(self, context: ActorContext, config: Config, sources: ModelSources) -> None:
        context.enter()
        self._config, self._sources, self._logs = config, sources, context.logs
        self._router: Router | None = None
        self._frozen_routers: dict[str, Router] = {}  # by model

    def load_prompts(self) -> Prompts:
        with heartbeat.beating():
            from slime.rollout.runner import RolloutRunner  # imports torch, which the driver does without

        config, sources = self._config, self._sources
        # Plugins and the routed experts need these two, whether or not a flag gave them.
        config = config.updated(num_layers=sources.spec.num_layers, moe_router_topk=sources.spec.router_top_k)
        self._runner = RolloutRunner(config, sources.hf_folder, context_length(config, sources.spec))
        self._sender = BatchSender(config.cluster.rollout_data_transport)
        if sources.first_round:
            self._runner.load(sources.first_round - 1)
        freeze_objects()
        runner = self._runner
        return Prompts(runner.prompt_count, runner.longest_prompt, runner.longest_eval_sample, runner.prompt_bytes)

    def open_router(self, host: str) -> None:
        config, self._host = self._config, host
        if starts_router(config) or (config.router.sglang_router_ip and config.cluster.engine_count):
            self._router = Router(config, host, self._logs)
        frozen = {own.cluster.group.model: own for own in config.for_groups() if own.cluster.group.frozen_path}
        self._frozen_routers = {
            name: Router(own, host, self._logs) for name, own in frozen.items() if starts_router(own)
        }

    def close_router(self) -> None:
        for router in filter(None, [self._router, *self._frozen_routers.values()]):
            router.close()

    def connect(self, by_model: dict[str, list[EngineAddress]]) -> list[str]:
        """Point the routers and the rollout at these engines. Return the notices about prompts, rewards and engines."""
        (policy, engines), *frozen = by_model.items()
        if self._router:
            with heartbeat.beating():  # it has a deadline
                self._router.serve([engine.url for engine in engines])
        self._runner.connect(engines, self._router.url if self._router else None, self._host)
        urls = {name: own[0].url for name, own in frozen}
        for name, router in self._frozen_routers.items():
            with heartbeat.beating():
                router.serve([engine.url for engine in by_model[name]])
            note_engines(router.url, [engine.url for engine in by_model[name]])
            urls[name] = router.url
        self._runner.name_models(policy, urls)
        return self._runner.notices

    def generate(self, rollout_id: int) -> Rollout:
        """Generate a rollout, and hand its shards to the transport.

        This reuses the buffers of the previous round, which must have been trained on; under async, those of the round
        before that.
        """
        began = time.perf_counter()
        self._sender.release(rollout_id - 1 - self._config.is_async)
        self._sender.release(rollout_id)  # if it was done just as it was interrupted
        arrays: dict[int, SampleArrays] = {}
        sends = not self._config.rollout.debug_rollout_only

        def convert(sample: Sample) -> None:
            arrays[id(sample)] = tensorize(sample)

        with self._blaming_the_router():
            result = self._runner.generate(rollout_id, on_sample=convert if sends else lambda sample: None)
        samples, started = result.samples, time.perf_counter()
        handles, metrics, tokens = [], result.metrics, sum(len(sample.tokens) for sample in samples)
        if sends:
            data = result.train_data or build_train_data(
                samples, [arrays[id(sample)] for sample in samples], result.raw_rewards, result.rewards
            )
            handles = self._sender.send(rollout_id, split_round(data, self._config, self._sources.spec.forward_flops))
            tokens = sum(map(len, data["tokens"]))
            metrics = metrics | {
                "perf/transport_bytes": sum(handle.nbytes for handle in handles),
                "perf/transport_send_time": time.perf_counter() - started,
            }
        rewards = [raw for sample, raw in zip(samples, result.raw_rewards, strict=True) if not is_dropped(sample)]
        samples = survivors(samples)
        examples = self._examples(samples, rewards)
        extremes = pick_extremes(rollout_id, samples, rewards, self._runner.decode)
        return Rollout(handles, tokens, time.perf_counter() - began, metrics, result.warnings, examples, extremes)

    def evaluate(self, rollout_id: int) -> Evaluation:
        """Run the evaluation sets. No rollout may be under way."""
        with self._blaming_the_router():
            return Evaluation(*self._runner.evaluate(rollout_id))

    def pause(self) -> None:
        with heartbeat.beating():  # it has a deadline
            self._runner.pause()

    def resume(self, weight_version: int) -> None:
        self._runner.resume(weight_version)

    def interrupt(self) -> None:
        self._runner.interrupt()

    def save(self, rollout_id: int) -> list[str]:
        return self._runner.save(rollout_id)

    def cursor_files(self, rollout_id: int) -> tuple[dict[Path, bytes], list[str]] | None:
        return self._runner.cursor_files(rollout_id)

    def report(self) -> SelfReport:
        trim_heap()
        return SelfReport(os.getpid(), movable_host=self._sender.held_bytes + self._runner.queue_bytes)

    @contextlib.contextmanager
    def _blaming_the_router(self) -> Iterator[None]:
        try:
            yield
        except RunError:
            if self._router:
                self._router.check_alive()  # if it has died, its log says more
            raise

    def _examples(self, samples: list[Sample], rewards: list[float]) -> list[tuple[str, str, float]]:
        """Pick the samples for --show-samples, spread over the round so that they answer different prompts."""
        count = min(self._config.run.show_samples, len(samples))
        chosen = [index * len(samples) // count for index in range(count)]
        return [(str(samples[i].prompt), samples[i].response, rewards[i]) for i in chosen]
