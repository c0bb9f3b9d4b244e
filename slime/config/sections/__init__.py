"""Every option, declared once. A default of `None` that `derive.py` fills in says so in its description."""

import re
from argparse import Namespace
from typing import Any, Literal

from pydantic import Field

from slime.config.section import Section
from slime.config.sections.cluster import (
    ClusterConfig,
    EngineConfig,
    FaultConfig,
    MemoryConfig,
    ParallelConfig,
    RouterConfig,
)
from slime.config.sections.draft import DraftConfig
from slime.config.sections.model import CheckpointConfig, ModelConfig
from slime.config.sections.precision import PrecisionConfig
from slime.config.sections.rollout import (
    AgentConfig,
    DataConfig,
    EvalConfig,
    RewardConfig,
    RolloutConfig,
    RolloutPluginConfig,
)
from slime.config.sections.run import LoggingConfig, RunConfig
from slime.config.sections.training import AlgorithmConfig, OptimizerConfig, TrainerPluginConfig, TrainingConfig
from slime.config.sections.tuning import TuningConfig

_SECRET_NAME = re.compile(r"(key|token)$|secret|passw|credential|authorization", re.IGNORECASE)
_SECRET_IN_URL = re.compile(r"(?<=://)[^/@\s]+@|(?<=key=)[^&\s]+|(?<=token=)[^&\s]+")
# Its engines do not speculate, and it has a router of its own.
_OF_A_FROZEN_MODEL = dict.fromkeys(
    ["sglang_speculative_algorithm", "speculative_max_batch_size", "sglang_router_ip", "sglang_router_port"]
) | {"train_draft": False, "use_rollout_routing_replay": False}


