"""Produces each round's samples, from the rollout function or from dumps, and runs the evaluations."""

import reprlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from slime.algorithms.rewards import clip_rewards, normalize_rewards
from slime.config import Config
from slime.core.batch import Batch
from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.engines.router_bypass import note_engines
from slime.engines.spec import EngineAddress
from slime.rollout import metrics
from slime.rollout.checks import dump_path
from slime.rollout.dumps import save_dump
from slime.rollout.eval_sets import TEACHER_REWARD, eval_datasets
from slime.rollout.groups import flatten
from slime.rollout.hooks import Hook, is_built_in
from slime.rollout.rm_hub import flat_reward_hint, take_grader_failures
from slime.rollout.sample_errors import survivors, with_stand_ins
from slime.rollout.sources import CursorFiles, LiveSource, ReplaySource, SampleSource
from slime.rollout.state import GenerateState
from slime.rollout.validation import finite, finite_list, reward_value

# The hooks that get samples after those have their rewards, and so may change them.
_LATE_HOOKS = (
    "rollout_sample_filter_path",
    "rollout_all_samples_process_path",
    "custom_reward_post_process_path",
    "custom_rollout_log_function_path",
    "custom_convert_samples_to_train_data_path",
)
_CONVERTED = ("tokens", "loss_masks", "response_lengths", "rewards", "rollout_ids", "rollout_mask_sums")


@dataclass(frozen=True)
class RolloutResult:
    samples: list[Sample]  # with a masked stand-in for each that was dropped
    raw_rewards: list[float]
    rewards: list[float]  # as they are trained on
    metrics: dict[str, float]
    warnings: list[str]
    train_data: Batch | None  # if a plugin converts the samples


