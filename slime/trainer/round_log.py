"""The metrics that the ranks report of a round."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils._pytree import tree_map

from slime.algorithms.objectives import GAP
from slime.algorithms.responses import Responses
from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.config.layout import data_rank
from slime.core.batch import Batch
from slime.core.collectives import from_all_ranks
from slime.core.errors import RunError
from slime.data.versioned_files import save_versioned
from slime.trainer.process_group import sum_over_ranks
from slime.trainer.steps import Step

_FROM_PASSES = ("log_probs", "ref_log_probs", "teacher_log_probs", "values", "opd_reverse_kl")
_OF_ALL_SAMPLES = ("rollout_log_probs", "advantages", "returns", "kl")


class RoundLog:
    """Collects a round's metrics. All ranks call each method together."""

    def __init__(self, config: Config, sources: ModelSources, rollout_id: int) -> None:
        self._config, self._sources, self._rollout_id = config, sources, rollout_id
        self._steps: dict[int, dict[str, float]] = {}
        self._round: dict[str, float] = {}

    @contextlib.contextmanager
    def timed(self, name: str, steps: Sequence[Step] = (), passes: int = 0) -> Iterator[None]:
        """Log the time of the context and, with `passes`, its rates.

        A backward pass counts as two `passes`. Rates count each computed sample whole, shared prompt or not.
        """
        started = time.perf_counter()
        yield
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        lengths = [
            length
            for step in steps
            for packed in step.micro_batches
            if packed.samples
            for length in packed.sample_lengths
        ]
        work = torch.tensor([sum(lengths), sum(map(self._sources.spec.forward_flops, lengths))], dtype=torch.float64)
        tokens, flops = sum_over_ranks(work / self._config.parallel.trainers_per_shard)
        seconds = self._round[f"perf/{name}_time"] = time.perf_counter() - started
        if passes:
            self._round[f"perf/{name}_tflops"] = passes * flops / seconds / dist.get_world_size() / 1e12
            self._round[f"perf/{name}_tok_per_s"] = tokens / seconds

    def add_shard(self, data: Batch, steps: Sequence[Step]) -> None:
        """Log each column's mean over the samples, of each sample's mean over its trained tokens."""
        responses = Responses(data["loss_masks"])
        is_trained = (responses.sums(responses.mask) > 0).float()
        was_computed = torch.zeros_like(is_trained)
        was_computed[[sample for step in steps for packed in step.micro_batches for sample in packed.samples]] = 1
        names, sums = [name for name in (*_FROM_PASSES, *_OF_ALL_SAMPLES) if name in data], []
        for name in names:
            counted = is_trained * was_computed if name in _FROM_PASSES else is_trained
            sums += [responses.masked_means(torch.cat(data[name])) @ counted, counted.sum()]
        totals = sum_over_ranks(torch.stack(sums)) if sums else []
        for name, total, count in zip(names, totals[::2], totals[1::2], strict=True):
            self._round[f"rollout/{name}"] = total / max(count, 1)
        if folder := self._config.rollout.dump_details:
            self._dump(Path(folder, "train_data", f"{self._rollout_id}.pt").expanduser(), data)

    def add_steps(self, steps: Sequence[dict[str, float]], prefix: str = "") -> None:
        training = self._config.training
        for index, metrics in enumerate(steps):
            step = self._rollout_id * training.num_steps_per_rollout + index
            logged = {prefix + name: value for name, value in metrics.items() if not (prefix and name == "loss")}
            self._steps.setdefault(index, {"step": step, "global_batch_size": training.global_batch_size}).update(
                logged
            )
            if self._config.run.ci_test:
                self._check(metrics, index, step, is_critic=bool(prefix))

    def records(self) -> list[dict[str, float]]:
        steps = [{f"train/{name}": value for name, value in step.items()} for step in self._steps.values()]
        return [*steps, self._round | {"rollout/step": self._rollout_id}]

    def _check(self, metrics: dict[str, float], index: int, step: int, is_critic: bool) -> None:
        """Check a step for --ci-test. A metric that is missing or NaN fails."""
        algorithm, bounds = self._config.algorithm, {"loss": math.inf}
        if algorithm.loss_type == "policy_loss" and not is_critic:
            bounds[GAP] = 0.1
            if index == 0 and not algorithm.use_rollout_logprobs:
                bounds["ppo_kl"] = 1e-8
            if step == 0 and algorithm.use_kl_loss and not self._config.tuning.lora_adapter_path:
                bounds["kl_loss"] = 1e-8
        for name, bound in bounds.items():
            if name not in metrics:
                raise RunError(
                    f"--ci-test: step {step} has no train/{name} to check. "
                    "It needs samples with rollout_log_probs and with tokens that are not masked."
                )
            if not abs(value := metrics[name]) < bound:
                raise RunError(f"--ci-test: in step {step}, train/{name} is {value:.3g}, which is not below {bound:g}.")

    def _dump(self, path: Path, data: Batch) -> None:
        ranks = [data_rank(self._config, rank) for rank in range(dist.get_world_size())]
        reports = ranks.index(ranks[dist.get_rank()]) == dist.get_rank()
        shards = list(filter(None, from_all_ranks(tree_map(_plain, data) if reports else None)))
        if dist.get_rank() == 0:
            save_versioned(path, {"rollout_id": self._rollout_id, "rollout_data": shards})


def _plain(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value.to("cpu", copy=True)  # a view would bring its whole buffer
    return value if isinstance(value, int | float | None) else str(value)
