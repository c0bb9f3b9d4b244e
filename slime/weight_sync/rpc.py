"""The caller's side of the door. Needs no torch."""

import contextlib
import errno
import os
import select
import socket
import time
from collections.abc import Iterator
from concurrent.futures import Future
from typing import Any, Literal

from slime.core.errors import RunError
from slime.weight_sync.wire import Wire

Role = Literal["target", "draft"]


class NoVisit(RunError):
    """The engine has answered the knock, and no model of that role came to the door."""


class Conversation:
    """One visit of the engine, with one model."""

    def __init__(self, wire: Wire, engine_name: str) -> None:
        self._wire, self._engine_name = wire, engine_name
        self.role: Role = self.result()

    def ask(self, command: str, **arguments: Any) -> Any:
        self.begin(command, **arguments)
        return self.result()

    def begin(self, command: str, **arguments: Any) -> None:
        with self._hang_up_as_error():
            self._wire.send({"command": command, "arguments": arguments})

    def result(self) -> Any:
        with self._hang_up_as_error():
            if (reply := self._wire.receive()) is None:
                raise ConnectionError("it hung up")
        if "error" in reply:
            raise RunError(f"{self._engine_name}: {reply['error']}")
        return reply["result"]

    @contextlib.contextmanager
    def _hang_up_as_error(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(f"{self._engine_name} stopped answering in mid-call: {error}. See its log.") from error


class Doorstep(contextlib.AbstractContextManager["Doorstep"]):
    """Listens while a request is under way. Leaving it, by an error too, lets the engine go back to its work."""

    def __init__(self, path: str, engine_name: str, timeout: float) -> None:
        self._path, self._engine_name, self._timeout = path, engine_name, timeout
        self._wire: Wire | None = None
        self._listener = socket.socket(socket.AF_UNIX)
        try:
            self._listener.bind(path)
        except OSError as error:
            self._listener.close()
            if error.errno == errno.EADDRINUSE:
                raise RunError(f"{engine_name} is in another sync or audit, and takes one at a time.") from error
            raise RunError(f"{engine_name} has stopped, or runs on another node: {path}: {error.strerror}.") from error
        self._listener.listen()

    def admit(self, request: Future[Any] | None = None, role: Role = "target") -> Conversation:
        """Waits for a visit of that `role`, and dismisses any other. Whoever knocked has the `request`."""
        while (conversation := self._next_visit(request, role)).role != role:
            pass
        return conversation

    def _next_visit(self, request: Future[Any] | None, role: Role) -> Conversation:
        if self._wire:
            self._wire.close()
        deadline = time.monotonic() + self._timeout
        while not select.select([self._listener], [], [], 0.05)[0]:
            if request and request.done():
                request.result()
                raise NoVisit(f"{self._engine_name} has no {role} model, or never ran slime's weight loader.")
            if time.monotonic() > deadline:
                raise RunError(f"{self._engine_name} did not take a call within {self._timeout:.0f} s. See its log.")
        connection, _ = self._listener.accept()
        connection.settimeout(self._timeout)
        self._wire = Wire(connection)
        return Conversation(self._wire, self._engine_name)

    def close(self) -> None:
        if self._listener.fileno() < 0:
            return
        if self._wire:
            self._wire.close()
        self._listener.close()
        with contextlib.suppress(FileNotFoundError):  # a dying engine removes its folder
            os.unlink(self._path)

    def __exit__(self, *_: object) -> None:
        self.close()
