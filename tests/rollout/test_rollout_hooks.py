"""Plugins that replace the rollout function or the source, or that get a whole round."""

import asyncio
import threading

import pytest
import torch
from transformers import AutoModelForCausalLM

from slime.core.errors import RunError, UsageError
from slime.data.train_data import tensorize
from slime.rollout.base_types import RolloutFnTrainOutput
from slime.rollout.data_source import DataSource
from slime.rollout.sglang_rollout import GenerateState, generate_and_rm_group
from slime.utils.async_utils import run
from slime.utils.types import Sample

OWN = "--rollout-function-path plugins.rollout"


def generate(runner, rollout_id=0):
    return runner.generate(rollout_id, lambda sample: None)


def counting_source(events):
    class Source(DataSource):
        def __init__(self, args):
            self.count = 0

        def get_samples(self, num_samples):
            self.count += num_samples
            return [[Sample(prompt="x" * size) for _ in range(3)] for size in range(self.count - 1, self.count + 1)]

        def add_samples(self, samples):
            raise NotImplementedError

        def save(self, rollout_id):
            events.append((rollout_id, self.count))

        def load(self, rollout_id=None):
            self.count = dict(events)[rollout_id]

        def __len__(self):
            return 9

    return Source


@pytest.mark.parametrize("wait", [run, asyncio.run])
def test_a_rollout_function_builds_on_the_public_parts(start, serve, plugins, wait):
    async def gather(args, groups):
        params = GenerateState(args).sampling_params
        return await asyncio.gather(*(generate_and_rm_group(args, group, params) for group in groups))

    def rollout(args, rollout_id, source, evaluation=False):
        args.calls = getattr(args, "calls", 0) + 1
        return RolloutFnTrainOutput(wait(gather(args, source.get_samples(2))), {"calls": args.calls, "note": "text"})

    plugins.rollout = rollout
    runner = start([serve()], f"{OWN} --sglang-server-concurrency 1 --partial-rollout")
    result = [generate(runner, rollout_id) for rollout_id in range(2)][1]
    assert (result.raw_rewards, result.samples[0].index, result.metrics["calls"]) == ([0, 1] * 3, 6, 2)
    assert "no numbers: note" in result.warnings[0] and "--partial-rollout: no effect" in runner.notices[0]


def test_groups_without_ids_get_them_and_bad_results_are_named(start, plugins):
    def scored(*rewards):
        return [Sample(tokens=[1, 2], response_length=1, reward=reward) for reward in rewards]

    results = [[scored(0, 2), scored(5, 6, 7)], None, [scored(None)], [[Sample(reward=1)]]]
    plugins.rollout = lambda args, rollout_id, source, evaluation: results[rollout_id]
    runner = start([], f"{OWN} --disable-grpo-std-normalization")
    assert generate(runner).rewards == [-1, 1, -1, 0, 1]
    for rollout_id, cause in enumerate(
        ["list of groups", "finite number", "0 tokens", "(?s:.*)<lambda>(?s:.*)IndexError"], 1
    ):
        with pytest.raises(RunError, match=f"plugins.rollout.*{cause}"):
            generate(runner, rollout_id)


def test_an_interrupted_rollout_function_gets_the_same_prompts_again(start, plugins):
    labels = []

    def rollout(args, rollout_id, source, evaluation):
        labels.append(source.get_samples(1)[0][0].label)
        threading.Timer(0.05, runner.interrupt).start()
        run(asyncio.sleep(60))

    plugins.rollout = rollout
    runner = start([], OWN)
    for _ in range(2):
        with pytest.raises(RunError, match="interrupted"):
            generate(runner)
    assert labels == [1, 1]


def test_a_source_of_the_users_loses_no_prompt_to_a_failure_or_a_prefetch(start, serve, plugins, tmp_path):
    async def fail(body):
        return {"finish_reason": {"type": "abort"}}

    plugins.Source = counting_source(saves := [])
    flags = f"--data-source-path plugins.Source --save {tmp_path} --save-interval 1 --num-rollout 9"
    runner = start([serve(fail)], flags, is_async=True)
    with pytest.raises(RunError, match="aborted"):
        generate(runner)
    runner.connect(start.addresses([serve()]))
    prompts = [[sample.prompt for sample in generate(runner, index).samples[::3]] for index in range(2)]
    assert (prompts, runner.prompt_count) == ([["x", "xx"], ["xxx", "xxxx"]], 9)
    assert (runner.save(0), saves) == ([], [(0, 2)])
    runner.load(0)
    assert generate(runner, 2).samples[0].prompt == "xxx"


