"""Runs an adapter's application on a thread, as THUDM/slime's generate plugins do."""

from dataclasses import dataclass
from typing import Any

from aiohttp import web
from aiohttp.web_log import AccessLogger

from slime.rollout.event_loop import EventLoopThread

_STOPPING_SECONDS = 10


class FilteredAccessLogger(AccessLogger):
    """Logs only the requests that failed."""

    def log(self, request: web.BaseRequest, response: web.StreamResponse, time: float) -> None:
        if response.status >= 400:
            super().log(request, response, time)


@dataclass(frozen=True)
class AppHandle:
    host: str
    port: int
    _thread: EventLoopThread
    _runner: web.AppRunner

    def stop(self) -> None:
        if self._thread.thread.is_alive():
            self._thread.submit(self._runner.cleanup()).result(_STOPPING_SECONDS)
            self._thread.stop()


def run_app_in_thread(
    app: web.Application,
    *,
    host: str = "127.0.0.1",
    port: int = 0,
    thread_name: str = "aiohttp-app",
    start_timeout_sec: float = 15.0,
    runner_kwargs: dict[str, Any] | None = None,
) -> AppHandle:
    """Serve `app` until `stop()`. A request whose client has gone is cancelled, so that it is not trained on."""
    options: dict[str, Any] = {"handler_cancellation": True, "shutdown_timeout": 1} | (runner_kwargs or {})

    async def start() -> web.AppRunner:
        runner = web.AppRunner(app, **options)
        await runner.setup()
        await web.TCPSite(runner, host, port, backlog=4096).start()
        return runner

    thread = EventLoopThread()
    thread.thread.name = thread_name
    try:
        runner = thread.submit(start()).result(start_timeout_sec)
    except BaseException:
        thread.stop()
        raise
    return AppHandle(host, runner.addresses[0][1], thread, runner)
