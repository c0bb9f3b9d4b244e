"""The signals that end a run: the driver takes them as a request to save and stop, and its actors outlive them."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

# Schedulers send these to a job's driver, to its process group, or to every one of its processes.
PREEMPTION_SIGNALS = signal.SIGTERM, signal.SIGUSR1
STOP_SIGNALS = signal.SIGINT, *PREEMPTION_SIGNALS
_ECHO_SECONDS = 0.25  # `timeout` signals its child and then the group, so one request arrives twice


class Preempted(KeyboardInterrupt):
    """A signal has asked the run to stop, and no call to a trainer is under way."""


class _Request:
    """The first signal only sets `since`. A second one, or the end of the grace period, raises KeyboardInterrupt."""

    def __init__(self, grace_seconds: float) -> None:
        self.since: float | None = None
        self.timer = threading.Timer(grace_seconds, self._expire)
        self.reason = ""  # why it has raised
        self._is_overdue = False

    def handle(self, number: int, _frame: FrameType | None) -> None:
        if self.since is None:
            self.since = time.monotonic()
            self.timer.start()
            name, grace = signal.Signals(number).name, self.timer.interval
            with contextlib.suppress(OSError):  # not `print`, which the signal may have interrupted
                os.write(2, f"{name}: saving within {grace:g} s. A second signal ends the run at once.\n".encode())
        elif not self.reason and (self._is_overdue or time.monotonic() - self.since > _ECHO_SECONDS):
            overdue = f"--preemption-grace-seconds {self.timer.interval:g} has passed."
            self.reason = overdue if self._is_overdue else "A second signal has come."
            raise KeyboardInterrupt

    def _expire(self) -> None:
        self._is_overdue = True
        signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)


_request: _Request | None = None


def interrupt_on_signals() -> None:
    """Have the first signal raise KeyboardInterrupt. Later ones are ignored: they would cut the clean-up short."""
    for number in STOP_SIGNALS:
        signal.signal(number, _interrupt)


def _interrupt(_number: int, _frame: FrameType | None) -> None:
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


@contextlib.contextmanager
def grace_period(seconds: float) -> Iterator[None]:
    """Within the block, a signal makes `check` raise, and the block has `seconds` to end."""
    global _request
    if threading.current_thread() is not threading.main_thread():  # only that one gets signals
        yield
        return
    _request = request = _Request(seconds)
    handlers = {number: signal.signal(number, request.handle) for number in STOP_SIGNALS}
    try:
        yield
    except KeyboardInterrupt:
        if request.reason:  # given only here, because `ray.wait` replaces the handler's exception with its own
            raise KeyboardInterrupt(request.reason) from None
        raise
    finally:
        request.timer.cancel()
        _request = None
        for number, handler in handlers.items():
            has_had_its_signal = handler is _interrupt and request.since is not None
            signal.signal(number, signal.SIG_IGN if has_had_its_signal else handler)


def is_requested() -> bool:
    return _request is not None and _request.since is not None


def check() -> None:
    """Raise Preempted if a signal has come. Call it wherever the trainers are idle."""
    if is_requested():
        raise Preempted


@contextlib.contextmanager
def shielding_children() -> Iterator[None]:
    """Block the preemption signals, which the processes that start within the block then inherit."""
    blocked = signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, blocked)


def outlive_signals() -> None:
    """Have this process ignore the preemption signals. The processes that a plugin starts can still be terminated."""

    def set_handlers(handler: signal.Handlers | None = None) -> None:
        for number in PREEMPTION_SIGNALS:
            signal.signal(number, (lambda *_: None) if handler is None else handler)  # SIG_IGN would survive an exec
            signal.siginterrupt(number, False)

    set_handlers()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, PREEMPTION_SIGNALS)
    os.register_at_fork(after_in_child=lambda: set_handlers(signal.SIG_DFL))
