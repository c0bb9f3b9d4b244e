"""One rank's shard of a trained model: weights, gradients and optimizer, and their offloading."""

import contextlib
from argparse import Namespace
from pathlib import Path

import torch
import torch.distributed as dist

from slime.checkpoint.lora_source import holds_adapters
from slime.checkpoint.lora_weights import initialize_adapters, load_peft_adapter, load_saved_adapters
from slime.checkpoint.sources import ModelSources
from slime.checkpoint.weights import load_weights
from slime.config import Config
from slime.core.batch import Batch
from slime.core.plugins import load_function
from slime.layers.embedding import HEAD_WEIGHT
from slime.layers.weights import Weight
from slime.memory.host import private_buffer
from slime.memory.sizes import Placement, drops_gradients, optimizer_dtypes, trainer_size
from slime.models.layout import model_shard
from slime.trainer.adam_state import AdamState
from slime.trainer.checkpoint import Checkpoints
from slime.trainer.data_parallel import DataParallelPolicy
from slime.trainer.deferred_step import DeferredSteps
from slime.trainer.draft_learner import DraftLearner
from slime.trainer.frozen import FrozenWeights
from slime.trainer.model import PolicyModel
from slime.trainer.mtp import MTPLoss
from slime.trainer.offload import H2DStream, OffloadedWeights, ReleasableBuffers
from slime.trainer.optimizer import PolicyOptimizer, make_schedule
from slime.trainer.passes import Objective, accumulate_gradients
from slime.trainer.reference import ReferenceWeights
from slime.trainer.steps import Step


