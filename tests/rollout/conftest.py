import asyncio
import json
import sys
import types
from pathlib import Path

import pytest
from aiohttp import web

from slime.config import parse_config
from slime.engines.process import EngineProcess
from slime.engines.spec import EngineAddress, EngineSpec
from slime.rollout.event_loop import EventLoopThread, cancel_tasks
from slime.rollout.runner import RolloutRunner

BASE_FLAGS = "--label-key label --rollout-batch-size 2 --n-samples-per-prompt 3 --rollout-max-response-len 6"
KEYS = {}


@pytest.fixture(scope="session")
def real_engine(tiny_model, tmp_path_factory):
    spec = EngineSpec(kind="embedded", model_dir=tiny_model)
    engine = EngineProcess(spec, tmp_path_factory.mktemp("engine") / "log", environment={"OMP_NUM_THREADS": "1"})
    try:
        yield engine.wait_until_ready()
    finally:
        engine.stop()


@pytest.fixture(scope="session")
def engine_url(real_engine):
    KEYS[real_engine.url] = real_engine.admin_key
    return real_engine.url


@pytest.fixture
def plugins(monkeypatch):
    """A user's module, which a test fills. Its `reward` is the default."""

    async def reward(args, sample, **kwargs):
        return sample.index % 2

    module = types.ModuleType("plugins")
    module.__file__, module.reward = "plugins.py", reward
    monkeypatch.setitem(sys.modules, "plugins", module)
    return module


@pytest.fixture
def configure(tmp_path, plugins):
    def configure(flags="", reward="--custom-rm-path plugins.reward", rows=None, is_async=False):
        rows = rows or [{"input": "x" * length, "label": length} for length in range(1, 6)]
        path = tmp_path / "prompts.jsonl"
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
        return parse_config(f"--prompt-data {path} {BASE_FLAGS} {reward} {flags}".split(), 0, is_async)

    return configure


@pytest.fixture
def start(configure, tiny_model):
    runners = []

    def start(urls, flags="", context=512, router=None, **options):
        runners.append(RolloutRunner(configure(flags, **options), tiny_model, context))
        runners[-1].connect(addresses(urls), router)
        return runners[-1]

    def addresses(urls):
        return [
            EngineAddress(f"engine-{rank}", url, "", KEYS.get(url, ""), Path("log")) for rank, url in enumerate(urls)
        ]

    start.addresses = addresses
    yield start
    for runner in runners:
        runner.close()


@pytest.fixture
def serve():
    """Starts a server that gives each JSON body to an async function. By default it answers as an engine."""
    loop, servers = EventLoopThread(), []

    async def describe(request):
        return web.json_response({})

    def serve(handler=None, on_abort=lambda: None):
        async def abort(request):
            on_abort()
            return web.Response()

        async def respond(request):
            reply = await handler(await request.json() if request.can_read_body else None) if handler else None
            meta_info = {"finish_reason": {"type": "stop"}, "output_token_logprobs": [[-1.0, 55, None]]}
            if isinstance(reply, web.Response):
                return reply
            return web.json_response({"text": "7", "meta_info": meta_info | (reply or {})})

        async def listen():
            application = web.Application()
            application.router.add_route("*", "/generate", respond)
            application.router.add_route("*", "/{route:health|model_info|server_info}", describe)
            application.router.add_post("/abort_request", abort)
            servers.append(server := web.AppRunner(application, handler_cancellation=True, shutdown_timeout=0.1))
            await server.setup()
            await web.TCPSite(server, "127.0.0.1", 0, backlog=1024).start()
            return f"http://127.0.0.1:{server.addresses[0][1]}"

        return loop.submit(listen()).result(30)

    async def stop():
        await asyncio.gather(*(servers.pop().cleanup() for _ in range(len(servers))))
        await cancel_tasks()

    serve.stop_all = lambda: loop.submit(stop()).result(30)
    yield serve
    serve.stop_all()
    loop._loop.call_soon_threadsafe(loop._loop.stop)
    loop.thread.join(30)
    loop._loop.close()
