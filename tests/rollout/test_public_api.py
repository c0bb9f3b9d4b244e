"""The import paths and signatures that THUDM/slime's plugins rely on."""

import dataclasses
import inspect
import pkgutil
import sys

import pytest

from slime.config.sections import RolloutPluginConfig
from slime.core.errors import RunError, UsageError
from slime.rollout.hooks import CALLS
from slime.utils.arguments import parse_args
from slime.utils.async_utils import run
from slime.utils.misc import SingletonMeta
from slime.utils.types import Sample

ROLLOUT = "(args, rollout_id, data_buffer, evaluation=False)"
# A name alone must only resolve, and `...` stands for more parameters.
API = f"""
utils.types:RolloutBatch
utils.types:Sample.get_reward_value (self, args)
utils.types:Sample.append_response_tokens (self, args=None, *, tokens=None, log_probs=None, trainable=True, \
meta_info=None, text=None, update_terminal_info=True)
utils.types:Sample.to_dict (self)
utils.types:Sample.from_dict (data)
utils.types:Sample.effective_response_length
utils.http_utils:post async (url, payload, max_retries=60, headers=None)
utils.http_utils:get async (url)
utils.misc:load_function (path)
utils.async_utils:run (coro)
utils.arguments:parse_args (add_custom_arguments=None)
utils.processing_utils:load_tokenizer (name_or_path, **kwargs)
utils.processing_utils:load_processor (name_or_path, **kwargs)
utils.mask_utils:MultiTurnLossMaskGenerator (tokenizer, tokenizer_type='qwen', apply_chat_template_kwargs=None)
utils.mask_utils:MultiTurnLossMaskGenerator.get_loss_mask (self, messages, tools=None)
utils.data:Dataset (path, tokenizer, processor, max_length, ...
rollout.sglang_rollout:GenerateState.__init__ (self, args, ...
rollout.sglang_rollout:generate async (args, sample, sampling_params)
rollout.sglang_rollout:generate_and_rm async (args, sample, sampling_params, evaluation=False)
rollout.sglang_rollout:generate_and_rm_group async (args, group, sampling_params, evaluation=False)
rollout.sglang_rollout:generate_rollout (args, rollout_id, data_source, evaluation=False)
rollout.sglang_rollout:get_model_url (args, model_name, endpoint='/generate')
rollout.rm_hub:async_rm async (args, sample, **kwargs)
rollout.rm_hub:batched_async_rm async (args, samples, **kwargs)
rollout.rm_hub:grade_answer_verl
rollout.rm_hub:get_deepscaler_rule_based_reward (response, label)
rollout.rm_hub.math_utils:extract_answer
rollout.rm_hub.math_dapo_utils:compute_score
rollout.base_types:RolloutFnTrainOutput (samples, metrics=None)
rollout.base_types:RolloutFnEvalOutput (data, metrics=None)
rollout.base_types:call_rollout_fn (fn, *args, evaluation, **kwargs)
rollout.data_source:DataSource.get_samples (self, num_samples)
rollout.data_source:DataSource.add_samples (self, samples)
rollout.data_source:DataSource.save (self, rollout_id)
rollout.data_source:DataSource.load (self, rollout_id=None)
rollout.data_source:RolloutDataSource (args)
rollout.data_source:RolloutDataSourceWithBuffer (args)
rollout.filter_hub.base_types:DynamicFilterOutput (keep, reason=None, keep_when_insufficient=False)
rollout.data_source:pop_first (args, rollout_id, buffer, num_samples)
utils.ppo_utils:compute_approx_kl (log_probs, log_probs_base, kl_loss_type, importance_ratio=None)
utils.ppo_utils:compute_policy_loss (ppo_kl, advantages, eps_clip, eps_clip_high, eps_clip_c=None)
observability.trace_utils:trace_event (target, name, *, attrs=None)
rollout.filter_hub.dynamic_sampling_filters:check_reward_nonzero_std (args, samples, **kwargs)
rollout.filter_hub.dynamic_sampling_filters:check_reward_nonzero_std_with_fallback (args, samples, **kwargs)
rollout.sft_rollout:generate_rollout {ROLLOUT}
rollout.fully_async_rollout:generate_rollout_fully_async {ROLLOUT}
rollout.on_policy_distillation:reward_func async (args, sample, **kwargs)
rollout.on_policy_distillation:post_process_rewards (args, samples, **kwargs)
backends.megatron_utils.loss:get_log_probs_and_entropy (logits, *, args, unconcat_tokens, total_lengths, ...
backends.megatron_utils.loss:icepop_function (args, ...
backends.megatron_utils.cp_utils:all_gather_with_cp (tensor, total_length, response_length...
backends.megatron_utils.cp_utils:slice_log_prob_with_cp (log_prob, total_length, response_length...
"""
FIELDS = {
    None: """group_index index rollout_id session_id label multimodal_inputs multimodal_train_inputs reward loss_mask
        multimodal_train_input_id rollout_log_probs teacher_log_probs train_metadata generate_function_path
        custom_rm_path rollout_routed_experts rollout_top_p_token_ids rollout_top_p_token_offsets""",
    "": "prompt response",
    0: "response_length non_generation_time remove_sample",
    "pending": "status",
}


@pytest.mark.parametrize("line", API.strip().splitlines(), ids=lambda line: line.split()[0])
def test_a_name_resolves_with_its_signature(line):
    path, _, expected = line.partition(" ")
    found = pkgutil.resolve_name(f"slime.{path}")
    if expected:
        parameters = [item.replace(annotation=item.empty) for item in inspect.signature(found).parameters.values()]
        shown = "async " * inspect.iscoroutinefunction(found) + str(inspect.Signature(parameters))
        assert shown.startswith(expected.removesuffix("..."))


def test_a_sample_has_its_fields_and_keeps_those_of_plugins():
    expected = {name: value for value, names in FIELDS.items() for name in names.split()}
    expected |= {"metadata": {}, "apply_chat_template_kwargs": {}, "tokens": [], "weight_versions": []}
    sample = Sample()
    sample.extra = 1
    assert {name: sample.to_dict()[name] for name in expected} == expected
    assert {item.name for item in dataclasses.fields(Sample)} == {*expected, "spec_info", "prefix_cache_info"}
    assert [status.value for status in Sample.Status] == ["pending", "completed", "truncated", "aborted", "failed"]
    assert Sample.from_dict(sample.to_dict()).extra == 1


def test_each_plugin_flag_of_the_rollout_is_checked():
    options = RolloutPluginConfig.model_fields
    assert {f"--{name.replace('_', '-')}" for name in options} - CALLS.keys() == {"--custom-config-path"}


def test_a_script_adds_flags(monkeypatch):
    def add(parser):
        parser.add_argument("--max-turns", type=int, default=1)
        parser.set_defaults(seed=5, lr=0.5)
        return parser

    monkeypatch.setattr(sys, "argv", "script --max-turns 3 --rollout-batch-size 2 --colocate --seed 7".split())
    args = parse_args(add)
    assert (args.max_turns, args.global_batch_size, args.seed, args.lr) == (3, 2, 7, 0.5)
    with pytest.raises(UsageError, match="Unknown flag --max-turns"):
        parse_args()


def test_a_singleton_is_made_once():
    class Counter(metaclass=SingletonMeta):
        def __init__(self, start):
            self.start = start

    assert Counter(1) is Counter(2) and Counter(3).start == 1


def test_run_refuses_to_wait_for_itself():
    async def nested(depth):
        return run(nested(0)) if depth else 7

    assert run(nested(0)) == 7
    with pytest.raises(RunError, match="Use await"):
        run(nested(1))