class Learner:
    """The actor or the critic on one rank. The constructor allocates only host memory, and `build` GPU memory."""

    def __init__(
        self,
        config: Config,
        sources: ModelSources,
        placement: Placement,
        device: torch.device,
        base: FrozenWeights | None = None,  # another learner's, to share
    ) -> None:
        self._config, self._sources, self._placement, self._device = config, sources, placement, device
        self.shard = model_shard(config, sources.spec, dist.get_rank())
        self._shard_size = trainer_size(config, sources.spec, self.shard).shard_size
        self._host_state = self._adam_state() if placement.optimizer_on_host else None
        self._deferred = None
        if self._host_state and placement.deferred_share:
            self._deferred = DeferredSteps(config, placement, self._host_state, device)
        if placement.weights_sleep_on_host:
            nbytes = self._shard_size * getattr(torch, config.training.dtype).itemsize
            self._pinned_buffer = private_buffer(nbytes, pin=device.type == "cuda")
        self.base = base or self._frozen_weights()

    def build(self, rounds: int, h2d_stream: H2DStream, draft: DraftLearner | None = None) -> None:
        """Build the model and its optimizer on the device. A `draft` is saved and restored along with them."""
        config, steps_per_round = self._config, self._config.training.num_steps_per_rollout
        self.model = PolicyModel(config, self._sources.spec, self.shard, self._placement, self._device)
        frozen = self.base.parameters() if self.base else {}
        for weight, parameter in self.model.weights.items():
            if weight.is_frozen:
                parameter.data = frozen[weight]
        self.policy = DataParallelPolicy(self.model)
        state = self._host_state or self._adam_state()
        self.optimizer = PolicyOptimizer(self.policy, config.optimizer, state, self._deferred)
        self.gradients = ReleasableBuffers([flat.grad_data for flat in self.policy.flats])
        self._release_gradients()
        sleeps = self._placement.weights_sleep_on_host
        self._weights = OffloadedWeights(self.policy, self._pinned_buffer, h2d_stream) if sleeps else None
        self.schedule = make_schedule(self.optimizer, config.optimizer, max(1, rounds) * steps_per_round)
        self.schedule.step(self._sources.first_round * steps_per_round)
        unstepped: dict[Weight, torch.Tensor] = {}
        if not self._sources.base:  # else a checkpoint only names the base
            unstepped = (self.base.tensors() if self.base else {}) | self.model.fp32_buffers
        self.checkpoints = Checkpoints(config, self._sources, self.optimizer.adam, draft, unstepped)

    def load(self, reference: ReferenceWeights | None) -> None:
        """Load the weights and the training state. Weights that `reference` has read are copied from it."""
        tensors = {weight: parameter.data for weight, parameter in self.model.tensors.items() if not weight.is_frozen}
        if mtp := {weight: tensors.pop(weight) for weight in self.model.mtp_weights}:
            source = self._sources.mtp or self._sources.policy
            if holds_adapters(source):
                load_saved_adapters(source, mtp)
            else:
                load_weights(source, self._sources.spec, mtp)
        if self._sources.base:
            self._load_adapters(self._sources.base.path, tensors)
        elif reference and reference.source == self._sources.policy:
            for weight, tensor in reference.tensors().items():
                if weight in tensors:
                    tensors[weight].copy_(tensor)
        elif policy_spec := self._sources.policy_spec:  # the value head starts at zero
            body = {weight: tensor for weight, tensor in tensors.items() if weight.name != HEAD_WEIGHT}
            load_weights(self._sources.policy, policy_spec, body)
        else:
            load_weights(self._sources.policy, self._sources.spec, tensors)
        is_fresh = self._sources.optimizer_steps is None
        if self._config.optimizer.dither_master_weights and self._config.training.bf16 and is_fresh:
            self.optimizer.dither_masters()
        self.checkpoints.restore()

    @property
    def movable_bytes(self) -> int:
        """The bytes now on the device that are released in other phases."""
        return self.gradients.resident_bytes + (self._weights.resident_bytes if self._weights else 0)

    def allocate_weights(self) -> None:
        if self._weights:
            self._weights.allocate()

    def prefetch_weights(self) -> None:
        if self._weights:
            self._weights.prefetch()

    def wake(self) -> None:
        if self._weights:
            self._weights.onload()

    def sleep(self) -> None:
        if self._weights:
            self._weights.release()

    def train(
        self, rollout_id: int, steps: list[tuple[Step, Batch]], objective: Objective, args: Namespace, as_logits: bool
    ) -> list[dict[str, float]]:
        self.gradients.allocate()
        results = []
        for step_id, (step, data) in enumerate(steps):
            if path := self._config.trainer_plugins.custom_megatron_before_train_step_hook_path:
                load_function(path)(args, rollout_id, step_id, [self.policy], self.optimizer, self.schedule)
            self.model.routing.begin_step(step)
            mtp = MTPLoss(self._config, step, data) if self._sources.mtp else None
            with self.optimizer.adam.preparing(len(step.micro_batches)):
                with self.model.adding_mtp_loss(mtp) if mtp else contextlib.nullcontext():
                    metrics = accumulate_gradients(self.policy, step, data, objective, as_logits)
                metrics |= mtp.metrics() if mtp else {}
                metrics |= {f"lr-pg_{index}": group["lr"] for index, group in enumerate(self.optimizer.param_groups)}
                self.checkpoints.finish()
                _, metrics["grad_norm"], _ = self.optimizer.step()
            if self._deferred:
                metrics["deferred_share"] = self._deferred.share
            self.schedule.step(1)
            results.append(metrics | self.model.routing.finish_step())
        self.model.routing.finish_round()
        self._release_gradients()
        return results

    def save(self, rollout_id: int, wait: bool) -> None:
        if self._weights:
            self._weights.back_up()
        self.checkpoints.save(rollout_id, self._weights.backup_of if self._weights else lambda view: view, wait)

    def _frozen_weights(self) -> FrozenWeights | None:
        sources = self._sources
        if not sources.spec.frozen_names:
            return None
        weights = [weight for weight in sources.spec.weights(self.shard) if weight.is_frozen]
        source, dtype = sources.base.path if sources.base else sources.policy, self._config.training.dtype
        frozen = FrozenWeights(source, sources.policy_spec or sources.spec, weights, getattr(torch, dtype))
        if self._placement.weights_sleep_on_host:
            node = dist.get_rank() // self._config.cluster.actor_num_gpus_per_node
            frozen.load_shared(node, pin=self._device.type == "cuda")
        return frozen

    def _load_adapters(self, base: Path, tensors: dict[Weight, torch.Tensor]) -> None:
        sources, adapters = self._sources, {weight: tensors[weight] for weight in self.model.adapters.weights}
        if buffers := {weight: tensors.pop(weight) for weight in list(tensors) if weight.is_buffer}:
            load_weights(base, sources.policy_spec or sources.spec, buffers)
        if holds_adapters(sources.policy):
            load_saved_adapters(sources.policy, tensors)
        elif folder := self._config.tuning.lora_adapter_path:
            load_peft_adapter(Path(folder).expanduser(), sources.spec, adapters)
        else:
            initialize_adapters(adapters, self._config.training.seed)

    def _release_gradients(self) -> None:
        if drops_gradients(self._config):
            self.gradients.release()

    def _adam_state(self) -> AdamState:
        return AdamState(
            optimizer_dtypes(self._config), self._shard_size, self._device, self._placement.optimizer_on_host
        )
