"""Puts the library's rules of access in front of SGLang's routes."""

from typing import Any

from starlette.datastructures import Headers
from starlette.responses import JSONResponse

from slime.engines.access import objection


class Gate:
    """An ASGI middleware. SGLang 0.5.17 would show its own key in /server_info, and leaves a weight route open."""

    def __init__(self, app: Any, admin_key: str) -> None:
        self._app, self._admin_key = app, admin_key

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        found = scope["type"] != "lifespan" and objection(scope["path"], Headers(scope=scope), self._admin_key)
        app = JSONResponse({"error": {"message": found[1]}}, found[0]) if found else self._app
        await app(scope, receive, send)