class Config(Section):
    cluster: ClusterConfig
    parallel: ParallelConfig
    model: ModelConfig
    checkpoint: CheckpointConfig
    data: DataConfig
    rollout: RolloutConfig
    agent: AgentConfig
    reward: RewardConfig
    eval: EvalConfig
    algorithm: AlgorithmConfig
    optimizer: OptimizerConfig
    training: TrainingConfig
    tuning: TuningConfig
    precision: PrecisionConfig
    engine: EngineConfig
    draft: DraftConfig
    router: RouterConfig
    faults: FaultConfig
    memory: MemoryConfig
    rollout_plugins: RolloutPluginConfig
    trainer_plugins: TrainerPluginConfig
    logging: LoggingConfig
    run: RunConfig

    device: Literal["cuda", "cpu"]
    is_async: bool  # the next rollout overlaps training
    # Options for SGLang that no section declares: `{"attention_backend": ["triton"]}`.
    sglang_options: dict[str, list[str]]
    router_options: dict[str, list[str]]
    # Flags that change nothing here (see `support.py`), kept because plugins may read them.
    inert: dict[str, Any]
    critic_values: dict[str, Any]  # where its options differ from the actor's
    notices: tuple[str, ...]
    given: frozenset[str] = frozenset()  # the options that the user has set, which a layout search leaves alone
    command_line: dict[str, list[str]] = Field(default={}, repr=False)  # the words after each flag, with --config's

    @property
    def data_parallel_size(self) -> int:
        return self.cluster.trainer_count // self.parallel.trainers_per_shard

    @property
    def evaluates(self) -> bool:
        return bool(self.eval.eval_interval) and not self.rollout.debug_train_only

    @property
    def hang_seconds(self) -> float:
        return self.faults.hang_timeout or 60 * self.cluster.distributed_timeout_minutes

    @property
    def loss_temperature(self) -> float:
        """The temperature of the trainer's log-probs. SFT fits the model itself, however responses are sampled."""
        return 1.0 if self.algorithm.loss_type == "sft_loss" else self.rollout.rollout_temperature

    @property
    def has_untempered_teacher(self) -> bool:
        """Whether the teacher's log-probs lack the temperature. SGLang applies none to the tokens that it is sent."""
        return self.algorithm.opd_type == "sglang" and self.loss_temperature != 1

    @property
    def reads_images(self) -> bool:
        return self.data.multimodal_keys is not None

    @property
    def is_continuous(self) -> bool:
        """Whether generation goes on across rounds."""
        return self.rollout.max_staleness is not None

    @property
    def generates_while_training(self) -> bool:
        """Whether a continuous rollout pauses only for a sync, since the engines keep GPUs of their own."""
        return self.is_continuous and not (self.cluster.colocate or self.cluster.offload_rollout)

    @property
    def bias_update_rate(self) -> float:
        """The step of the routers' selection bias. Megatron's default applies to a command line that names the bias."""
        given = self.training.moe_router_bias_update_rate
        return (1e-3 if self.model.moe_router_enable_expert_bias else 0.0) if given is None else given

    @property
    def copied_models(self) -> list[str]:
        """The frozen models that have weights of their own. LoRA's reference is the policy without its adapters."""
        return [name for name in self.algorithm.frozen_models if name != "reference" or not self.tuning.uses_lora]

    @property
    def balances_experts(self) -> bool:
        return bool(self.training.moe_aux_loss_coeff or self.bias_update_rate)

    @property
    def drafts_with_mtp(self) -> bool:
        return self.engine.sglang_speculative_algorithm == "EAGLE"

    @property
    def syncs_draft(self) -> bool:
        """Whether the engines' draft is trained, and so gets a sync of its own."""
        return self.draft.train_draft or (self.drafts_with_mtp and self.training.enable_mtp_training)

    @property
    def _engine_count(self) -> int | None:
        return None if self.cluster.rollout_num_gpus is None else self.cluster.engine_count  # until it is derived

    def flat(self) -> Namespace:
        """Return a fresh, mutable `args` for plugins."""
        values: dict[str, Any] = dict(self.inert)
        for name in SECTIONS:
            values |= getattr(self, name).model_dump()
        for prefix, options in ("sglang", self.sglang_options), ("router", self.router_options):
            for name, words in options.items():
                parsed = [parse_word(word) for word in words] or [True]
                values[f"{prefix}_{name}"] = parsed[0] if len(parsed) == 1 else parsed
        values |= {"rollout_external": self.cluster.is_external, "rollout_num_engines": self._engine_count}
        values.setdefault("eval_max_context_len", self.data.rollout_max_context_len)  # only plugins read it
        return Namespace(**values, use_critic=self.algorithm.has_critic)

    def shown(self) -> dict[str, Any]:
        """Return all options for a file or a screen, without API keys and tokens."""
        return without_secrets(vars(self.flat()))

    def for_critic(self) -> "Config":
        flags = self.checkpoint
        folders = {name: f"{root}/critic" for name, root in (("load", flags.load), ("save", flags.save)) if root}
        return self.updated(**folders | self.critic_values, save_hf=None, custom_model_provider_path=None)

    def for_groups(self) -> list["Config"]:
        """Return, for each group of --sglang-config that has engines, the config that describes those."""
        cluster, configs = self.cluster, []
        if not cluster.has_groups or cluster.is_external:
            return [self]
        for number, group in enumerate(cluster.groups):
            if group.is_placeholder:
                continue
            own = self.model_copy(
                update={"cluster": cluster.with_groups(cluster.groups, number), "sglang_options": group.sglang_options}
            )
            values = group.engine_values | (_OF_A_FROZEN_MODEL if group.frozen_path is not None else {})
            configs.append(own.updated(rollout_num_gpus_per_engine=group.gpus_per_engine, **values))
        return configs

    def updated(self, **values: Any) -> "Config":
        """Return a copy in which the named options have these values. Nothing is derived again."""
        sections: dict[str, Section] = {}
        for name, value in values.items():
            owner = SECTION_OF[name]
            sections[owner] = sections.get(owner, getattr(self, owner)).model_copy(update={name: value})
        return self.model_copy(update=sections)


SECTIONS: dict[str, type[Section]] = {
    name: field.annotation
    for name, field in Config.model_fields.items()
    if isinstance(field.annotation, type) and issubclass(field.annotation, Section)
}
SECTION_OF = {field: name for name, section in SECTIONS.items() for field in section.model_fields}


def parse_word(word: str) -> int | float | str:
    for kind in (int, float):
        try:
            return kind(word)
        except ValueError:
            continue
    return word


def without_secrets(value: Any) -> Any:
    if isinstance(value, dict):
        return {
            str(key): "***" if item and _is_secret(str(key)) else without_secrets(item) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return list(map(without_secrets, value))
    return value if isinstance(value, int | float | None) else _SECRET_IN_URL.sub("***", str(value))


def _is_secret(name: str) -> bool:
    """Return whether an option holds a secret. Most of slime's own that end in "key" name columns."""
    return name == "wandb_key" or (name not in SECTION_OF and bool(_SECRET_NAME.search(name)))
