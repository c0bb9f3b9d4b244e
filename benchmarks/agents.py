"""The agents' endpoint beside the built-in generate function, and its cost at 5 and at 50 turns.

usage: python -m benchmarks.agents MODEL [--only rate|cost]     a folder with a tokenizer and a ChatML template

A mock engine in another process answers each turn with text and a tool call. For the rate it keeps the pace of SGLang
with Qwen3-4B on an H100: 53 tokens a second for a request, and 13,600 in all. For the cost it answers at once.
"""

import argparse
import asyncio
import heapq
import itertools
import json
import multiprocessing
import os
import socket
import ssl
import time
from argparse import Namespace
from pathlib import Path
from typing import Any

import openai
from aiohttp import web

from benchmarks.runs import ROOT
from slime.config import parse_config
from slime.core.sample import Sample
from slime.data.tokenizer import load_tokenizer
from slime.data.train_data import tensorize
from slime.engines.server_process import allow_open_files
from slime.engines.spec import EngineAddress
from slime.memory.heap import freeze_objects
from slime.rollout.http import post
from slime.rollout.runner import RolloutRunner
from slime.rollout.state import GenerateState

EPISODES, TURNS, TURN_TOKENS = 1024, 5, 240
REQUEST_RATE, ENGINE_RATE, TICK_SECONDS = 53, 13_600, 0.02
CALL = '\n<tool_call>\n{"name": "search", "arguments": {"query": "the answer"}}\n</tool_call><|im_end|>'
RESULT = "A line that the tool has found. " * 12
PARAMETERS = {"type": "object", "properties": {"query": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "search", "description": "Search.", "parameters": PARAMETERS}}]
TLS = ssl.create_default_context()  # or each episode's client would load the certificates again


def serve(listener: socket.socket, turn: list[int]) -> None:
    """Answer /PACE/TURNS/generate with that many turns' tokens."""
    running: list[tuple[float, int, asyncio.Event]] = []  # by the progress at which each ends
    progress, arrivals, replies = 0.0, itertools.count(), {}
    for count in 1, TURNS:
        rows = [[-1.2345678901234567, token, None] for token in turn * count]
        meta_info = {"finish_reason": {"type": "stop"}, "output_token_logprobs": rows}
        replies[count] = json.dumps({"text": "word" * len(rows), "output_ids": turn * count, "meta_info": meta_info})

    async def decode() -> None:
        nonlocal progress
        while True:
            began, count = time.perf_counter(), len(running)
            await asyncio.sleep(TICK_SECONDS)
            progress += (time.perf_counter() - began) * min(REQUEST_RATE, ENGINE_RATE / max(count, 1))
            while running and running[0][0] <= progress:
                heapq.heappop(running)[2].set()

    async def answer(request: web.Request) -> web.Response:
        await request.read()
        count = int(request.match_info["turns"])
        if request.match_info["pace"] == "paced":
            heapq.heappush(running, (progress + count * len(turn), next(arrivals), done := asyncio.Event()))
            await done.wait()
        return web.Response(text=replies[count])

    async def run() -> None:
        application = web.Application(client_max_size=1 << 26)
        application.router.add_post("/{pace}/{turns}/generate", answer)
        await (runner := web.AppRunner(application, access_log=None)).setup()
        await web.SockSite(runner, listener, backlog=4 * EPISODES).start()
        await decode()

    asyncio.run(run())


async def plain_agent(args: Namespace, sample: Sample, base_url: str) -> float:
    messages = [{"role": "user", "content": sample.prompt}]
    for _ in range(args.turns):
        reply = await post(f"{base_url}/chat/completions", {"messages": messages, "tools": TOOLS}, max_retries=1)
        message = reply["choices"][0]["message"]
        messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": RESULT}]
    return 1.0


async def openai_agent(args: Namespace, sample: Sample, base_url: str) -> float:
    messages: list[Any] = [{"role": "user", "content": sample.prompt}]
    http = openai.DefaultAsyncHttpxClient(verify=TLS)
    async with openai.AsyncOpenAI(base_url=base_url, api_key="unused", timeout=None, http_client=http) as client:
        for _ in range(args.turns):
            reply = await client.chat.completions.create(model="policy", messages=messages, tools=TOOLS)
            message = reply.choices[0].message
            messages += [message, {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": RESULT}]
    return 1.0


def measure(model: Path, url: str, agent: str | None, episodes: int, turns: int) -> tuple[int, float, float, float]:
    """Return a round's sampled tokens, its seconds, and the processor seconds of the process and of the endpoint."""
    flags = f"""--prompt-data {ROOT}/examples/openai_agent/prompts.jsonl --input-key prompt --rm-type random
        --rollout-batch-size {episodes // 8} --n-samples-per-prompt 8 --sglang-server-concurrency {EPISODES}"""
    flags += f" --agent-function-path __main__.{agent}" if agent else ""
    runner = RolloutRunner(parse_config(flags.split(), 0), model, 1 << 15)
    runner.connect([EngineAddress("engine", f"{url}/{1 if agent else turns}", "", "", Path())])
    state = GenerateState(Namespace())
    state.args.turns, endpoint = turns, state.agents._thread

    async def thread_time() -> float:
        return time.thread_time()

    def clocks() -> list[float]:
        return [time.perf_counter(), time.process_time(), endpoint.submit(thread_time()).result() if endpoint else 0]

    freeze_objects()  # as the rollout manager does
    began = clocks()
    samples = runner.generate(0, on_sample=tensorize).samples
    wall, process, own = (end - start for start, end in zip(began, clocks(), strict=True))
    runner.close()
    assert len(samples) == episodes, "an episode has forked"
    return sum(sample.effective_response_length for sample in samples), wall, process, own


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--only", choices=["rate", "cost"])
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # so that the endpoint's thread has all of its time
    allow_open_files(16 * EPISODES)
    tokenizer = load_tokenizer(options.model)
    call, words = (tokenizer.encode(text, add_special_tokens=False) for text in (CALL, "So" + " it is" * TURN_TOKENS))
    turn = words[: TURN_TOKENS - len(call)] + call
    listener = socket.create_server(("127.0.0.1", 0), backlog=4 * EPISODES)
    (server := multiprocessing.Process(target=serve, args=(listener, turn), daemon=True)).start()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    if options.only != "rate":
        print("| Turns | The endpoint's time for a turn | For a sampled token |")
        for turns in 5, 50, 5, 50:
            tokens, _, _, own = measure(options.model, f"{url}/fast", "plain_agent", 800 // turns, turns)
            print(f"| {turns} | {own / 800 * 1e3:.2f} ms | {own / tokens * 1e6:.1f} us |", flush=True)
    if options.only != "cost":
        print("| Generation | Tokens/s | Processor time of the process | Of the endpoint |")
        for agent in None, "plain_agent", "openai_agent":
            tokens, wall, process, own = measure(options.model, f"{url}/paced", agent, EPISODES, TURNS)
            print(f"| {agent or 'built-in'} | {tokens / wall:,.0f} | {process:.1f} s | {own:.1f} s |", flush=True)
    server.terminate()


if __name__ == "__main__":
    main()
