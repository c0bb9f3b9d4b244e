"""One rank: its shards of the models, and a round of training."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from slime.algorithms.advantages import UNTEMPERED_LOG_PROBS, add_advantages
from slime.algorithms.objectives import Objectives
from slime.checkpoint.hf_weights import HuggingFaceWeights
from slime.checkpoint.rng_states import seed_generators
from slime.checkpoint.sources import ModelSources
from slime.config import Config
from slime.config.layout import Shard
from slime.core.batch import Batch
from slime.core.errors import RunError
from slime.core.plugins import load_function
from slime.layers.weights import HfSlice, Weight, slice_of
from slime.memory.process import settled_allocator_bytes
from slime.memory.sizes import Placement
from slime.trainer.compat import claim_cublas_workspaces
from slime.trainer.draft_learner import DraftLearner
from slime.trainer.learner import Learner
from slime.trainer.loss import with_packed_columns
from slime.trainer.offload import H2DStream
from slime.trainer.passes import Objective, first_outputs
from slime.trainer.process_group import form_groups, sum_over_ranks
from slime.trainer.reference import AdapterReference, ReferenceWeights
from slime.trainer.round_log import RoundLog
from slime.trainer.shard import open_shard
from slime.trainer.steps import Step, count_step_tokens, plan_steps
from slime.weight_sync.lazy_view import Factors, LazyView, View


@dataclass(frozen=True)
class WeightShard:
    """Live views of a rank's weights. Those of all ranks in `group` hold each element once."""

    views: dict[HfSlice, View]
    group: dist.ProcessGroup


