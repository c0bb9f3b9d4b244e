"""Builds the engine and serves it."""

import os
from argparse import Namespace
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from aiohttp import web

from slime.core.network import http_url
from slime.engines.embedded.engine import Engine
from slime.engines.embedded.followers import Followers, join
from slime.engines.embedded.routes import Routes
from slime.engines.embedded.scheduler import Scheduler
from slime.engines.lifeline import ADMIN_KEY_VARIABLE


async def serve(options: Namespace) -> None:
    """Serve forever. An error in a step ends the process, with its traceback at the end of the log."""
    model_thread = ThreadPoolExecutor(1, thread_name_prefix="model")
    engine = model_thread.submit(Engine, options).result()  # there, so that torch starts only one pool of threads
    scheduler = Scheduler(engine, model_thread)
    settings = {name: str(value) if isinstance(value, Path) else value for name, value in vars(options).items()}
    key = os.environ.get(ADMIN_KEY_VARIABLE)
    followers = Followers(options.nnodes, key) if options.nnodes > 1 and not options.node_rank else None
    application = Routes(engine, scheduler, settings).application(key, followers)
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True)
    await runner.setup()
    await web.TCPSite(runner, options.host, options.port, backlog=4096).start()
    print(f"Serving {options.model_path} on {options.host}:{options.port}.")
    if options.node_rank:
        await join(f"http://{options.dist_init_addr}", options.node_rank, http_url(options.host, options.port), key)
    await scheduler.run()