def test_sample_hooks_run_in_order_before_the_reward(start, serve, plugins):
    async def first(args, sample, *, rollout_id):
        return Sample(tokens=sample.tokens, response_length=1, label=rollout_id)

    def second(args, sample, **keywords):
        sample.label += len(keywords)

    plugins.first, plugins.second, plugins.reward = first, second, lambda args, sample: sample.label
    runner = start([serve()], "--rollout-sample-hook-path plugins.first --rollout-sample-hook-path plugins.second")
    assert generate(runner, 5).raw_rewards == [7] * 6


@pytest.mark.parametrize("flag", ["--rollout-sample-filter-path", "--dynamic-sampling-filter-path"])
def test_what_a_late_hook_changes_is_converted(start, serve, plugins, flag):
    def change(args, nested):
        for sample in [item for part in nested for item in (part if isinstance(part, list) else [part])]:
            sample.loss_mask = [0]
        return True

    plugins.change, masks = change, []
    start([serve()], f"{flag} plugins.change").generate(0, lambda item: masks.extend(tensorize(item)["loss_masks"]))
    assert masks == [0] * 6


def test_a_truncated_sample_is_masked_and_its_reward_counts(start, serve, plugins):
    async def cut(body):
        return {"finish_reason": {"type": "length"}} if len(body["input_ids"]) == 1 else None

    flags = "--mask-truncated --log-passrate --log-multi-turn"
    result = generate(start([serve(cut)], flags))
    assert [sample.remove_sample for sample in result.samples] == [True] * 3 + [False] * 3
    assert result.rewards[1] > 1 and result.metrics["passrate/pass@2"] == pytest.approx(5 / 6)
    assert result.metrics["multi_turn/wo_obs_response_length/response_length_max"] == 1
    others = dict.fromkeys("tokens response_lengths rewards rollout_ids rollout_mask_sums".split())
    plugins.convert = lambda args, samples: others | {"loss_masks": [sample.loss_mask for sample in samples]}
    runner = start([serve(cut)], f"{flags} --custom-convert-samples-to-train-data-path plugins.convert")
    assert generate(runner).train_data["loss_masks"] == [[0]] * 3 + [[1]] * 3
    plugins.convert = lambda args, samples: {"tokens": []}
    with pytest.raises(RunError, match="lacks loss_masks"):
        generate(runner, 1)


def test_post_processing_replaces_normalisation_and_a_hook_the_log(start, serve, plugins):
    plugins.reward = lambda args, sample: "anything"
    plugins.process = lambda args, samples: ([1] * 6, torch.arange(6))
    plugins.log = lambda rollout_id, args, samples, extra, seconds: rollout_id == 1
    flags = "--custom-reward-post-process-path plugins.process --custom-rollout-log-function-path plugins.log"
    runner = start([serve()], f"{flags} --reward-clip 4")
    logged, quiet = generate(runner), generate(runner, 1)
    assert (logged.rewards, quiet.metrics["rollout/raw_reward"]) == ([0, 1, 2, 3, 4, 4], 1)
    assert {"perf/tokens_per_gpu_per_sec", "rollout/truncated_ratio"} <= logged.metrics.keys() - quiet.metrics.keys()
    plugins.process = lambda args, samples: ([1] * 6, [1] * 5)
    with pytest.raises(RunError, match=r"plugins\.process must give a finite number for each"):
        generate(runner, 2)


