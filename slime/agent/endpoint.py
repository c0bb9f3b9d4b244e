"""The HTTP server behind an agent's `base_url`. Each episode has a secret path, under which both protocols answer."""

import asyncio
import logging
import secrets
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any

from aiohttp import web
from pydantic_core import from_json, to_json

from slime.agent import anthropic_api, openai_api
from slime.agent.chat import ApiError, ChatRequest, Completion, Event
from slime.agent.episode import Episode
from slime.core.errors import UsageError
from slime.engines.access import LARGEST_BODY

CHAT, MESSAGES, COUNT_TOKENS, MODELS = "chat/completions", "messages", "messages/count_tokens", "models"
# With the fields of both protocols. Any other name reaches the policy too.
_MODEL = {
    **{"id": "policy", "object": "model", "created": 0, "owned_by": "slime"},
    **{"type": "model", "display_name": "policy", "created_at": "1970-01-01T00:00:00Z"},
}
MODEL_LIST = {"object": "list", "data": [_MODEL], "has_more": False, "first_id": "policy", "last_id": "policy"}
_BACKLOG = 4096
_STARTED_AT_ONCE = 8  # requests, in one pass of the event loop

Complete = Callable[[Episode, ChatRequest], Awaitable[Completion]]


class Endpoint:
    """Serves the open episodes. `start` and `stop` run on the server's event loop, and the rest on any thread."""

    def __init__(self) -> None:
        self._episodes: dict[str, Episode] = {}
        self.url = ""

    async def start(self, host: str) -> None:
        self._starting = asyncio.Semaphore(_STARTED_AT_ONCE)
        server = web.Server(self._serve, handler_cancellation=True, access_log=None)
        self._runner = web.ServerRunner(server, shutdown_timeout=0.1)
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, host, 0, backlog=_BACKLOG).start()
        except OSError as error:
            raise UsageError(
                f"--agent-endpoint-host {host} cannot be listened on ({error}). "
                "Name an address of the node on which the rollout manager runs."
            ) from None
        address, port = self._runner.addresses[0][:2]
        self.url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"

    async def stop(self) -> None:
        await self._runner.cleanup()

    def open(self, episode: Episode) -> str:
        """Return the episode's `base_url`."""
        self._episodes[key := secrets.token_urlsafe(18)] = episode
        return f"{self.url}/{key}"

    def close(self, base_url: str) -> None:
        self._episodes.pop(base_url.rpartition("/")[2]).close()

    async def _serve(self, request: web.BaseRequest) -> web.Response:
        key, *parts = request.path.strip("/").split("/")
        # Anthropic's clients add /v1 to a base URL, and OpenAI's expect it there.
        route = "/".join(part for part in parts if part not in ("v1", ""))
        api = anthropic_api if route.startswith(MESSAGES) or "anthropic-version" in request.headers else openai_api
        if (episode := self._episodes.get(key)) is None:
            return refusal(api, ApiError("No episode has this base_url. It may have ended.", 404))
        if (request.method, route) == ("GET", MODELS):
            return json_response(MODEL_LIST)
        if request.method != "POST" or route not in (CHAT, MESSAGES, COUNT_TOKENS):
            served = f"Use POST /v1/{CHAT} or /v1/{MESSAGES}."
            return refusal(api, ApiError(f"{request.method} /{route} is not supported. {served}", 404))
        # Else a burst would be tokenized whole, while the engine waits for the first of its requests.
        async with self._starting:
            await asyncio.sleep(0)
        return await answer(request, route, lambda body: episode)


async def answer(
    request: web.BaseRequest,
    route: str,
    episode_of: Callable[[dict[str, Any]], Episode],
    complete: Complete = Episode.complete,
) -> web.Response:
    """Answer a POST. A stream is sent once its turn is whole, so a failure always has its HTTP status."""
    api = openai_api if route == CHAT else anthropic_api
    try:
        body = await _body(request)
        episode, chat = episode_of(body), api.read_request(body)
        if route == COUNT_TOKENS:
            return json_response({"input_tokens": await episode.count_tokens(chat)})
        completion = await complete(episode, chat)
    except ApiError as error:
        return refusal(api, error)
    except Exception as error:
        logging.getLogger(__name__).exception("The agents' endpoint has failed.")
        return refusal(api, ApiError(f"The endpoint has failed with {type(error).__name__}: {error}", 500))
    if not chat.streams:
        return json_response(api.write_reply(chat, completion))
    events = b"".join(map(_encoded, api.write_events(chat, completion)))
    return web.Response(body=events, content_type="text/event-stream")


def refusal(api: ModuleType, error: ApiError) -> web.Response:
    response = json_response(api.write_error(error), error.status)
    response.headers["x-should-retry"] = "false"  # both clients read it. What can be retried has been
    return response


def json_response(content: Any, status: int = 200) -> web.Response:
    return web.Response(status=status, body=to_json(content), content_type="application/json")


async def _body(request: web.BaseRequest) -> dict[str, Any]:
    try:
        body = from_json(await request.clone(client_max_size=LARGEST_BODY).read(), allow_inf_nan=False)
    except web.HTTPRequestEntityTooLarge:
        raise ApiError(f"A request may have at most {LARGEST_BODY >> 20} MiB.", 413) from None
    except ValueError as error:
        raise ApiError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise ApiError("The body must be a JSON object.")
    return body


def _encoded(event: Event) -> bytes:
    name, data = event
    head = f"event: {name}\n".encode() if name else b""
    return head + b"data: %s\n\n" % (data.encode() if isinstance(data, str) else to_json(data))