class RolloutRunner:
    """Runs the rollout of one round after another.

    `context_length` is the most tokens, of prompt and response together, that an engine accepts. A replay reads no
    prompts, so `prompt_count` and `longest_prompt` are 0. `load` may add `notices`.
    """

    def __init__(self, config: Config, model_dir: Path, context_length: int) -> None:
        self._config, self._args = config, config.flat()
        vars(self._args).setdefault("eval_datasets", eval_datasets(self._args))
        self._state = state = GenerateState.fresh(self._args, model_dir, context_length)
        self._images = state.images  # now, so that a fault in the processor's files shows at once
        replay = config.rollout.load_debug_rollout_data
        self._source: SampleSource = ReplaySource(replay, state) if replay else LiveSource(config, state)
        self.prompt_count, self.longest_prompt = self._source.prompt_count, self._source.longest_prompt
        self.longest_eval_sample, self.notices = self._source.longest_eval_sample, self._source.notices
        self.prompt_bytes = self._source.prompt_bytes
        algorithm = config.algorithm
        is_taught = (
            algorithm.loss_type == "sft_loss" or algorithm.use_opd or self._args.custom_rm_path == TEACHER_REWARD
        )
        self._watch = None if is_taught else metrics.FlatRewardWatch(flat_reward_hint(config.reward))
        if folder := config.rollout.dump_details:
            state.tokenizer.save_pretrained(Path(folder).expanduser() / "tokenizer")

    def connect(self, engines: list[EngineAddress], router: str | None = None, host: str = "127.0.0.1") -> None:
        """Send requests to these engines from now on, through `router` if they have one. A gateway binds to `host`."""
        if router:
            note_engines(router, [engine.url for engine in engines])
        if self._source.continuous:
            self._source.continuous.connect(engines, router, host)
        else:
            self._state.connect(engines, router)

    def name_models(self, policy: str, frozen_urls: dict[str, str]) -> None:
        """Tell plugins where each model of --sglang-config is served. Call it after `connect`."""
        frozen = {name: (urlsplit(url).hostname, urlsplit(url).port) for name, url in frozen_urls.items()}
        self._args.sglang_model_routers = {
            policy: (self._args.sglang_router_ip, self._args.sglang_router_port)
        } | frozen

    def pause(self) -> None:
        """Take a continuous rollout's requests out of the engines, and hold them until `resume`."""
        assert self._source.continuous
        self._source.continuous.pause()

    def resume(self, weight_version: int) -> None:
        """Let a continuous rollout go on, now that the engines have the weights of that version."""
        assert self._source.continuous
        self._source.continuous.resume(weight_version)

    @property
    def queue_bytes(self) -> int:
        return self._source.continuous.most_bytes if self._source.continuous else 0

    def generate(self, rollout_id: int, on_sample: Callable[[Sample], None]) -> RolloutResult:
        """Generate and score a round.

        Calls `on_sample`, on this thread, with each sample as soon as its tokens and masks are final. It may also get
        samples that the round then leaves out. It gets none if a plugin converts the samples.
        """
        args, began, is_early = self._args, time.perf_counter(), self._are_final_when_scored()
        given: dict[int, Sample] = {}  # which keeps their ids from being reused

        def give(sample: Sample) -> None:
            if id(sample) not in given:
                given[id(sample)] = sample
                on_sample(sample)

        collected, extra = self._source.collect(rollout_id, give if is_early else lambda sample: None)
        seconds = time.perf_counter() - began
        if self._source.continuous:  # which has also generated between the rounds
            seconds = max(seconds, extra["perf/engine_busy_time"])
        samples = survivors(collected)
        if self._images:
            self._images.add_train_inputs(samples)
        failures, warnings = self._grader_failures(len(samples))
        warnings += self._dump(str(rollout_id), rollout_id, collected)
        self._state.errors.check_share(collected, f"round {rollout_id}")
        errors, error_warnings = self._state.errors.take_report(evaluation=False)
        warnings += error_warnings
        raw, rewards = self._rewards(samples)
        warnings += self._watch.warnings(samples, raw) if self._watch else []
        logged = metrics.batch_metrics(samples, raw, rewards) | {"rollout/grader_errors": failures} | errors
        if args.prompt_options:
            logged |= metrics.source_metrics([source["name"] for source in args.prompt_options], samples, raw, rewards)
        hook = Hook.of(args, "custom_rollout_log_function_path")
        if not (hook and hook.call(rollout_id, args, samples, extra, seconds)):
            logged |= metrics.round_metrics(args, rollout_id, samples, raw, seconds) | _numbers(extra, warnings)
        if (largest := args.speculative_max_batch_size) and self._state.engines:
            logged |= metrics.drafting_metrics(samples, self._state.engines.take_share_in_batches(largest))
        if args.mask_truncated:
            for sample in samples:
                sample.remove_sample = sample.remove_sample or sample.status is Sample.Status.TRUNCATED
        if samples is not collected:
            samples, raw, rewards = with_stand_ins(collected, raw, rewards)
        train_data = self._converted(samples)
        if train_data is None:
            for sample in samples:
                give(sample)
        return RolloutResult(samples, raw, rewards, logged, warnings, train_data)

    def evaluate(self, rollout_id: int) -> tuple[dict[str, float], list[str]]:
        """Run the evaluation sets, and return metrics and warnings."""
        args, output = self._args, self._source.evaluate(rollout_id)
        samples = [sample for entry in output.data.values() for sample in flatten(entry.get("samples") or [])]
        failures, warnings = self._grader_failures(sum(len(entry["rewards"]) for entry in output.data.values()))
        warnings += self._dump(f"eval_{rollout_id}", rollout_id, samples)
        errors, error_warnings = self._state.errors.take_report(evaluation=True)
        warnings += error_warnings
        hook = Hook.of(args, "custom_eval_rollout_log_function_path")
        if hook and hook.call(rollout_id, args, output.data, output.metrics):
            return {}, warnings
        logged = _numbers(output.metrics or {}, warnings) | ({"eval/grader_errors": failures} if failures else {})
        logged |= errors if error_warnings else {}
        for name, entry in output.data.items():
            logged |= metrics.eval_metrics(args, name, entry)
        return logged, warnings

    @property
    def decode(self) -> Callable[[list[int]], str] | None:
        """The tokenizer's `decode`, if the run has loaded one. A replay or a plugin's rollout may need none."""
        return self._state.tokenizer.decode if "tokenizer" in vars(self._state) else None

    def interrupt(self) -> None:
        """Make `generate` or `evaluate` raise, from another thread. A repeated round keeps its finished groups."""
        self._source.interrupt()

    def save(self, rollout_id: int) -> list[str]:
        """Write the data cursor as it was after that round, under --save. Return warnings."""
        return self._source.save(rollout_id)

    def cursor_files(self, rollout_id: int) -> CursorFiles | None:
        """Return what `save` would write, or None if the data source has a `save` of its own."""
        return self._source.cursor_files(rollout_id)

    def load(self, rollout_id: int) -> None:
        """Resume after that round, from the data cursor under --load."""
        self._source.load(rollout_id)

    def close(self) -> None:
        self._source.close()

    def _are_final_when_scored(self) -> bool:
        args = self._args
        if self._source.continuous:  # a sample that is scored now may be for a later round
            return False
        paths = filter(None, (args.rollout_function_path, args.dynamic_sampling_filter_path))
        return all(map(is_built_in, paths)) and not any(getattr(args, name) for name in _LATE_HOOKS)

    def _rewards(self, samples: list[Sample]) -> tuple[list[float], list[float]]:
        algorithm = self._config.algorithm
        if hook := Hook.of(self._args, "custom_reward_post_process_path"):
            result = hook.call(self._args, samples)
            if not isinstance(result, tuple | list) or len(result) != 2:
                raise RunError(f"{hook.name} must return (raw_rewards, rewards), not {reprlib.repr(result)}.")
            raw, rewards = (finite_list(values, hook.name, len(samples)) for values in result)
            return raw, clip_rewards(rewards, algorithm)
        raw = [reward_value(sample, sample.source_args(self._args).reward_key, "The reward") for sample in samples]
        groups, trajectories = [item.group_index for item in samples], [item.rollout_id for item in samples]
        return raw, normalize_rewards(raw, groups, algorithm, trajectories)

    def _converted(self, samples: list[Sample]) -> Batch | None:
        if not (hook := Hook.of(self._args, "custom_convert_samples_to_train_data_path")):
            return None
        for sample in samples:
            if sample.remove_sample:  # which the plugin need not know of
                sample.loss_mask = [0] * sample.response_length
        data = hook.call(self._args, samples)
        if missing := [name for name in _CONVERTED if not isinstance(data, dict) or name not in data]:
            raise RunError(f"{hook.name} must return a dict of columns, and it lacks {', '.join(missing)}.")
        return data

    def _dump(self, label: str, rollout_id: int, samples: list[Sample]) -> list[str]:
        template = self._config.rollout.save_debug_rollout_data
        return save_dump(dump_path(template, label), rollout_id, samples) if template else []

    @staticmethod
    def _grader_failures(count: int) -> tuple[int, list[str]]:
        if not (failures := take_grader_failures()):
            return 0, []
        share = f"{len(failures)} of {max(count, len(failures))}"
        return len(failures), [f"The grader failed on {share} samples, which count as wrong. The first: {failures[0]}"]


def _numbers(values: dict[str, Any], warnings: list[str]) -> dict[str, float]:
    numbers = {str(key): number for key, value in values.items() if (number := finite(value)) is not None}
    if others := [str(key) for key in values if str(key) not in numbers]:
        warnings.append(f"These metrics of the rollout function are not logged, being no numbers: {', '.join(others)}.")
    return numbers