def test_sft_trains_the_assistants_turns_without_engines(start):
    turns = [("user", "a"), ("assistant", "bb"), ("user", "c"), ("assistant", "dd")]
    rows = [{"input": [{"role": role, "content": text} for role, text in turns], "label": 0}]
    flags = """--rollout-function-path slime.rollout.sft_rollout.generate_rollout --n-samples-per-prompt 1
        --debug-train-only --loss-type sft_loss"""
    runner = start([], flags, rows=rows, reward="")
    results = [generate(runner, rollout_id) for rollout_id in range(3)]
    sample = results[0].samples[0]
    trained = [
        token for token, bit in zip(sample.tokens[-sample.response_length :], sample.loss_mask, strict=True) if bit
    ]
    assert GenerateState(None).tokenizer.decode(trained) == "bb<|im_end|>dd<|im_end|>"
    assert (sample.loss_mask[0], results[2].raw_rewards, results[2].warnings) == (1, [0, 0], [])


def test_sft_takes_template_arguments_and_refuses_a_row_before_it_trains(start):
    flags = """--rollout-function-path slime.rollout.sft_rollout.generate_rollout --n-samples-per-prompt 1
        --debug-train-only --loss-type sft_loss --apply-chat-template-kwargs {"tools":[{"name":"tide"}]}"""
    good = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    sample = generate(start([], flags, rows=[{"input": good, "label": 0}], reward="")).samples[0]
    assert "tide" in GenerateState(None).tokenizer.decode(sample.tokens)
    bad = [good[0], good[1] | {"tool_calls": [{"name": "tide"}]}]
    with pytest.raises(UsageError, match="line 2: The chat template leaves out a tool call"):
        start([], flags, rows=[{"input": messages, "label": 0} for messages in (good, bad)], reward="")


@pytest.mark.parametrize("by_plugin", [False, True])
@pytest.mark.parametrize(
    "last, flags, is_cut",
    [("<|im_end|>", "", False), ("7", "", True), ("7", "--rollout-stop-token-ids 55", False)]
    + [("7", f"--rollout-stop {stop}", stop == "8") for stop in "78"],
)
def test_a_response_that_stops_at_its_last_allowed_token_is_whole(
    start, serve, plugins, last, flags, is_cut, by_plugin
):
    async def at_limit(body):
        [token] = GenerateState(None).tokenizer.encode(last)
        return {"finish_reason": {"type": "length"}, "output_token_logprobs": [[-1.0, token, None]]}

    async def own(args, sample, sampling_params):
        sample.tokens, sample.response = [1, *GenerateState(args).tokenizer.encode(last)], last
        sample.response_length, sample.status = 1, sample.Status.TRUNCATED
        return sample

    plugins.own = own
    flags += " --custom-generate-function-path plugins.own" if by_plugin else ""
    result = generate(start([serve(at_limit)], f"{flags} --mask-truncated --rollout-max-response-len 1"))
    assert {sample.remove_sample for sample in result.samples} == {is_cut}


def test_a_teacher_scores_the_responses(start, engine_url, serve, tiny_model):
    module = "slime.rollout.on_policy_distillation"
    flags = f"--use-opd --opd-type sglang --custom-reward-post-process-path {module}.post_process_rewards"
    options = {"reward": f"--custom-rm-path {module}.reward_func"}
    runner, scores = (
        start([engine_url], f"{flags} --rm-url {engine_url}/generate --rollout-temperature 0.5", **options),
        [],
    )
    result = runner.generate(0, lambda sample: scores.append(tensorize(sample)["teacher_log_probs"]))
    model = AutoModelForCausalLM.from_pretrained(tiny_model, dtype=torch.float32)
    for sample, found in zip(result.samples, scores, strict=True):
        tokens = torch.tensor(sample.tokens)
        expected = model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])
        assert found == pytest.approx(expected[-sample.response_length :, 0].tolist(), abs=1e-4)
    assert result.rewards == [0] * 6
    with pytest.raises(RunError, match="lacks the log-probs"):
        generate(start([serve()], f"{flags} --rm-url {serve()}/generate", **options))


def test_a_stop_string_ends_a_response_and_stays_in_it(start, engine_url):
    flags = "--rollout-max-response-len 40"
    free = generate(start([engine_url], flags)).samples[0]
    stop = next(character for character in free.response if character.isascii() and character.isalpha())
    stopped = generate(start([engine_url], f"{flags} --rollout-stop {stop}")).samples[0]
    assert stopped.response == free.response[: free.response.index(stop) + 1]
    assert stopped.status is Sample.Status.COMPLETED and stopped.tokens == free.tokens[: len(stopped.tokens)]
