"""SGLang's HTTP routes, as far as RL needs them, with SGLang's replies."""

import asyncio
import contextlib
import hashlib
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from typing import Any, get_args

from aiohttp import web
from pydantic import ValidationError

from slime import __version__
from slime.data.image_batches import Image
from slime.engines.access import LARGEST_BODY, rejection
from slime.engines.client import WEIGHT_LOADERS, contact_in
from slime.engines.embedded import messages
from slime.engines.embedded.engine import Engine
from slime.engines.embedded.followers import Followers
from slime.engines.embedded.generation import Generation
from slime.engines.embedded.messages import Message, Refusal, error_response
from slime.engines.embedded.scheduler import Scheduler

_ROLES = {loader: role for role, loader in WEIGHT_LOADERS.items()}
_CHARACTERS_PER_TOKEN = 32  # far above any real text; tokenizing a huge one would stall all requests
_ALL_TAGS = get_args(messages.Tag)

Chunks = AsyncGenerator[dict[str, Any], None]
# Gets the parsed body. Returns JSON, plain text, or the chunks of a stream.
Handler = Callable[[Any], Awaitable[dict[str, Any] | str | Chunks | None]]


class Routes:
    def __init__(self, engine: Engine, scheduler: Scheduler, settings: dict[str, Any]) -> None:
        self._engine, self._scheduler, self._settings = engine, scheduler, settings

    def application(self, admin_key: str | None, followers: Followers | None = None) -> web.Application:
        routes: dict[str, tuple[type[Message], Handler]] = {
            "generate": (messages.Generate, self._generate),
            "health": (Message, self._health),
            "health_generate": (Message, self._health_generate),
            "model_info": (Message, self._model_info),
            "server_info": (Message, self._server_info),
            "flush_cache": (Message, self._flush_cache),
            "abort_request": (messages.Abort, self._abort),
            "pause_generation": (messages.Pause, self._pause),
            "continue_generation": (Message, self._continue),
            "release_memory_occupation": (messages.Occupation, self._release),
            "resume_memory_occupation": (messages.Occupation, self._resume),
            "weights_checker": (messages.CheckWeights, self._check_weights),
            "update_weights_from_tensor": (messages.UpdateWeights, self._update_weights),
            "update_weight_version": (messages.UpdateVersion, self._update_version),
        }

        async def serve(request: web.Request) -> web.StreamResponse:
            if found := rejection(request.path, request.headers, admin_key):
                return error_response(*found)
            name = request.match_info["name"]
            if followers and (name in routes or name == "join"):
                return await followers.serve(name, request, lambda: _answer(request, *routes[name]))
            if name not in routes:
                return error_response(404, f"The embedded engine has no route /{name}.")
            return await _answer(request, *routes[name])

        application = web.Application(client_max_size=LARGEST_BODY)
        application.add_routes([web.get("/{name:.*}", serve), web.post("/{name:.*}", serve)])
        return application

    async def _generate(self, body: messages.Generate) -> dict[str, Any] | Chunks:
        engine = self._engine
        if len(body.text or "") > (limit := _CHARACTERS_PER_TOKEN * engine.batcher.longest):
            raise Refusal(f"The text has more than {limit} characters, which is the limit. Shorten it.")
        images: tuple[Image, ...] = ()
        if body.image_data:
            if not engine.images:
                raise Refusal("image_data: this engine reads only text. Train with --multimodal-keys.")
            texts = [body.image_data] if isinstance(body.image_data, str) else body.image_data
            images = await asyncio.to_thread(engine.images.read, texts)
        spec, ids = engine.policy.spec, engine.images.tokens if engine.images else None
        generation = Generation(body, engine.tokenizer, spec.vocab_size, engine.batcher.longest, images, ids)
        if body.stream:
            return self._scheduler.stream(generation)
        await self._scheduler.generate(generation)
        return generation.reply()

    async def _health(self, _: Message) -> str:
        return ""

    async def _health_generate(self, _: Message) -> str:
        one_token = messages.SamplingParams(max_new_tokens=1)
        await self._generate(messages.Generate(input_ids=[0], sampling_params=one_token))
        return ""

    async def _model_info(self, _: Message) -> dict[str, Any]:
        paths = dict.fromkeys(["model_path", "tokenizer_path"], self._settings["model_path"])
        return paths | {"is_generation": True, "weight_version": self._engine.weight_version}

    async def _server_info(self, _: Message) -> dict[str, Any]:
        tokens = self._settings["max_total_tokens"]
        return self._settings | {"max_total_num_tokens": tokens, "version": f"slime-embedded-{__version__}"}

    async def _flush_cache(self, _: Message) -> str:
        self._refuse_if_busy()
        return "Cache flushed.\n"  # a prompt leaves the cache with its last request

    async def _abort(self, body: messages.Abort) -> str:
        self._scheduler.abort(lambda generation: body.abort_all or generation.rid == body.rid)
        return ""

    async def _pause(self, _: messages.Pause) -> dict[str, Any]:
        await self._scheduler.pause()
        return {"message": "Paused.", "status": "ok"}

    async def _continue(self, _: Message) -> dict[str, Any]:
        self._scheduler.unpause()
        return {"message": "Continued.", "status": "ok"}

    async def _release(self, body: messages.Occupation) -> None:
        self._refuse_if_busy()
        await self._scheduler.when_idle(self._engine.release, body.tags or _ALL_TAGS)

    async def _resume(self, body: messages.Occupation) -> None:
        await self._scheduler.when_idle(self._engine.resume, body.tags or _ALL_TAGS)

    async def _check_weights(self, _: messages.CheckWeights) -> dict[str, Any]:
        checksums = await self._scheduler.when_idle(self._engine.checksums)
        total = hashlib.sha256(json.dumps(checksums, sort_keys=True).encode()).hexdigest()
        ranks = [{"checksums": checksums, "per_gpu_checksum": total}]
        return {"success": True, "message": "Success.", "ranks": ranks, "per_engine_checksum": total}

    async def _update_weights(self, body: messages.UpdateWeights) -> dict[str, Any]:
        if body.load_format not in _ROLES:
            raise Refusal("The embedded engine unpickles nothing. Use WeightSender, which uses its worker RPC.")
        try:
            contact = contact_in(body.serialized_named_tensors[self._engine.rank])
        except (IndexError, ValueError):
            raise Refusal("serialized_named_tensors must have a base64 pickle for each rank.") from None
        await self._scheduler.when_idle(self._engine.serve_rpc, _ROLES[body.load_format], contact)
        return {"success": True, "message": "Success."}

    async def _update_version(self, body: messages.UpdateVersion) -> dict[str, Any]:
        self._scheduler.abort(lambda _: body.abort_all_requests)
        await self._scheduler.when_idle(self._engine.finish_sync, body.new_version)
        return {"success": True, "message": "Success.", "new_version": body.new_version}

    def _refuse_if_busy(self) -> None:
        if self._scheduler.busy:
            raise Refusal("Requests are running. Wait for them, or abort them.")


async def _answer(request: web.Request, kind: type[Message], handler: Handler) -> web.StreamResponse:
    try:
        body = kind.model_validate_json(await request.read() or b"{}")
    except ValidationError as error:
        return error_response(400, "; ".join(map(_describe, error.errors())))
    try:
        result = await handler(body)
    except Refusal as refusal:
        return error_response(400, str(refusal))
    if isinstance(result, AsyncGenerator):
        return await _stream(request, result)
    return web.Response(text=result) if isinstance(result, str) else web.json_response(result)


async def _stream(request: web.Request, chunks: Chunks) -> web.StreamResponse:
    """Send each chunk as a server-sent event."""
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    try:
        async with contextlib.aclosing(chunks):
            async for chunk in chunks:
                await response.write(f"data: {json.dumps(chunk)}\n\n".encode())
    except Refusal as refusal:
        await response.write(f"data: {json.dumps({'error': {'message': str(refusal)}})}\n\n".encode())
    await response.write(b"data: [DONE]\n\n")
    return response


def _describe(fault: Any) -> str:
    cause = "the embedded engine does not support it" if fault["type"] == "extra_forbidden" else fault["msg"]
    return f"{'.'.join(map(str, fault['loc'])) or 'body'}: {cause}"
