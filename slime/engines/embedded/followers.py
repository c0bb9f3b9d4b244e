"""An embedded engine across nodes. Each node's server holds the whole model, as a group of DP attention would.

The first server takes all HTTP calls. It deals out the generate requests in turn, and repeats all other calls to its
followers.
"""

import asyncio
import itertools
import json
from collections.abc import Awaitable, Callable

import aiohttp
from aiohttp import web

from slime.engines.embedded.messages import error_response

_JOIN_RETRY_SECONDS = 0.1


def _new_session(admin_key: str | None) -> aiohttp.ClientSession:
    """Return a session without deadlines, which the engine's callers keep."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(),
        headers={"Authorization": f"Bearer {admin_key}"},
    )


async def join(head_url: str, node_rank: int, own_url: str, admin_key: str | None) -> None:
    """Tell the first server where this follower listens, as soon as that server is up."""
    async with _new_session(admin_key) as session:
        while True:
            try:
                body = {"node_rank": node_rank, "url": own_url}
                async with session.post(f"{head_url}/join", json=body, raise_for_status=True):
                    return
            except aiohttp.ClientConnectionError:
                await asyncio.sleep(_JOIN_RETRY_SECONDS)


class Followers:
    """The first server's view of the servers on the engine's other nodes."""

    def __init__(self, node_count: int, admin_key: str | None) -> None:
        self._node_count, self._session = node_count, _new_session(admin_key)
        self._urls: dict[int, str] = {}
        self._turns = itertools.cycle(range(node_count))

    async def serve(
        self, name: str, request: web.Request, answer_here: Callable[[], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        """Answer a request to the route `name` for the whole engine."""
        if name == "join":
            body = await request.json()
            self._urls[body["node_rank"]] = body["url"]
            return web.Response()
        if len(self._urls) < self._node_count - 1:
            return error_response(503, "The engine's other nodes are still starting.")
        body = await request.read()
        if name == "generate":
            node = next(self._turns)
            return await (self._relay(node, request, body) if node else answer_here())
        calls = [answer_here(), *(self._repeat(node, name, body) for node in sorted(self._urls))]
        tasks = [asyncio.ensure_future(call) for call in calls]
        for finished in asyncio.as_completed(tasks):
            if (reply := await finished).status != 200:  # at once: the other ranks may be waiting for this one
                return reply
        replies = [task.result() for task in tasks]
        return _with_all_ranks(replies) if name == "weights_checker" else replies[0]

    async def _repeat(self, node: int, name: str, body: bytes) -> web.StreamResponse:
        try:
            async with self._session.post(f"{self._urls[node]}/{name}", data=body) as reply:
                return web.Response(status=reply.status, body=await reply.read(), content_type=reply.content_type)
        except aiohttp.ClientError as error:
            return _unreachable(node, error)

    async def _relay(self, node: int, request: web.Request, body: bytes) -> web.StreamResponse:
        """Pass a request on to a follower, and its reply back as it comes."""
        try:
            reply = await self._session.post(f"{self._urls[node]}/generate", data=body)
        except aiohttp.ClientError as error:
            return _unreachable(node, error)
        async with reply:
            response = web.StreamResponse(status=reply.status, headers={"Content-Type": reply.content_type})
            await response.prepare(request)
            async for data in reply.content.iter_any():
                await response.write(data)
        return response


def _unreachable(node: int, error: Exception) -> web.Response:
    return error_response(502, f"The server on the engine's node {node} does not answer: {error!r}")


def _with_all_ranks(replies: list[web.StreamResponse]) -> web.Response:
    bodies = [json.loads(reply.text or "") for reply in replies if isinstance(reply, web.Response)]
    return web.json_response(bodies[0] | {"ranks": [rank for body in bodies for rank in body["ranks"]]})
