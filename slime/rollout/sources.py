"""The two sources of scored samples: live generation, and replay from dumps."""

import contextlib
from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

from slime.config import Config
from slime.config.cadence import Cadence
from slime.config.mix import source_args
from slime.core.errors import RunError, UsageError
from slime.core.sample import Sample
from slime.data.prompt_size import prompt_set_bytes, rows_bytes
from slime.data.versioned_files import capturing_files
from slime.rollout.base_types import RolloutFnEvalOutput
from slime.rollout.checks import check_eval_rows, check_rows, dump_path
from slime.rollout.continuous import ContinuousRollout
from slime.rollout.data_source import RolloutDataSource
from slime.rollout.dumps import load_dump
from slime.rollout.eval_sets import eval_sets
from slime.rollout.evaluation import eval_prompts
from slime.rollout.event_loop import cancel_tasks, run, shared_loop
from slime.rollout.groups import Round, flatten, independent_copy
from slime.rollout.hooks import EVAL_FLAG, ROLLOUT_FLAG, SOURCE_FLAG, Hook, is_built_in
from slime.rollout.notices import flag_notices, prompt_notices
from slime.rollout.queue_file import load_queue, save_queue
from slime.rollout.rm_hub import close_graders, warm_graders
from slime.rollout.routing import complete_routing
from slime.rollout.sample_errors import survivors
from slime.rollout.state import GenerateState
from slime.rollout.validation import check_groups, check_reward_of, trajectory_of
from slime.rollout.watchdog import RolloutWatchdog

# A round's samples, and the rollout function's own metrics.
Collected = tuple[list[Sample], dict[str, Any]]
# The contents of files by their paths, and warnings.
CursorFiles = tuple[dict[Path, bytes], list[str]]

_CLOSING_SECONDS = 5


