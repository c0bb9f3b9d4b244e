"""One data-parallel rank: its state, where that state lives, and a round of training."""

from pathlib import Path

import torch
import torch.distributed as dist

from slime.backends.megatron_utils.adam_state import AdamState
from slime.backends.megatron_utils.checkpoint import load_optimizer, save_checkpoint
from slime.backends.megatron_utils.compat import claim_cublas_workspaces
from slime.backends.megatron_utils.model import DataParallelPolicy, PolicyModel
from slime.backends.megatron_utils.optimizer import PolicyOptimizer, make_schedule
from slime.backends.megatron_utils.passes import accumulate_gradients
from slime.backends.megatron_utils.reference import ReferenceWeights
from slime.backends.megatron_utils.residence import Droppable, SleepingWeights
from slime.backends.megatron_utils.steps import Step, prepare_steps
from slime.config import Config
from slime.core.batch import Batch
from slime.core.plugins import load_function
from slime.memory.host import SharedBuffer, open_shared_buffer, private_buffer
from slime.memory.process import settled_allocator_bytes
from slime.memory.sizes import Placement, flat_length, optimizer_dtypes, share_length
from slime.models.checkpoint_folder import Manifest
from slime.models.checkpoint_io import load_weights
from slime.models.sources import ModelSources


class Trainer:
    """Making one takes only host memory, so it can overlap the engines' start. `build` then takes the card."""

    def __init__(self, config: Config, sources: ModelSources, placement: Placement, device: torch.device) -> None:
        self._config, self._sources, self._placement, self._device = config, sources, placement, device
        self._shape, self._args, self._pin = sources.shape, config.flat(), device.type == "cuda"
        self._dtype: torch.dtype = getattr(torch, config.training.dtype)
        self._share = share_length(self._shape, dist.get_world_size())
        self.reference: ReferenceWeights | None = None
        self.borrowed_host_bytes = 0  # mapped here, but another trainer's
        torch.manual_seed(config.training.seed)
        if path := config.training.custom_megatron_init_path:
            load_function(path)(self._args)
        self._host_state = self._adam_state() if placement.optimizer_on_host else None
        if placement.weights_sleep_on_host:
            self._bed = private_buffer(self._share * self._dtype.itemsize, self._pin)

    def load_shared_reference(self) -> str:
        """One trainer of a node calls this. The others call `open_shared_reference` with the result."""
        self._reference_buffer = SharedBuffer(flat_length(self._shape) * self._dtype.itemsize, self._pin)
        self._load_reference(self._reference_buffer.bytes.view(self._dtype))
        return self._reference_buffer.path

    def open_shared_reference(self, path: str) -> None:
        self.reference = ReferenceWeights(self._shape, open_shared_buffer(path, self._pin).view(self._dtype))
        self.borrowed_host_bytes = self.reference.flat.nbytes

    def build(self, rounds: int) -> None:
        config, sources = self._config, self._sources
        if self._device.type == "cuda":
            claim_cublas_workspaces(self._device)
        self.model = PolicyModel(config, self._shape, self._device)
        self.policy = DataParallelPolicy(self.model)
        self.optimizer = PolicyOptimizer(self.policy, config.optimizer, self._host_state or self._adam_state())
        self.gradients = Droppable(self.policy.flat.grad_data)
        self._shed_gradients()
        self._weights = None
        if self._placement.weights_sleep_on_host:
            self._weights = SleepingWeights(self.policy.flat.param_data, self._bed, self.policy.dp_group)
        if sources.reference and not self.reference:
            self._load_reference(torch.zeros(flat_length(self._shape), dtype=self._dtype, device=self._device))
        self._load_policy()
        if sources.optimizer_steps is not None:
            load_optimizer(sources.policy, self._shape, self.optimizer.adam, sources.optimizer_steps)
        steps_per_round = config.training.num_steps_per_rollout
        self.schedule = make_schedule(self.optimizer, config.optimizer, rounds * steps_per_round)
        self.schedule.step(sources.first_round * steps_per_round)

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
        steps = prepare_steps(batch, self._config.algorithm, self._shape.vocab_size)
        self._forward_only_passes(steps)
        self.gradients.enter()
        metrics = [self._step(rollout_id, step_id, step) for step_id, step in enumerate(steps)]
        self._shed_gradients()
        return metrics

    def save(self, rollout_id: int) -> None:
        flags, adam = self._config.checkpoint, self.optimizer.adam
        manifest = Manifest(self._config.training.dtype, None if flags.no_save_optim else adam.steps)
        save_checkpoint(Path(str(flags.save)).expanduser(), rollout_id, self._shape, self.model.weights, adam, manifest)

    def hf_views(self) -> dict[str, torch.Tensor]:
        """Live views of the weights, under Hugging Face's names."""
        return {
            name: view
            for weight, tensor in self.model.weights.items()
            for name, view in weight.hf_views(tensor.data).items()
        }

    @torch.no_grad()
    def _forward_only_passes(self, steps: list[Step]) -> None:
        """They come before the gradients, whose room on the card the reference may need."""
        if self.reference:
            with self.reference.in_place_of(self.model.weights, self._device):
                for micro_batch in (item for step in steps for item in step.micro_batches):
                    micro_batch.ref_log_probs = self.model(micro_batch.row)[0]
            settled_allocator_bytes()  # anything that moved into the reference's block would keep all of it
        # In the first step, the old policy is the one that is being trained.
        for micro_batch in (item for step in steps[1:] for item in step.micro_batches):
            micro_batch.old_log_probs = self.model(micro_batch.row)[0]

    def _step(self, rollout_id: int, step_id: int, step: Step) -> dict[str, float]:
        training = self._config.training
        if path := training.custom_megatron_before_train_step_hook_path:
            load_function(path)(self._args, rollout_id, step_id, [self.policy], self.optimizer, self.schedule)
        metrics = accumulate_gradients(self.policy, step, self._config.algorithm)
        metrics |= {f"lr-pg_{index}": group["lr"] for index, group in enumerate(self.optimizer.param_groups)}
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

    def _load_reference(self, flat: torch.Tensor) -> None:
        assert self._sources.reference is not None
        self.reference = ReferenceWeights(self._shape, flat)
        load_weights(self._sources.reference, self._shape, self.reference.tensors())

    def _load_policy(self) -> None:
        tensors = {weight: parameter.data for weight, parameter in self.model.weights.items()}
        if self.reference and self._sources.reference == self._sources.policy:
            for weight, tensor in self.reference.tensors().items():
                tensors[weight].copy_(tensor)
        else:
            load_weights(self._sources.policy, self._shape, tensors)
