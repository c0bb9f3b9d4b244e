"""One rank: its state, where that state lives, and a round of training."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from slime.backends.megatron_utils.adam_state import AdamState
from slime.backends.megatron_utils.checkpoint import Checkpoints
from slime.backends.megatron_utils.compat import claim_cublas_workspaces
from slime.backends.megatron_utils.data_parallel import DataParallelPolicy
from slime.backends.megatron_utils.model import PolicyModel
from slime.backends.megatron_utils.optimizer import PolicyOptimizer, make_schedule
from slime.backends.megatron_utils.passes import accumulate_gradients, record_log_probs
from slime.backends.megatron_utils.process_group import form_groups
from slime.backends.megatron_utils.reference import ReferenceWeights
from slime.backends.megatron_utils.residence import Droppable, SleepingWeights
from slime.backends.megatron_utils.steps import Step, prepare_steps
from slime.config import Config
from slime.config.layout import model_slice
from slime.core.batch import Batch
from slime.core.plugins import load_function
from slime.memory.host import private_buffer
from slime.memory.process import settled_allocator_bytes
from slime.memory.sizes import Placement, optimizer_dtypes, trainer_size
from slime.models.checkpoint_io import load_weights
from slime.models.sources import ModelSources
from slime.models.weight_map import Part, model_weights


@dataclass(frozen=True)
class WeightShare:
    """Live views of a trainer's weights. Those of all trainers in `group` hold each element once."""

    views: dict[Part, torch.Tensor]
    group: dist.ProcessGroup


class Trainer:
    """Making one takes only host memory, so it can overlap the engines' start. `build` then takes the card.

    All trainers call each method together.
    """

    def __init__(self, config: Config, sources: ModelSources, placement: Placement, device: torch.device) -> None:
        self._config, self._sources, self._placement, self._device = config, sources, placement, device
        self._shape, self._args, pin = sources.shape, config.flat(), device.type == "cuda"
        dtype, rank = getattr(torch, config.training.dtype), dist.get_rank()
        form_groups(config.parallel, config.cluster.distributed_timeout_minutes)
        self._held = model_slice(config, self._shape, rank)
        self._share = trainer_size(config, self._shape, self._held).share
        torch.manual_seed(config.training.seed)
        if path := config.trainer_plugins.custom_megatron_init_path:
            load_function(path)(self._args)
        self._host_state = self._adam_state() if placement.optimizer_on_host else None
        if placement.weights_sleep_on_host:
            self._bed = private_buffer(self._share * dtype.itemsize, pin)
        self.reference: ReferenceWeights | None = None
        if sources.reference:
            weights = model_weights(self._shape, self._held)
            self.reference = ReferenceWeights(sources.reference, self._shape, weights, dtype)
            if placement.reference_on_host:
                self.reference.load_shared(rank // config.cluster.actor_num_gpus_per_node, pin)

    def build(self, rounds: int) -> None:
        config, sources = self._config, self._sources
        if self._device.type == "cuda":
            claim_cublas_workspaces(self._device)
        self.model = PolicyModel(config, self._shape, self._held, self._device)
        self.policy = DataParallelPolicy(self.model)
        self.optimizer = PolicyOptimizer(self.policy, config.optimizer, self._host_state or self._adam_state())
        self.gradients = Droppable([flat.grad_data for flat in self.policy.flats])
        self._shed_gradients()
        self._weights = SleepingWeights(self.policy, self._bed) if self._placement.weights_sleep_on_host else None
        if self.reference and not self._placement.reference_on_host:
            self.reference.load_on(self._device)
        self._load_policy()
        steps_per_round = config.training.num_steps_per_rollout
        self.schedule = make_schedule(self.optimizer, config.optimizer, rounds * steps_per_round)
        self.schedule.step(sources.first_round * steps_per_round)
        self.checkpoints = Checkpoints(config, sources, self.optimizer.adam)
        self.checkpoints.restore()

    @property
    def movable_bytes(self) -> int:
        """What is on the device now, and is not in every phase."""
        return self.gradients.resident_bytes + (self._weights.resident_bytes if self._weights else 0)

    def wake(self) -> None:
        if self._weights:
            self._weights.enter()

    def sleep(self) -> None:
        if self._weights:
            self._weights.leave()

    def train(self, rollout_id: int, batch: Batch) -> list[dict[str, float]]:
        """The trainer must be awake. Returns the metrics of each step."""
        steps = prepare_steps(batch, self._config, self._shape, self._device)
        self._forward_only_passes(steps)
        self.gradients.enter()
        metrics = [self._step(rollout_id, step_id, step) for step_id, step in enumerate(steps)]
        self._shed_gradients()
        return metrics

    def save(self, rollout_id: int, wait: bool = True) -> None:
        """Works awake and asleep. Without `wait`, the files are written while the job goes on."""
        if self._weights:
            self._weights.back_up()
        self.checkpoints.save(rollout_id, self._weights.backup_of if self._weights else lambda view: view, wait)

    def weight_shares(self) -> list[WeightShare]:
        """The dense weights and, if there are any, the experts."""
        groups = [parallel_state.get_model_parallel_group()]
        groups += [parallel_state.get_expert_tensor_model_pipeline_parallel_group()] * bool(self._shape.num_experts)
        shares = [WeightShare({}, group) for group in groups]
        for weight, parameter in self.model.weights.items():
            if not weight.is_copy:
                shares[weight.is_expert].views.update(weight.hf_views(parameter.data))
        return shares

    def _forward_only_passes(self, steps: list[Step]) -> None:
        """They come before the gradients, whose room on the card the reference may need."""
        if self.reference:
            with self.reference.in_place_of(self.model.weights, self._device):
                record_log_probs(self.policy, steps, "ref_log_probs")
            settled_allocator_bytes()  # anything that moved into the reference's block would keep all of it
        # In the first step, the old policy is the one that is being trained.
        record_log_probs(self.policy, steps[1:], "old_log_probs")

    def _step(self, rollout_id: int, step_id: int, step: Step) -> dict[str, float]:
        training = self._config.training
        if path := self._config.trainer_plugins.custom_megatron_before_train_step_hook_path:
            load_function(path)(self._args, rollout_id, step_id, [self.policy], self.optimizer, self.schedule)
        metrics = accumulate_gradients(self.policy, step, self._config)
        metrics |= {f"lr-pg_{index}": group["lr"] for index, group in enumerate(self.optimizer.param_groups)}
        self.checkpoints.finish()
        _, metrics["grad_norm"], _ = self.optimizer.step()
        self.schedule.step(1)
        metrics["global_batch_size"] = training.global_batch_size
        metrics["step"] = rollout_id * training.num_steps_per_rollout + step_id
        return {f"train/{name}": value for name, value in metrics.items()}

    def _shed_gradients(self) -> None:
        if self._config.cluster.offload_train:
            self.gradients.leave()

    def _adam_state(self) -> AdamState:
        return AdamState(optimizer_dtypes(self._config), self._share, self._device, self._placement.optimizer_on_host)

    def _load_policy(self) -> None:
        tensors = {weight: parameter.data for weight, parameter in self.model.weights.items()}
        if self.reference and self._sources.reference == self._sources.policy:
            for weight, tensor in self.reference.tensors().items():
                tensors[weight].copy_(tensor)
        else:
            load_weights(self._sources.policy, self._shape, tensors)