class LiveSource:
    """Collects samples from the rollout function and its data source. A failed round may be collected again."""

    def __init__(self, config: Config, state: GenerateState) -> None:
        self._config, self._state, self._args = config, state, state.args
        self._hook = Hook(SOURCE_FLAG, self._args.data_source_path)
        self._data = data = self._hook.call(self._args)
        # Only ours can go back to the start of a round. A subclass may have skipped its constructor.
        self._ours = data if isinstance(data, RolloutDataSource) and hasattr(data, "prefetches") else None
        self._watchdog = RolloutWatchdog(state, data)
        self._round: Round | None = None
        self._saved_early: deque[int] = deque(maxlen=2)
        with self._hook.blamed():
            self.prompt_count = len(data)
        self.longest_prompt, self.longest_eval_sample = config.data.rollout_max_prompt_len or 0, 0
        self.notices = self._take_remarks()
        if self._ours:
            self._ours.prefetches = config.is_async
        if sets := self._ours and self._ours.prompt_sets:
            for args, prompts in sets:
                check_rows(prompts.raw_rows, args)
            self.longest_prompt = max(prompts.longest for _, prompts in sets)
            self.prompt_bytes = sum(rows_bytes(prompts.raw_rows) for _, prompts in sets)
        else:  # a data source of the user's is taken to hold what --prompt-data names
            self.prompt_bytes = prompt_set_bytes(config) or 0
        self.notices += prompt_notices(config, self.prompt_count, self.longest_prompt, state.context_length)
        self.notices += flag_notices(config)
        if config.evaluates:
            self._load_eval_sets()
        try:
            evaluated = eval_sets(self._args) if config.evaluates else []
            sources = list(source_args(self._args).values()) or [self._args]
            for args in [*sources, *(chosen.args for chosen in evaluated)]:
                if args.agent_function_path:
                    state.agents.start(args)
            for args in sources:
                run(warm_graders(args))  # which has a deadline
        except BaseException:
            state.agents.close()
            close_graders()
            raise
        self.continuous: ContinuousRollout | None = None
        if config.is_continuous:
            round_count = Cadence(config, 0, self.prompt_count).rounds.stop
            self.continuous = ContinuousRollout(state, data, round_count)

    def collect(self, rollout_id: int, on_sample: Callable[[Sample], None]) -> Collected:
        hook = Hook(ROLLOUT_FLAG, self._args.rollout_function_path)
        output = self._watchdog.call(hook, lambda: self._begin(rollout_id), False, on_sample)
        groups = getattr(output, "samples", output)
        if isinstance(groups, list):
            groups = [[group] if isinstance(group, Sample) else group for group in groups]
        check_groups(groups, hook.name)
        assert self._round
        for group in groups:
            self._round.fill_ids(group)
            for member in survivors(group):
                trajectory_of(member, flatten(member)[0], hook.name, may_be_aborted=False)
        samples = flatten(groups)
        for sample in survivors(samples):
            check_reward_of(sample, self._args, hook.name)
            if self._args.use_rollout_routing_replay:
                complete_routing(sample, self._args)
        if not self._config.is_async:  # no save will want them
            self._round.whole = {}
        return samples, (output.metrics or {}) | (self.continuous.take_metrics() if self.continuous else {})

    def evaluate(self, rollout_id: int) -> RolloutFnEvalOutput:
        hook = Hook(EVAL_FLAG, self._args.eval_function_path)
        output = self._watchdog.call(hook, lambda: Round(rollout_id), True, lambda sample: None)
        data = getattr(output, "data", None)
        if not isinstance(data, dict) or not all(
            isinstance(item, dict) and "rewards" in item for item in data.values()
        ):
            raise RunError(f'With evaluation=True, {hook.name} must return {{name: {{"rewards": [...]}}}}.')
        return output

    def interrupt(self) -> None:
        self._watchdog.interrupt()

    def save(self, rollout_id: int) -> list[str]:
        if rollout_id in self._saved_early or not self._config.checkpoint.save:
            return []
        with contextlib.ExitStack() as stack:
            queue = stack.enter_context(self.continuous.saving(rollout_id)) if self.continuous else []
            warnings = save_queue(self._config.checkpoint.save, rollout_id, queue)
            if self._ours and self._is_producing():
                self._ours.forget_rounds()  # what later rounds have taken is in the queue
            with self._hook.blamed():
                self._data.save(rollout_id)
        if not (self._ours or self._is_producing()) and self._round and self._round.rollout_id > rollout_id:
            return [f"{self._hook.name} is saved after the next round took its prompts. A resumed run skips those."]
        return warnings + self._take_remarks()

    def cursor_files(self, rollout_id: int) -> CursorFiles | None:
        if not self._ours or type(self._ours).save is not RolloutDataSource.save:
            return None
        with capturing_files() as files:
            warnings = self.save(rollout_id)
        return files, warnings

    def load(self, rollout_id: int) -> None:
        self._state.activate()
        with self._hook.blamed():
            self._data.load(rollout_id)
        self.notices += self._take_remarks()
        if self._config.checkpoint.load:
            self._load_queue(self._config.checkpoint.load, rollout_id)

    def close(self) -> None:
        with contextlib.suppress(TimeoutError):  # a plugin blocks the loop
            shared_loop().submit(cancel_tasks()).result(_CLOSING_SECONDS)
        self._state.agents.close()
        if self.continuous:
            self.continuous.close()
        close_graders()

    def _is_producing(self) -> bool:
        """Return whether the producer takes the prompts. A rollout function of the user's may never start it."""
        return bool(self.continuous and self.continuous.producer.has_begun)

    def _load_queue(self, folder: str, rollout_id: int) -> None:
        """Give the queue of a continuous rollout's checkpoint to the producer, or its prompts back to the source."""
        if not (entries := load_queue(folder, rollout_id)):
            return
        size = self._args.n_samples_per_prompt
        if self._ours and (self._ours.has_moved_on or any(len(entry.prompts) != size for entry in entries)):
            self.notices.append(
                f"{len(entries)} queued groups of the checkpoint do not suit this run, and are left out."
            )
        elif self.continuous:
            self.continuous.producer.restore(entries)
        elif type(self._data).add_samples is RolloutDataSource.add_samples:
            raise UsageError(
                f"The checkpoint has {len(entries)} queued groups, which {self._hook.name} has no buffer for. "
                "Resume with --max-staleness; 0 makes the rounds synchronous."
            )
        else:
            with self._hook.blamed():
                self._data.add_samples([entry.prompts for entry in entries])
            if self._ours:
                self._ours.forget_rounds()

    def _begin(self, rollout_id: int) -> Round:
        if self.continuous:
            self.continuous.begin_round()
        if self._is_producing():  # which never goes back
            self._round = Round(rollout_id)
        elif self._ours:
            self._round = self._ours.begin_round(rollout_id)
        elif self._round and self._round.rollout_id == rollout_id:
            self._round.again = independent_copy(self._round.taken)
        else:
            # The save of the round before comes only after this one has taken its prompts.
            is_due = Cadence(self._config, 0, self.prompt_count).saves_after
            if self._config.is_async and self._round and is_due(rollout_id - 1):
                self.save(rollout_id - 1)
                self._saved_early.append(rollout_id - 1)
            self._round = Round(rollout_id, taken=[])
        return self._round

    def _load_eval_sets(self) -> None:
        state, is_ours = self._state, is_built_in(self._args.eval_function_path)
        for chosen in eval_sets(self._args):
            try:
                prompts = eval_prompts(state, chosen)
            except UsageError as error:
                if is_ours:
                    raise UsageError(f"Evaluation set {chosen.name}: {error}") from None
                self.notices.append(f"Set {chosen.name} is left to {EVAL_FLAG}, and the plan omits it: {error}")
                continue
            if is_ours:
                check_eval_rows(prompts.raw_rows, chosen)
            self.notices += [f"Evaluation set {chosen.name}: {notice}" for notice in prompts.notices]
            if is_ours and chosen.args.custom_rm_path and "rm_type" in chosen.metadata:
                self.notices.append(
                    f"{chosen.args.custom_rm_path} scores the set {chosen.name}, and finds its rm_type in the "
                    "metadata. For the built-in reward, give the set `custom_rm_path: null`."
                )
            longest = prompts.longest + (chosen.args.rollout_max_response_len or state.context_length)
            longest = state.context_length if chosen.args.agent_function_path else longest
            self.longest_prompt = max(self.longest_prompt, prompts.longest)
            self.longest_eval_sample = max(self.longest_eval_sample, min(longest, state.context_length))

    def _take_remarks(self) -> list[str]:
        if not self._ours:
            return []
        remarks, self._ours.remarks = self._ours.remarks, []
        return remarks


class ReplaySource:
    """Reads samples from dumps. It has no engines, no cursor and nothing to close."""

    prompt_count = prompt_bytes = longest_prompt = longest_eval_sample = 0
    continuous = None

    def __init__(self, template: str, state: GenerateState) -> None:
        self._template, self._args = template, state.args
        self.notices = [f"Samples and rewards come from {template}. Flags for prompts, sampling and rewards are idle."]

    def interrupt(self) -> None:
        pass

    def collect(self, rollout_id: int, on_sample: Callable[[Sample], None]) -> Collected:
        path = dump_path(self._template, rollout_id)
        samples = load_dump(path)
        for sample in survivors(samples):
            check_reward_of(sample, self._args, f"The reward in {path}")
        return samples, {}

    def evaluate(self, rollout_id: int) -> RolloutFnEvalOutput:
        raise RunError("A replay has no engines to evaluate with.")

    def save(self, rollout_id: int) -> list[str]:
        return []

    def cursor_files(self, rollout_id: int) -> CursorFiles | None:
        return {}, []

    def load(self, rollout_id: int) -> None:
        pass

    def close(self) -> None:
        pass


SampleSource = LiveSource | ReplaySource
