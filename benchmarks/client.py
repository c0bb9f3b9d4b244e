"""The processor time that the rollout's client takes for 1,024 requests in flight, beside only parsing the replies.

usage: python -m benchmarks.client MODEL      a folder with a tokenizer

A stand-in for the engine, in another process, holds all requests until the last has come, and gives each 1,024 tokens.
"""

import asyncio
import json
import multiprocessing
import socket
import sys
import time
from pathlib import Path
from statistics import median

from aiohttp import web

from benchmarks.runs import ROOT
from slime.config import parse_config
from slime.data.train_data import tensorize
from slime.engines.spec import EngineAddress
from slime.memory.heap import freeze_objects
from slime.rollout.runner import RolloutRunner

REQUESTS = TOKENS = 1024
ROWS = [[-1.2345678901234567, 100 + index % 300, None] for index in range(TOKENS)]
META_INFO = {"finish_reason": {"type": "length"}, "output_token_logprobs": ROWS}
REPLY = json.dumps({"text": "word" * TOKENS, "output_ids": [row[1] for row in ROWS], "meta_info": META_INFO})


def serve(listener: socket.socket) -> None:
    everyone = asyncio.Barrier(REQUESTS)

    async def answer(request: web.Request) -> web.Response:
        if request.path == "/generate":
            await everyone.wait()
        return web.Response(text=REPLY if request.path == "/generate" else "{}")

    application = web.Application()
    application.router.add_route("*", "/{route}", answer)
    web.run_app(application, sock=listener, backlog=REQUESTS, print=None)


def main() -> None:
    flags = f"""--prompt-data {ROOT}/examples/quickstart/prompts.jsonl --input-key prompt --rm-type random
        --rollout-batch-size {REQUESTS // 16} --n-samples-per-prompt 16 --sglang-server-concurrency {REQUESTS}"""
    runner, times = RolloutRunner(parse_config(flags.split(), 0), Path(sys.argv[1]), 4 * TOKENS), []
    listener = socket.create_server(("127.0.0.1", 0), backlog=REQUESTS)
    runner.connect([EngineAddress("engine", f"http://127.0.0.1:{listener.getsockname()[1]}", "", "", Path())], None)
    (server := multiprocessing.Process(target=serve, args=(listener,), daemon=True)).start()
    freeze_objects()  # as the rollout manager does
    for rollout_id in range(4):
        began = time.process_time()
        runner.generate(rollout_id, on_sample=tensorize)
        times.append(time.process_time() - began)
    runner.close()
    server.terminate()
    began = time.process_time()
    for _ in range(REQUESTS):
        json.loads(REPLY)
    for name, seconds in ("the client", median(times[1:])), ("json.loads alone", time.process_time() - began):
        print(f"| {name} | {seconds:.2f} s | {REQUESTS * TOKENS / seconds:,.0f} tokens/s |")


if __name__ == "__main__":
    main()
