"""A job, reduced to the sizes that its memory follows from. Those of an engine are for one of its GPUs."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from slime.config import Config
from slime.config.layout import EngineLayout, engine_layout
from slime.config.mix import is_set_for_any
from slime.config.sections.rollout import SFT
from slime.core.errors import UsageError
from slime.core.units import round_up
from slime.layers import MTP
from slime.layers.fp8 import BLOCK, QUANTIZED_AT_ONCE
from slime.memory import sizes
from slime.memory.sizes import ITEM_BYTES
from slime.models import ModelSpec
from slime.models.eagle3 import DraftSpec
from slime.models.fp8 import serves_fp8
from slime.models.layout import engine_elements, engine_fp8_elements, engine_mtp_elements

# By --sglang-kv-cache-dtype.
_KV_ITEM_BYTES = {"bf16": 2, "bfloat16": 2, "fp8_e4m3": 1, "fp8_e5m2": 1}
USUAL_PROMPT_TOKENS = 512  # of the longest prompt, before any has been measured
_EVAL_REQUESTS = 64  # however small a round is
_PREFILL_CHUNK = 8192  # SGLang's default on GPUs of this class
_UNCHUNKED_PREFILL = 16384  # its default for --max-prefill-tokens
_SGLANG_STATES = 5  # of a running request, with the prefix cache and the overlapped scheduler


@dataclass(frozen=True)
class Workload:
    config: Config
    spec: ModelSpec
    draft: DraftSpec | MTP | None
    prompt_tokens: int  # of the longest prompt
    eval_sample_tokens: int = 0  # of the longest sample of an evaluation
    prompt_set_bytes: int = 0
    request_limit: int | None = None  # how many requests' recurrent states an engine has room for
    frozen_specs: Mapping[str, ModelSpec] = field(default_factory=dict)  # by the models' names in --sglang-config
    parent: "Workload | None" = None  # the whole job, if this is one of its groups of engines

    @property
    def job(self) -> "Workload":
        return self.parent or self

    def for_groups(self) -> list["Workload"]:
        """Return the workload of each group of --sglang-config. Only its sizes for engines mean anything."""
        groups = [replace(self, config=config, parent=self) for config in self.config.for_groups()]
        return [
            replace(own, spec=self.frozen_specs[own.config.cluster.group.model], draft=None) if own.is_frozen else own
            for own in groups
        ]

    @property
    def is_frozen(self) -> bool:
        """Whether the engines serve a model that gets no sync."""
        return self.config.cluster.group.frozen_path is not None

    @property
    def on_gpu(self) -> bool:
        return self.config.device == "cuda"

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.config.training.dtype]

    @functools.cached_property
    def engine_layout(self) -> EngineLayout:
        return engine_layout(self.config)

    @property
    def engines_release(self) -> bool:
        """Whether the engines free memory while training runs. SGLang on a CPU answers a release, but frees nothing."""
        cluster, embedded = self.config.cluster, self.config.engine.rollout_engine == "embedded"
        return cluster.offload_rollout and cluster.rollout_num_gpus > 0 and (self.on_gpu or embedded)

    @property
    def is_supervised(self) -> bool:
        """Whether this is SFT, where a prompt is a whole conversation."""
        return self.config.rollout_plugins.rollout_function_path == SFT

    @property
    def trained_share(self) -> float:
        """The fraction of response tokens in a micro-batch of the longest samples. A group's prompt counts once."""
        group = self.config.rollout.n_samples_per_prompt * (self.sample_tokens - self.prompt_tokens)
        return 1 if self.is_supervised else group / (self.prompt_tokens + group)

    @property
    def sample_tokens(self) -> int:
        if self.is_supervised:
            return self.prompt_tokens
        context = sizes.context_length(self.config, self.spec)
        if self.has_agent or (self.may_take_turns and self.config.data.rollout_max_context_len):
            return context
        return min(context, self.prompt_tokens + (self.config.rollout.rollout_max_response_len or context))

    @property
    def has_agent(self) -> bool:
        return is_set_for_any(self.config, "agent_function_path")

    @property
    def may_take_turns(self) -> bool:
        """Whether a plugin generates, so that --rollout-max-response-len may limit only one of a sample's turns."""
        is_built_in = self.config.rollout_plugins.rollout_function_path.startswith("slime.")
        return self.has_agent or is_set_for_any(self.config, "custom_generate_function_path") or not is_built_in

    @property
    def shortened_context(self) -> int | None:
        """A context length for SGLang, whose attention tables grow with it, or None to leave it the model's own.

        It is twice the longest sample, since a plugin may ask for a whole response at the end of a full context.
        """
        config = self.config
        is_open_ended = (
            self.may_take_turns
            or self.is_frozen
            or config.eval.eval_config
            or not config.rollout_plugins.eval_function_path.startswith("slime.")
            or not config.rollout_plugins.data_source_path.startswith("slime.")
        )
        longest = max(self.sample_tokens, self.eval_sample_tokens)
        if is_open_ended:
            longest = sizes.context_length(config, self.spec)
        positions = max(2 * longest + sizes.spare_tokens(config), sizes.USUAL_CONTEXT)
        return positions if positions < self.spec.max_position_embeddings else None

    @property
    def engine_context(self) -> int:
        """The positions of each row of SGLang's attention tables."""
        words = self.config.sglang_options.get("context_length")
        return int(words[0]) if words else self.shortened_context or self.spec.max_position_embeddings

    @property
    def prefill_tokens(self) -> int:
        """The most tokens of an engine's prefill pass."""
        options = self.config.sglang_options if self.config.engine.rollout_engine == "sglang" else {}
        longest = self.sample_tokens if self.may_take_turns or self.config.is_continuous else self.prompt_tokens
        chunk = int(options.get("chunked_prefill_size", [_PREFILL_CHUNK])[0])
        if chunk <= 0:  # a prompt is then never split
            chunk = max(longest, int(options.get("max_prefill_tokens", [_UNCHUNKED_PREFILL])[0]))
        return min(chunk, self.running_requests * longest)

    @property
    def held_sample_tokens(self) -> int:
        """The tokens of all rounds that exist at once."""
        return (1 + self.config.is_async) * self.config.rollout.samples_per_round * self.sample_tokens

    @property
    def largest_image_patches(self) -> int:
        """The most patches of one image, which may fill a prompt, or the sample of a plugin that adds images."""
        if not (tower := self.spec.tower):
            return 0
        patches = tower.merged_patches * (self.sample_tokens if self.may_take_turns else self.prompt_tokens)
        limit = self.config.data.image_max_pixels
        return min(patches, limit // tower.patch_shape[-1] ** 2) if limit else patches

    @property
    def round_patches(self) -> int:
        """The most patches of a round's images. With several turns, half of what follows a prompt counts too."""
        if not (tower := self.spec.tower):
            return 0
        rollout, has_turns = self.config.rollout, self.may_take_turns and self.config.data.rollout_max_context_len
        later = rollout.samples_per_round * max(self.sample_tokens - self.prompt_tokens, 0) // 2 if has_turns else 0
        return tower.merged_patches * (rollout.rollout_batch_size * self.prompt_tokens + later)

    @property
    def pixel_bytes(self) -> int:
        """The bytes of a round's `pixel_values`."""
        return self.round_patches * self.spec.tower.patch_values * self.item_bytes if self.spec.tower else 0

    @property
    def queue_bytes(self) -> int:
        """The most that a continuous rollout holds beside the round in training: its queue, and paused requests."""
        rollout = self.config.rollout
        if rollout.max_staleness is None:
            return 0
        admitted = (rollout.max_staleness + 1) * rollout.samples_per_round
        queued = (admitted + 2 * rollout.samples_per_round) * self.host_token_bytes  # it keeps two rounds for a save
        running = min(admitted, (rollout.over_sampling_batch_size + 1) * rollout.n_samples_per_prompt)
        return (queued + running * (sizes.PAUSED_BYTES_PER_TOKEN + 2 * self.routing_token_bytes)) * self.sample_tokens

    @property
    def micro_batch_tokens(self) -> int:
        """The most tokens of a micro-batch on one rank."""
        training = self.config.training
        sample = -(-self.sample_tokens // self.config.parallel.context_parallel_size)
        if not training.max_tokens_per_gpu:
            return training.micro_batch_size * sample
        share = -(-training.global_batch_size // self.config.data_parallel_size)
        return min(max(training.max_tokens_per_gpu, sample), share * sample)

    @property
    def running_requests(self) -> int:
        """The most requests that one engine runs at once. Groups are dealt out whole."""
        config = self.config
        groups = -(-config.rollout.over_sampling_batch_size // max(config.cluster.engine_count, 1))
        share = max(groups * config.rollout.n_samples_per_prompt, _EVAL_REQUESTS * bool(config.eval.eval_interval))
        limit = min(config.engine.sglang_server_concurrency, self.request_limit or share)
        return config.engine.sglang_max_running_requests or round_up(min(share, limit), self.engine_layout.dp_size)

    @property
    def requests_per_cache(self) -> int:
        """The most running requests in one KV cache. With DP attention, an engine has one for each group."""
        return self.running_requests // self.engine_layout.dp_size

    @property
    def state_slots(self) -> int:
        """The size of SGLang's pool of recurrent states, or 0 if the model has none."""
        options = self.config.sglang_options
        if not self.spec.is_recurrent:
            return 0
        if words := options.get("max_mamba_cache_size"):
            if not words[0].isdecimal():
                raise UsageError(f"--sglang-max-mamba-cache-size {words[0]} is not a count. Leave the flag out.")
            return int(words[0])
        return self.running_requests * (1 if "disable_radix_cache" in options else _SGLANG_STATES)

    @property
    def state_bytes(self) -> int:
        """The bytes of an engine's recurrent states, which are in float32."""
        engine, layout, requests = self.config.engine, self.engine_layout, self.requests_per_cache
        if engine.rollout_engine == "embedded":  # one for the prompt, and one for each token of a decode pass
            count = requests * (2 + (engine.sglang_speculative_num_steps if self.speculates else 0))
        else:  # each pool has a slot for padding
            verified = engine.sglang_speculative_num_draft_tokens if self.speculates else 0
            count = self.state_slots // layout.dp_size + 1 + (requests + 1) * verified
        return 4 * count * self.spec.state_size(layout.attention_size)

    @property
    def synced_bytes(self) -> int:
        nbytes = (self.spec.parameter_count + self.spec.frozen_count) * self.item_bytes
        return nbytes + self._fp8_change(EngineLayout(), keeps_plain=False)

    @property
    def has_fp8_engines(self) -> bool:
        if self.is_frozen:
            return self.spec.is_fp8 and self.config.engine.rollout_engine == "sglang"
        return serves_fp8(self.config, self.spec)

    @property
    def quantizing_bytes(self) -> int:
        """What a sync needs to quantize a slice: that slice merged and padded, then in float32, and in FP8."""
        return min(QUANTIZED_AT_ONCE, self.spec.largest_tensor) * (2 * self.item_bytes + 9) * self.has_fp8_engines

    def _fp8_change(self, layout: EngineLayout, keeps_plain: bool) -> int:
        """Return the bytes that FP8 weights and their scales add to those of an engine's rank."""
        count = engine_fp8_elements(self.spec, layout) if self.has_fp8_engines else 0
        return count + 4 * count // BLOCK**2 - (0 if keeps_plain else count * self.item_bytes)

    @functools.cached_property
    def engine_weight_bytes(self) -> int:
        layout, emulates = self.engine_layout, self.config.engine.rollout_engine == "embedded"
        return engine_elements(self.spec, layout) * self.item_bytes + self._fp8_change(layout, keeps_plain=emulates)

    @functools.cached_property
    def draft_bytes(self) -> int:
        """The draft's bytes in an engine, with the embedding and head that SGLang allocates for it and never frees."""
        embedding, draft = self.spec.vocab_size * self.spec.hidden_size * self.on_gpu, self.draft
        if not draft:
            return 0
        layout, ranks = self.engine_layout, self.engine_layout.attention_size
        own = engine_mtp_elements(draft, layout) if isinstance(draft, MTP) else draft.parameter_count // ranks
        return (own + draft.borrowed_embeddings * embedding // ranks) * self.item_bytes

    @property
    def speculates(self) -> bool:
        return bool(self.draft or self.config.engine.sglang_speculative_algorithm)

    @property
    def trained_draft(self) -> DraftSpec | None:
        return self.draft if self.config.draft.train_draft and isinstance(self.draft, DraftSpec) else None

    @property
    def kv_token_bytes(self) -> int:
        tp_size = self.engine_layout.attention_size
        items = sum(model.cache_size(tp_size) for model in (self.spec, self.draft) if model)
        words = (
            self.config.sglang_options.get("kv_cache_dtype") if self.config.engine.rollout_engine == "sglang" else []
        )
        return items * _KV_ITEM_BYTES.get(words[0] if words else "auto", self.item_bytes)

    @property
    def routing_token_bytes(self) -> int:
        replays = self.config.training.use_rollout_routing_replay
        return 4 * self.spec.num_layers * self.spec.router_top_k * replays

    @property
    def host_token_bytes(self) -> int:
        return sizes.HOST_BYTES_PER_TOKEN + 2 * self.routing_token_bytes

    @property
    def staging_bytes(self) -> int:
        limit, draft = self.config.cluster.update_weight_buffer_size, self.draft if self.config.syncs_draft else None
        for_draft = min(limit, sizes.DRAFT_STAGING_BYTES, draft.parameter_count * self.item_bytes) if draft else 0
        return min(limit, self.synced_bytes) + for_draft

    @property
    def may_exchange(self) -> bool:
        """Whether a sync may use an all-to-all exchange, for which a trainer has an outbox beside its staging."""
        return self.config.cluster.syncs_through_files or self.config.cluster.is_external or self.engine_layout.size > 1

    @property
    def assembly_bytes(self) -> int:
        """The whole tensors in an engine's general loader: those being assembled, and the one it was last given."""
        largest = self.spec.largest_tensor * self.item_bytes
        assembling = max(largest, self.config.cluster.update_weight_buffer_size)
        if self.engine_layout.size > 1:  # a round of an exchange may bring whole tensors beside those
            assembling += self.config.cluster.update_weight_buffer_size
        return min(self.synced_bytes, largest + assembling)
