"""The worker RPC, by which a caller runs commands in an engine's ranks. Needs no torch.

The caller listens for each rank and triggers the engine over HTTP. Each rank then connects, and `worker` answers
commands until the caller closes the session. A rank on the caller's node connects to a Unix socket. Any other gets a
TCP address and a token with the trigger.
"""

import contextlib
import errno
import hmac
import json
import os
import secrets
import select
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, Literal, Protocol, TypeVar

from slime.core.errors import RunError
from slime.core.network import listening_socket

T = TypeVar("T")
Role = Literal["target", "draft"]
RPC_PATH_VARIABLE = "SLIME_WORKER_RPC"  # in an engine; with a rank appended, the path of that rank's socket
_MOST_FAILURES_SHOWN = 8
_TOKEN_SECONDS = 5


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

    contact = ""  # what the trigger must tell the rank, for `connect`

    def __init__(self, listening: socket.socket, rank: int, engine_name: str, timeout: float) -> None:
        self._socket, self.rank, self._engine_name, self._timeout = listening, rank, engine_name, timeout
        self._connection: Connection | None = None

    def accept(self, request: Future[Any] | None = None, role: Role = "target") -> Session:
        """Wait for a session with `role`, and close any other. `request` is the trigger, if this process sent it."""
        while (session := self._next_session(request, role)).role != role:
            pass
        return session

    def _next_session(self, request: Future[Any] | None, role: Role) -> Session:
        if self._connection:
            self._connection.close()
        deadline = time.monotonic() + self._timeout
        while not (connected := self._poll()):
            if request and request.done():
                request.result()
                raise NoSession(f"{self._engine_name} has no {role} model, or never ran slime's weight loader.")
            if time.monotonic() > deadline:
                raise RunError(
                    f"{self._engine_name} did not take a call within {self._timeout:.0f} s, on its rank {self.rank}. "
                    "See its log."
                )
        connected.settimeout(self._timeout)
        self._connection = Connection(connected)
        return Session(self._connection, self._engine_name)

    def _poll(self) -> socket.socket | None:
        """Wait a moment for the rank, and return its socket if it has connected."""
        poller = select.poll()  # select() fails on a descriptor above 1023
        poller.register(self._socket, select.POLLIN)
        return self._socket.accept()[0] if poller.poll(50) else None

    def close(self) -> None:
        if self._connection:
            self._connection.close()
        self._socket.close()

    def __exit__(self, *_: object) -> None:
        self.close()


class LocalListener(Listener):
    """Listens on the Unix socket of a rank on this node. Only its owner can enter the socket's folder."""

    def __init__(self, rpc_path: str, rank: int, engine_name: str, timeout: float) -> None:
        super().__init__(socket.socket(socket.AF_UNIX), rank, engine_name, timeout)
        self._path = path = f"{rpc_path}{rank}"
        try:
            self._socket.bind(path)
        except OSError as error:
            self._socket.close()
            if error.errno == errno.EADDRINUSE:
                raise RunError(f"{engine_name} is in another sync or audit, and takes one at a time.") from error
            raise RunError(f"{engine_name} has stopped, or runs on another node: {path}: {error.strerror}.") from error
        self._socket.listen()

    def close(self) -> None:
        if self._socket.fileno() >= 0:
            super().close()
            with contextlib.suppress(FileNotFoundError):  # a dying engine removes its folder
                os.unlink(self._path)


class RemoteListener(Listener):
    """Listens on a port of `host` for a rank on another node, which must present the token in `contact`."""

    def __init__(self, host: str, rank: int, engine_name: str, timeout: float) -> None:
        super().__init__(listening_socket(host), rank, engine_name, timeout)
        self._token = secrets.token_hex(16)
        self.contact = f"{host} {self._socket.getsockname()[1]} {self._token}"

    def _poll(self) -> socket.socket | None:
        if connected := super()._poll():
            connected.settimeout(_TOKEN_SECONDS)
            with contextlib.suppress(OSError):
                if hmac.compare_digest(connected.recv(len(self._token)), self._token.encode()):
                    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    return connected
            connected.close()
        return None


def connect(rank: int, contact: str = "") -> Connection:
    """Connect an engine's rank to the listener that `contact` names, or else to the one on its own node."""
    if contact:
        host, port, token = contact.split()
        client = socket.create_connection((host, int(port)))
        client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        client.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        client.sendall(token.encode())
    else:
        client = socket.socket(socket.AF_UNIX)
        client.connect(f"{os.environ[RPC_PATH_VARIABLE]}{rank}")
    return Connection(client)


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
