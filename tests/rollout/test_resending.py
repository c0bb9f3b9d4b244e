"""A broken connection costs one request, and not the run."""

import asyncio
import contextlib
import socket
import struct
import threading
from urllib.parse import urlsplit

import pytest

from slime.core.errors import RunError
from slime.rollout import http
from slime.rollout.engines import check_engines

STREAMING = "--custom-generate-function-path slime.rollout.sglang_streaming_rollout.generate_streaming"


@pytest.fixture
def flaky(engine_url, monkeypatch):
    """Makes a TCP proxy to the engine, which resets its first `resets` connections after `passed` bytes of a reply."""
    monkeypatch.setattr(http, "_RESEND_SECONDS", (0, 0, 0))
    listener, connections = socket.create_server(("127.0.0.1", 0)), []

    def copy(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                target.sendall(data)

    def relay(client, passed):
        with client, socket.create_connection(("127.0.0.1", urlsplit(engine_url).port)) as engine:
            threading.Thread(target=copy, args=(client, engine), daemon=True).start()
            if passed is None:
                return copy(engine, client)
            client.sendall(engine.recv(passed + 1, socket.MSG_WAITALL)[:passed])
            client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            client.shutdown(socket.SHUT_RD)  # wakes the thread that reads it, so that closing resets it

    def accept(resets, passed):
        with contextlib.suppress(OSError):
            while True:
                connections.append(client := listener.accept()[0])
                cut = passed if len(connections) <= resets else None
                threading.Thread(target=relay, args=(client, cut), daemon=True).start()

    def flaky(resets, passed=0):
        threading.Thread(target=accept, args=(resets, passed), daemon=True).start()
        return f"http://127.0.0.1:{listener.getsockname()[1]}", connections

    yield flaky
    listener.shutdown(socket.SHUT_RDWR)
    listener.close()


def responses(runner):
    return [(item.tokens, item.response) for item in runner.generate(0, lambda sample: None).samples]


@pytest.mark.parametrize(("flags", "passed"), [("", 0), ("", 300), (STREAMING, 800), ("--max-staleness 0", 0)])
def test_the_samples_are_those_of_a_sound_network(flags, passed, flaky, start, engine_url):
    url, connections = flaky(resets=3, passed=passed)
    assert responses(start([url], flags)) == responses(start([engine_url]))
    assert len(connections) >= 6 + 3


def test_a_connection_that_always_breaks_ends_the_round(flaky, start):
    url, connections = flaky(resets=100)
    with pytest.raises(RunError, match=r"engine-0 .*did not answer /generate"):
        responses(start([url], "--rollout-batch-size 1 --n-samples-per-prompt 1"))
    assert len(connections) == 4


def test_a_reset_is_not_taken_for_an_engines_death(flaky, start):
    url, connections = flaky(resets=1)
    asyncio.run(check_engines(start.addresses([url])))
    assert len(connections) == 2