class Trainer:
    """One rank of the training job. All ranks call each method together.

    The constructor allocates only host memory, so it can overlap the engines' start. `build` allocates on the GPU.
    """

    def __init__(self, config: Config, sources: ModelSources, placement: Placement, device: torch.device) -> None:
        self._config, self._sources, self._placement, self._device = config, sources, placement, device
        self._spec, self._args, self._plugins = sources.spec, config.flat(), config.trainer_plugins
        form_groups(config.parallel, config.cluster.distributed_timeout_minutes)
        seed_generators(config.training.seed, 0)
        if path := self._plugins.custom_megatron_init_path:
            load_function(path)(self._args)
        self.actor = Learner(config, sources, placement, device)
        shared = self.actor.base if self._spec.lora else None
        self.critic = sources.critic and Learner(config.for_critic(), sources.critic, placement, device, shared)
        self._learners = [learner for learner in (self.critic, self.actor) if learner]
        self._bases = list(dict.fromkeys(learner.base for learner in self._learners if learner.base))
        self._adapter_reference = AdapterReference() if self._spec.lora and sources.reference else None
        self.draft = DraftLearner(config, sources, placement, device) if config.draft.train_draft else None
        weights, dtype = self._spec.weights(self.actor.shard), getattr(torch, config.training.dtype)
        # By the prefix of their log-probs.
        self.frozen = {
            prefix: ReferenceWeights(source, self._spec, weights, dtype)
            for prefix, source in (("ref_", sources.reference), ("teacher_", sources.teacher))
            if source and not (prefix == "ref_" and self._adapter_reference)
        }
        if placement.reference_on_host:
            node = dist.get_rank() // config.cluster.actor_num_gpus_per_node
            for model in self.frozen.values():
                model.load_shared(node, pin=device.type == "cuda")

    def build(self, rounds: int) -> None:
        if self._device.type == "cuda":
            claim_cublas_workspaces(self._device)
        self.h2d_stream = H2DStream(self._device)
        if self.draft:
            self.draft.build()
        for base in self._bases:
            base.build(self._device)
        for learner in self._learners:
            learner.build(rounds, self.h2d_stream, self.draft if learner is self.actor else None)
        if not self._placement.reference_on_host:
            for model in self.frozen.values():
                model.load_on(self._device)
        if self.critic:
            self.critic.load(None)
        self.actor.load(self.frozen.get("ref_"))
        with self.frozen_on_device():
            if self.draft and self._sources.draft_is_blank:
                self.draft.initialize(self.actor.model)
            if self._sources.first_round >= (self._config.algorithm.ref_update_interval or float("inf")):
                self._update_reference()

    @property
    def movable_bytes(self) -> int:
        return sum(learner.movable_bytes for learner in self._learners)

    @property
    def steps_begun(self) -> int:
        """The steps that all optimizers have begun. While this stays the same, so does all that a save writes."""
        draft_steps = self.draft.optimizer.adam.steps if self.draft else 0
        return draft_steps + sum(learner.optimizer.adam.steps for learner in self._learners)

    @property
    def borrowed_host_bytes(self) -> int:
        return sum(model.borrowed_bytes for model in (*self.frozen.values(), *self._bases))

    @contextlib.contextmanager
    def frozen_on_device(self) -> Iterator[None]:
        """Keep the frozen parameters on the GPU within this context. Waking does not bring them: a sync has no need."""
        with contextlib.ExitStack() as stack:
            for base in self._bases:
                stack.enter_context(base.for_training())
            yield

    def wake(self, for_training: bool = False) -> None:
        """Bring the weights back to the GPU. For training, their copy may overlap the frozen models' passes."""
        for learner in self._learners:
            if for_training and self.frozen:
                learner.allocate_weights()
            else:
                learner.wake()

    def sleep(self) -> None:
        for learner in self._learners:
            learner.sleep()

    def train(self, rollout_id: int, batch: Batch) -> list[dict[str, float]]:
        """Train one round, and return the metrics of each step and last those of the round. Call `wake` first."""
        with self.frozen_on_device():
            return self._train(rollout_id, batch)

    def _train(self, rollout_id: int, batch: Batch) -> list[dict[str, float]]:
        config, algorithm = self._config, self._config.algorithm
        log, data = RoundLog(config, self._sources, rollout_id), open_shard(batch, config, self._spec)
        for_draft = config.draft.learns_in(rollout_id)
        steps = plan_steps(data, config, self._spec, for_draft=for_draft)
        self.add_frozen_log_probs(data, steps, log)
        if algorithm.compute_advantages_and_returns:
            self._add_advantages(data, steps, log)
        if path := self._plugins.rollout_data_postprocess_path:
            load_function(path)(self._args, rollout_id, data)
            data["step_token_counts"] = count_step_tokens(data, config)
            steps = plan_steps(data, config, self._spec, for_draft=for_draft)
        log.add_shard(data, steps)
        self.actor.checkpoints.note_turn_ends(data)
        if self.critic:
            with log.timed("critic_train"):
                log.add_steps(self._train_critic(self.critic, rollout_id, data, steps), prefix="critic-")
        if self.critic and rollout_id < algorithm.num_critic_only_steps:
            self.actor.schedule.step(len(steps))
            self.actor.model.routing.finish_round()
        else:
            log.add_steps(self._train_actor(rollout_id, data, steps, log))
        if algorithm.ref_update_interval and (rollout_id + 1) % algorithm.ref_update_interval == 0:
            self._update_reference()
        return log.records()

    def add_frozen_log_probs(self, data: Batch, steps: list[Step], log: RoundLog) -> None:
        """Add the frozen models' log-probs to `data`. This runs before the gradients take their GPU memory."""
        is_watched = bool(self._plugins.custom_megatron_before_log_prob_hook_path)
        if self._config.algorithm.compute_advantages_and_returns:
            for prefix, model in self.frozen.items():
                in_place = model.in_place_of(self.actor.model, self.h2d_stream, at_once=is_watched)
                with self.actor.model.adapters.disabled(), in_place:
                    for learner in self._learners:
                        learner.prefetch_weights()
                    data[f"{prefix}log_probs"] = self._log_probs(prefix, steps, data, log)
                settled_allocator_bytes()  # or a later tensor could pin the frozen model's whole block
        self.wake()
        if self._adapter_reference:
            with self._adapter_reference.in_place_of(self.actor.model):
                data["ref_log_probs"] = self._log_probs("ref_", steps, data, log)

    def save(self, rollout_id: int, wait: bool = True) -> None:
        """Save a checkpoint, offloaded or not. Without `wait`, the actor's files are written in the background."""
        if self.critic:  # whole before the actor's puts the round in force
            self.critic.save(rollout_id, wait=True)
        self.actor.save(rollout_id, wait)

    def weight_shards(self) -> list[WeightShard]:
        """Return this rank's shards of the actor's dense weights and, if there are any, of its experts."""
        shards = self._shards_of(self._spec.weights(self.actor.shard))
        if shards[0].group.rank() == 0:
            shards[0].views.update(self._frozen_views())
        return shards

    def draft_shards(self) -> list[WeightShard]:
        """Return the draft's weights. Of an Eagle3 draft each rank has all, and is alone in its pipeline group."""
        if not self.draft:
            return self._shards_of(self.actor.model.mtp_weights)
        return [WeightShard({**self.draft.optimizer.views}, parallel_state.get_pipeline_model_parallel_group())]

    def _shards_of(self, weights: list[Weight]) -> list[WeightShard]:
        groups = [parallel_state.get_model_parallel_group()]
        if self._spec.num_experts:
            groups.append(parallel_state.get_expert_tensor_model_pipeline_parallel_group())
        shards = [WeightShard({}, group) for group in groups]
        lora, tensors, factors = self._spec.lora, self.actor.model.tensors, dict[HfSlice, torch.Tensor]()
        for weight in self.actor.model.adapters.weights:
            factors |= weight.hf_views(tensors[weight].data)
        frozen = self.actor.base.tensors() if self.actor.base else {}  # where they lie between rounds
        for weight in weights:
            if weight.is_copy:
                continue
            views = shards[weight.is_expert].views
            for hf, view in weight.hf_views(frozen[weight] if weight.is_frozen else tensors[weight].data).items():
                if lora and lora.adapts(hf.name):
                    b = factors[lora.b_slice(hf)].unflatten(0, view.shape[:-1])
                    views[hf] = LazyView(view, Factors(b, factors[lora.a_slice(hf)], lora.scale), self._device)
                else:
                    views[hf] = view if view.device.type == self._device.type else LazyView(view, None, self._device)
        return shards

    def _frozen_views(self) -> dict[HfSlice, torch.Tensor]:
        """Read the tensors that no training changes into host memory. Engines drop them with the other weights."""
        if not (shapes := self._spec.frozen_shapes()):
            return {}
        source = HuggingFaceWeights(self._sources.hf_folder, self._spec)
        dtype, wholes = self.actor.model.config.params_dtype, (slice_of(*item, Shard(), 0) for item in shapes.items())
        return {whole: source.read(whole).to(dtype, copy=True) for whole in wholes}

    def _add_advantages(self, data: Batch, steps: list[Step], log: RoundLog) -> None:
        algorithm, copies = self._config.algorithm, self._config.parallel.trainers_per_shard
        if self.critic:
            data["values"] = first_outputs(self.critic.policy, steps, data)
        reads_old = algorithm.kl_coef or algorithm.use_opd or self._plugins.read_tokens
        if algorithm.get_mismatch_metrics or (reads_old and not algorithm.use_rollout_logprobs):
            data["log_probs"] = self._log_probs("", steps, data, log)
        if self._config.has_untempered_teacher:
            with self.actor.model.untempered():
                data[UNTEMPERED_LOG_PROBS] = self._log_probs("untempered_", steps, data, log)
        add_advantages(data, self._config, self._args, lambda values: sum_over_ranks(values / copies))

    def _log_probs(self, prefix: str, steps: list[Step], data: Batch, log: RoundLog) -> list[torch.Tensor]:
        with log.timed(f"{prefix}log_probs", steps, passes=1):
            if path := self._plugins.custom_megatron_before_log_prob_hook_path:
                load_function(path)(self._args, [self.actor.policy], prefix)
            with self.actor.model.routing.log_prob_pass(prefix, steps):
                return first_outputs(self.actor.policy, steps, data)

    def _train_critic(self, critic: Learner, rollout_id: int, data: Batch, steps: list[Step]) -> list[dict[str, float]]:
        objective = Objectives(self._config.for_critic(), self._args).critic
        return critic.train(rollout_id, [(step, data) for step in steps], objective, self._args, as_logits=False)

    def _train_actor(self, rollout_id: int, data: Batch, steps: list[Step], log: RoundLog) -> list[dict[str, float]]:
        algorithm, objectives, later = self._config.algorithm, Objectives(self._config, self._args), data
        objective: Objective = objectives.sft
        if algorithm.loss_type == "custom_loss":
            steps = plan_steps(data, self._config, self._spec, whole_samples=True)
            objective = lambda batch, logits: objectives.custom(with_packed_columns(batch), logits)  # noqa: E731
        elif algorithm.loss_type == "policy_loss":
            objective = objectives.policy
            if "advantages" not in data:
                raise RunError(
                    "With --disable-compute-advantages-and-returns, a plugin must add the column advantages."
                )
            # In the first step, the old policy is the one that is being trained. --ci-test verifies that.
            if self._config.run.ci_test and "log_probs" not in data and not algorithm.use_rollout_logprobs:
                data = later = data | {"log_probs": self._log_probs("", steps, data, log)}
            if steps[1:] and "log_probs" not in data and not algorithm.use_rollout_logprobs:
                later = data | {"log_probs": self._log_probs("", steps[1:], data, log)}
        if self.actor.model.routing.needs_recording(steps[1:]):
            self._log_probs("", steps[1:], data, log)
        draft = self.draft if self._config.draft.learns_in(rollout_id) else None
        watching = draft.watching(rollout_id, self.actor.model, steps) if draft else contextlib.nullcontext([])
        with log.timed("actor_train", steps, passes=2 if self._spec.lora else 3), watching as draft_batches:
            inputs = [(step, later if index else data) for index, step in enumerate(steps)]
            results = self.actor.train(rollout_id, inputs, objective, self._args, algorithm.loss_type == "custom_loss")
        if draft:
            with log.timed("draft_train"):
                results[-1] |= draft.train(rollout_id, self.actor.model, draft_batches)
        return results

    def _update_reference(self) -> None:
        if reference := self.frozen.get("ref_"):
            reference.copy_from(self.actor.model.tensors)
        if self._adapter_reference:
            self._adapter_reference.copy_from(self.actor.model)
