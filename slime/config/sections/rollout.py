"""Options for prompts, sampling, rewards and evaluation."""

from typing import Any, Literal

from pydantic import PositiveFloat, field_validator

from slime.config.section import DERIVED, Section, option

FULLY_ASYNC = "slime.rollout.fully_async_rollout.generate_rollout_fully_async"
SFT = "slime.rollout.sft_rollout.generate_rollout"
FULLY_ASYNC_STALENESS = 4  # the default of --max-staleness with that function


class DataConfig(Section):
    """Prompts"""

    prompt_data: list[str] | str | None = option(
        None, "Files, folders or datasets (owner/name:SUBSET@SPLIT) of prompts. A suffix @[a:b] selects rows."
    )
    prompt_weights: list[PositiveFloat] | None = option(None, "Each source's share of the prompts. Default: its size.")
    prompt_options: list[dict[str, Any]] | None = option(
        None, "A JSON object for each source, with its name and its own columns, reward or generate function."
    )
    input_key: str = option("input", "Column of the prompt: a string or a list of messages.")
    label_key: str | None = option(None, "Column of the label.")
    metadata_key: str = option("metadata", "Column of the metadata, if the file has it.")
    tool_key: str = option("tools", "Column of the tool schemas, if the file has it.")
    apply_chat_template: bool = option(False, "Render prompts with the tokenizer's chat template.")
    apply_chat_template_kwargs: dict[str, Any] = option({}, "Arguments of the chat template, as JSON.")
    multimodal_keys: dict[str, str] | None = option(
        None, 'Train on images. JSON that names their column, {"image": "images"}, or {} if they have none.'
    )
    image_max_pixels: int | None = option(
        None, "Scale larger images down to so many pixels. Default: as the model's processor does.", ge=1
    )
    image_pixel_limit: int = option(64_000_000, "Refuse an image file with more pixels.", ge=1, le=170_000_000)
    fetch_image_urls: bool = option(False, "Download the images that prompts name by an http or https URL.")
    rollout_shuffle: bool = option(False, "Shuffle the prompts in each epoch.")
    rollout_seed: int = option(42, "Seed of the shuffle.")
    rollout_max_prompt_len: int | None = option(None, "Leave out prompts with more tokens.", ge=1)
    rollout_max_context_len: int | None = option(None, "Most tokens of prompt and response together.", ge=2)

    @field_validator("prompt_data")
    @classmethod
    def _one_source_as_text(cls, sources: list[str] | str | None) -> list[str] | str | None:
        return sources[0] if isinstance(sources, list) and len(sources) == 1 else sources or None


class RolloutConfig(Section):
    """Rollout"""

    num_rollout: int | None = option(None, "Rounds to run. With 0, the model is only evaluated.", ge=0)
    num_epoch: int | None = option(None, "Passes over the prompts, if --num-rollout is not given.", ge=1)
    rollout_batch_size: int = option(DERIVED, "Prompts per round. Required.", ge=1)
    n_samples_per_prompt: int = option(1, "Responses per prompt.", ge=1)
    rollout_max_response_len: int | None = option(None, "Most tokens of a response. Default: what fits.", ge=1)
    rollout_temperature: float = option(1.0, "Sampling temperature. The RL losses use it too.", gt=0)
    rollout_top_p: float = option(1.0, "Nucleus sampling.", gt=0, le=1)
    rollout_top_k: int = option(-1, "Top-k sampling; -1 is off.", ge=-1)
    rollout_stop: list[str] | None = option(None, "Strings that end a response.")
    rollout_stop_token_ids: list[int] | None = option(None, "Token ids that end a response.")
    rollout_skip_special_tokens: bool = option(False, "Hide special tokens in the response's text.")
    custom_generate_function_path: str | None = option(None, "async (args, sample, sampling_params) -> Sample.")
    over_sampling_batch_size: int = option(DERIVED, "Prompts taken at once. Default: --rollout-batch-size.", ge=1)
    max_staleness: int | None = option(
        None, "Generate across rounds, with no trained token more than this many weight versions old.", ge=0
    )
    partial_rollout: bool = option(False, "Keep the groups that a full round interrupts, and go on with them later.")
    mask_offpolicy_in_partial_rollout: bool = option(False, "Mask the tokens that earlier rounds generated.")
    loss_mask_type: Literal["qwen", "qwen3", "qwen3_5", "distill_qwen"] = option(
        "qwen", "All work alike: SFT finds the assistant's tokens by the chat template."
    )
    debug_train_only: bool = option(False, "Start no engines, as for SFT.")
    debug_rollout_only: bool = option(False, "Only generate: start no training ranks.")
    dump_details: str | None = option(None, "A folder for each round's samples and batches, and the tokenizer.")
    save_debug_rollout_data: str | None = option(None, "Dump each round's samples to this path with {rollout_id}.")
    load_debug_rollout_data: str | None = option(None, "Train on dumped samples, with no engine.")

    @property
    def samples_per_round(self) -> int:
        return self.rollout_batch_size * self.n_samples_per_prompt


