"""The state that all generation in a process shares. Plugins get only `args`, so they find it as a singleton."""

import asyncio
import contextlib
import functools
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from slime.config.section import section_of
from slime.config.sections import DataConfig
from slime.core.errors import RunError
from slime.core.sample import Sample
from slime.data.chat_template import ChatTemplate
from slime.data.prompts import PromptSet
from slime.data.tokenizer import encode_prompts, end_token_ids, load_processor, load_tokenizer
from slime.engines.spec import EngineAddress
from slime.rollout.agents import Agents
from slime.rollout.engines import Engine, EnginePool, point_at
from slime.rollout.event_loop import cancel_tasks
from slime.rollout.groups import Round
from slime.rollout.sample_errors import SampleErrors, in_background
from slime.rollout.sampling import sampling_params
from slime.rollout.singleton import SingletonMeta

if TYPE_CHECKING:
    from slime.rollout.images import RolloutImages
    from slime.rollout.producer import Producer

_POLL_SECONDS, _POLLS_PER_ABORT = 0.01, 25


class GenerateState(metaclass=SingletonMeta):
    """Shared generation state. Plugins use `tokenizer`, `processor`, `sampling_params`, `semaphore` and `aborted`."""

    def __init__(self, args: Namespace, model_dir: Path | None = None, context_length: int = sys.maxsize) -> None:
        self.args, self._model = args, model_dir or args.hf_checkpoint
        self.context_length = min(context_length, args.rollout_max_context_len or context_length)
        self.sampling_params = sampling_params(args, self.context_length)
        self.semaphore = asyncio.Semaphore(args.sglang_server_concurrency)
        self.aborted = False
        self.round = Round()
        self.report: Callable[[list[Sample]], None] = lambda samples: None  # of progress, with what is final by now
        self.eval_prompts: dict[str, PromptSet] = {}
        self.engines: EnginePool | None = None
        self.producer: Producer | None = None  # of a continuous rollout
        self.agents = Agents(self)
        self._busy: dict[object, asyncio.Task[Any]] = {}
        self._in_background: dict[object, asyncio.Task[Any]] = {}
        self._encode = functools.lru_cache(maxsize=256)(self._encode_anew)  # a group's samples come together

    @classmethod
    def fresh(cls, args: Namespace, model_dir: Path, context_length: int) -> "GenerateState":
        cls._instances.pop(cls, None)
        return cls(args, model_dir, context_length)

    def activate(self) -> None:
        """Make this instance the singleton that plugins find. A process may have had several runners."""
        GenerateState._instances[GenerateState] = self

    @functools.cached_property
    def tokenizer(self) -> Any:
        is_local = isinstance(self._model, Path)
        return load_tokenizer(self._model, local_files_only=is_local, trust_remote_code=self.args.trust_remote_code)

    @functools.cached_property
    def processor(self) -> Any:
        return load_processor(self._model, trust_remote_code=self.args.trust_remote_code)

    @functools.cached_property
    def images(self) -> "RolloutImages | None":
        """What prepares the samples' images, in a run that reads them."""
        if getattr(self.args, "multimodal_keys", None) is None:
            return None
        from slime.rollout.images import RolloutImages

        return RolloutImages(Path(self._model), self.tokenizer, section_of(DataConfig, self.args), self.args.bf16)

    @functools.cached_property
    def errors(self) -> SampleErrors:
        return SampleErrors(self.args, on_failure=lambda: self.report([]))

    @property
    def pool(self) -> EnginePool:
        if self.engines is None:
            raise RunError("The rollout has no engines. Leave --debug-train-only out, or generate nothing.")
        return self.engines

    @property
    def busy_tasks(self) -> list[asyncio.Task[Any]]:
        return [*self._busy.values(), *self._in_background.values()]

    def connect(self, engines: list[EngineAddress], router: str | None, proxies: Sequence[str] = ()) -> None:
        if proxies and self.engines:  # their addresses outlast a replaced engine, and groups are booked with them
            self.engines.addresses = engines
        elif engines:
            concurrency = self.args.sglang_server_concurrency
            self.engines = EnginePool(engines, router, concurrency, proxies)
            self.semaphore = asyncio.Semaphore(concurrency * len(engines))
            point_at(self.args, proxies[0] if proxies else router or engines[0].url)

    def prompt_ids(self, sample: Sample, only_to_measure: bool = False) -> list[int]:
        ids = self._text_ids(sample, only_to_measure)
        # A plugin may write the placeholders itself, and a prompt that is only measured may then lack them.
        if not self.images or (only_to_measure and self.images.tokens.pad not in ids):
            return ids
        return self.images.expanded(sample, ids)

    def _text_ids(self, sample: Sample, only_to_measure: bool) -> list[int]:
        if isinstance(sample.prompt, str):
            return list(self._encode(sample.prompt))
        template = ChatTemplate(self.tokenizer, sample.apply_chat_template_kwargs)
        render = template.rough_prompt if only_to_measure else template.prompt
        return list(self._encode(render(sample.prompt, sample.metadata.get("tools"))))

    async def engine_inputs(self, sample: Sample) -> dict[str, Any]:
        """Return `input_ids` and any `image_data` for a request that continues `sample.tokens`."""
        if not self.images:
            return {"input_ids": sample.tokens}
        inputs = await self.images.request_inputs(sample)
        count, ids = len(inputs.get("image_data", ())), inputs["input_ids"]
        if count and self.args.rollout_engine == "sglang" and sum(map(ids.count, self.images.reserved_ids)) > count:
            raise RunError(
                f"Sample {sample.index} has <|image_pad|> or <|video_pad|> among its text, which SGLang would take for "
                "an image. End the episode when the model samples one."
            )
        return inputs

    async def send(
        self, args: Namespace, engine: Engine, sample: Sample, params: dict[str, Any], streams: bool = False
    ) -> str | None:
        """Have an engine continue a sample, with its images. Return the engine's message if it aborted."""
        inputs = await self.engine_inputs(sample)
        if self.images and "image_data" in inputs:
            stops = self.images.reserved_ids.union(params.get("stop_token_ids") or ())
            params = params | {"stop_token_ids": sorted(stops)}
        return await engine.generate(sample, params, args.use_rollout_routing_replay, streams, inputs)

    def complete_if_stopped(self, sample: Sample, sampling_params: dict[str, Any]) -> None:
        """Mark a response as complete if its last allowed token stops it. Engines test the length first."""
        if sample.status is not Sample.Status.TRUNCATED or not sample.response_length:
            return
        last, stops = sample.tokens[-1], sampling_params.get("stop") or []
        is_end = last in self._end_ids or last in (sampling_params.get("stop_token_ids") or ())
        is_stopped = is_end and not sampling_params.get("ignore_eos")
        for stop in [stops] if isinstance(stops, str) else stops:
            reach = len(stop) + len(self.tokenizer.decode([last])) - 1  # it must end within the last token
            is_stopped = is_stopped or stop in sample.response[-reach:]
        if is_stopped:
            sample.status = Sample.Status.COMPLETED

    @functools.cached_property
    def _end_ids(self) -> set[int]:
        return end_token_ids(self.tokenizer)

    @contextlib.contextmanager
    def at_work(self) -> Iterator[None]:
        task, key = asyncio.current_task(), object()
        assert task
        busy = self._in_background if in_background.get() else self._busy
        busy[key] = task
        try:
            yield
        finally:
            del busy[key]

    async def abort(self) -> None:
        """Abort all requests, and wait until each sample is back with what it has.

        The deadline is that of the round.
        """
        if self.producer and self.producer.has_begun:  # an abort would hit its requests too
            return await self.cancel()
        self.aborted, polls = True, 0
        while self._busy:
            if polls % _POLLS_PER_ABORT == 0:  # again and again, since a request may have been on its way
                await self.pool.abort_requests()
            polls += 1
            await asyncio.sleep(_POLL_SECONDS)

    async def cancel(self) -> None:
        await cancel_tasks(set(self._busy.values()))

    def _encode_anew(self, text: str) -> list[int]:
        return encode_prompts(self.tokenizer, [text])[0]
