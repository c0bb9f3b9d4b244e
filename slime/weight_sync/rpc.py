"""The worker RPC, by which a process on an engine's node runs commands in the engine's ranks. Needs no torch.

The caller listens on a Unix socket and triggers the engine over HTTP. Each rank then connects, and `worker` answers
commands until the caller closes the session.
"""

import contextlib
import errno
import json
import os
import select
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Protocol, TypeVar

from slime.core.errors import RunError

T = TypeVar("T")
Role = Literal["target", "draft"]
RPC_PATH_VARIABLE = "SLIME_WORKER_RPC"  # in an engine; with a rank appended, the path of that rank's socket
_MOST_FAILURES_SHOWN = 8


class NoSession(RunError):
    """The engine answered the trigger, but no model of the requested role connected."""


class Connection:
    """Sends and receives messages, each of them one line of JSON."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._lines = connected, connected.makefile("rb")

    def send(self, message: dict[str, Any]) -> None:
        self._socket.sendall(json.dumps(message).encode() + b"\n")

    def receive(self) -> dict[str, Any] | None:
        """Return the next message, or None if the other side has closed the connection."""
        line = self._lines.readline()
        return json.loads(line) if line else None

    def close(self) -> None:
        self._lines.close()
        self._socket.close()


class Session:
    """Runs commands on one model in one rank of an engine. The rank serves no requests meanwhile."""

    def __init__(self, connection: Connection, engine_name: str) -> None:
        self._connection, self._engine_name = connection, engine_name
        self.role: Role = self.result()

    def call(self, command: str, **arguments: Any) -> Any:
        self.begin(command, **arguments)
        return self.result()

    def begin(self, command: str, **arguments: Any) -> None:
        with self._disconnect_as_error():
            self._connection.send({"command": command, "arguments": arguments})

    def result(self) -> Any:
        with self._disconnect_as_error():
            if (reply := self._connection.receive()) is None:
                raise ConnectionError("it closed the connection")
        if "error" in reply:
            raise RunError(f"{self._engine_name}: {reply['error']}")
        return reply["result"]

    @contextlib.contextmanager
    def _disconnect_as_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"{self._engine_name} stopped answering in mid-call: {error}. See its log.") from error


class Listener(contextlib.AbstractContextManager["Listener"]):
    """Accepts the session of one rank. Closing it, after an error too, returns the rank to its work."""

    def __init__(self, path: str, engine_name: str, timeout: float) -> None:
        self._path, self._engine_name, self._timeout = path, engine_name, timeout
        self._connection: Connection | None = None
        self._socket = socket.socket(socket.AF_UNIX)
        try:
            self._socket.bind(path)
        except OSError as error:
            self._socket.close()
            if error.errno == errno.EADDRINUSE:
                raise RunError(f"{engine_name} is in another sync or audit, and takes one at a time.") from error
            raise RunError(f"{engine_name} has stopped, or runs on another node: {path}: {error.strerror}.") from error
        self._socket.listen()

    def accept(self, request: Future[Any] | None = None, role: Role = "target") -> Session:
        """Wait for a session with `role`, and close any other. `request` is the trigger, if this process sent it."""
        while (session := self._next_session(request, role)).role != role:
            pass
        return session

    def _next_session(self, request: Future[Any] | None, role: Role) -> Session:
        if self._connection:
            self._connection.close()
        deadline = time.monotonic() + self._timeout
        while not select.select([self._socket], [], [], 0.05)[0]:
            if request and request.done():
                request.result()
                raise NoSession(f"{self._engine_name} has no {role} model, or never ran slime's weight loader.")
            if time.monotonic() > deadline:
                raise RunError(f"{self._engine_name} did not take a call within {self._timeout:.0f} s. See its log.")
        connected, _ = self._socket.accept()
        connected.settimeout(self._timeout)
        self._connection = Connection(connected)
        return Session(self._connection, self._engine_name)

    def close(self) -> None:
        if self._socket.fileno() < 0:
            return
        if self._connection:
            self._connection.close()
        self._socket.close()
        with contextlib.suppress(FileNotFoundError):  # a dying engine removes its folder
            os.unlink(self._path)

    def __exit__(self, *_: object) -> None:
        self.close()


class Engine(Protocol):
    """The part of `EngineClient` that a sync uses."""

    @property
    def name(self) -> str: ...
    @property
    def tp_size(self) -> int: ...
    def flush_cache(self) -> None: ...
    def name_version(self, version: int) -> None: ...
    def listen(self, rank: int) -> Listener: ...
    def trigger(self, *listeners: Listener, role: Role = ...) -> contextlib.AbstractContextManager[Future[Any]]: ...
    def ask_ranks(
        self, command: str, each: Sequence[dict[str, Any]] = ..., role: Role = ..., **common: Any
    ) -> list[Any]: ...


def attempt(work: Callable[..., T], *arguments: Any, **options: Any) -> T | RunError:
    """Call `work`, and return its RunError as a value, so that all processes can finish a step before one raises."""
    try:
        return work(*arguments, **options)
    except RunError as error:
        return RunError(str(error))  # without the frames, and what they hold


def results_or_raise(outcomes: Iterable[T | RunError]) -> list[T]:
    """Return the results of `attempt`s, or raise all their distinct failures: any of them may be the root cause."""
    results = list(outcomes)
    if failures := dict.fromkeys(str(result) for result in results if isinstance(result, RunError)):
        raise RunError("\n".join(list(failures)[:_MOST_FAILURES_SHOWN]))
    return [result for result in results if not isinstance(result, RunError)]