class AgentConfig(Section):
    """Agents"""

    agent_function_path: str | None = option(
        None, "async (args, sample, base_url) -> the reward or None. It uses an OpenAI or Anthropic client."
    )
    agent_endpoint_host: str = option("127.0.0.1", "The address in base_url, for agents that run on other machines.")
    agent_tool_call_parser: str | None = option(None, "One of SGLang's, by name. Default: as the chat template writes.")
    agent_reasoning_parser: str | None = option(None, "One of SGLang's, by name. Default: <think> tags.")


class RewardConfig(Section):
    """Reward"""

    rm_type: str | None = option(None, "math, deepscaler, dapo, f1, gpqa, random or remote_rm; boxed_ may precede it.")
    custom_rm_path: str | None = option(None, "async (args, sample, **kwargs) -> reward.")
    group_rm: bool = option(False, "The reward function takes a whole group, and returns a list.")
    rm_url: str | None = option(None, "The server of remote_rm, or of an SGLang teacher.")
    reward_key: str | None = option(None, "The entry to use when a reward is a dict.")


class EvalConfig(Section):
    """Evaluation (a value that is not given is that of training)"""

    eval_interval: int | None = option(None, "Rounds between evaluations.", ge=1)
    eval_prompt_data: list[str] | None = option(None, "Pairs of a name and a prompt file.")
    eval_config: str | None = option(None, "A YAML file that lists the sets instead, each with settings of its own.")
    skip_eval_before_train: bool = option(False, "Do not evaluate before the first round.")
    n_samples_per_eval_prompt: int = option(1, "Responses per prompt.", ge=1)
    eval_max_response_len: int | None = option(None, "Most tokens of a response.", ge=1)
    eval_max_prompt_len: int | None = option(None, "Leave out prompts with more tokens. Default: no limit.", ge=1)
    eval_temperature: float | None = option(None, "Sampling temperature; 0 is greedy.", ge=0)
    eval_top_p: float | None = option(None, "Nucleus sampling.", gt=0, le=1)
    eval_top_k: int | None = option(None, "Top-k sampling; -1 is off.", ge=-1)
    eval_input_key: str | None = option(None, "Column of the prompt.")
    eval_label_key: str | None = option(None, "Column of the label.")
    eval_tool_key: str | None = option(None, "Column of the tool schemas.")
    eval_reward_key: str | None = option(None, "The entry to use when a reward is a dict.")


class RolloutPluginConfig(Section):
    """Plugins of the rollout, by dotted path"""

    custom_config_path: str | None = option(None, "A YAML file whose keys are set on args, over the flags.")
    rollout_function_path: str = option(
        "slime.rollout.sglang_rollout.generate_rollout", "(args, rollout_id, data_source, evaluation) -> groups."
    )
    eval_function_path: str = option(DERIVED, "The rollout function of evaluation. Default: --rollout-function-path.")
    data_source_path: str = option(
        "slime.rollout.data_source.RolloutDataSourceWithBuffer", "A class that hands out groups of prompts."
    )
    dynamic_sampling_filter_path: str | None = option(None, "(args, samples, **kwargs) -> whether to keep a group.")
    buffer_filter_path: str | None = option(None, "(args, rollout_id, buffer, num_samples) -> groups to go on with.")
    rollout_sample_hook_path: list[str] = option([], "(args, sample) -> a replacement or None. May be repeated.")
    rollout_sample_filter_path: str | None = option(None, "(args, groups); may set remove_sample.")
    rollout_all_samples_process_path: str | None = option(None, "(args, groups, get_samples); sees dropped groups too.")
    custom_reward_post_process_path: str | None = option(None, "(args, samples) -> (raw_rewards, rewards).")
    custom_convert_samples_to_train_data_path: str | None = option(None, "(args, samples) -> a dict of columns.")
    custom_rollout_log_function_path: str | None = option(
        None, "(rollout_id, args, samples, rollout_extra_metrics, rollout_time) -> whether it replaces our log."
    )
    custom_eval_rollout_log_function_path: str | None = option(
        None, "(rollout_id, args, data, extra_metrics) -> whether it replaces our log."
    )
