"""The Python interface: `slime.train` and `slime.plan`."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Unpack

from slime.commands.plan import plan_report
from slime.config import parse_config
from slime.config.config_file import command_line, expanded, with_options
from slime.config.flags import CONFIG_FLAG, last_uses
from slime.config.options import Options
from slime.core.durable_files import replacing
from slime.core.errors import RunError, UsageError
from slime.core.plugins import dotted_path, pickled
from slime.core.preemption import STOP_SIGNALS
from slime.observability.run_files import FUNCTIONS, METRICS
from slime.observability.run_folder import run_folder_path

_USAGE_ERROR, _INTERRUPTED = 2, 130


@dataclass(frozen=True)
class Run:
    """A finished run. `records` are the lines that it added to metrics.jsonl."""

    run_dir: Path
    records: list[dict[str, Any]] = field(repr=False)

    @property
    def metrics(self) -> dict[str, list[Any]]:
        """Each metric's values, in the order in which they were logged."""
        series: dict[str, list[Any]] = {}
        for record in self.records:
            for name, value in record.items():
                series.setdefault(name, []).append(value)
        return series


@dataclass(frozen=True)
class MemoryPlan:
    """Prints as `slime plan` does. `details` is what `slime plan --json` prints."""

    fits: bool
    gpu_peak_gib: float
    host_peak_gib: float
    details: dict[str, Any]
    text: str

    def __repr__(self) -> str:
        return self.text


def train(**options: Unpack[Options]) -> Run:
    """Train a model. The keywords are the flags of `slime train`, and a `*_path` also takes the function itself.

    Raises UsageError for a mistake in the options or files, and RunError for a run that fails.
    """
    argv = _command_line(options, Path(), {})
    config = parse_config(argv)  # finds most mistakes at once, before anything is written
    folder = run_folder_path(config.run.run_dir)
    if not config.run.run_dir:
        folder = _unused(folder)
    files: dict[Path, bytes] = {}
    argv = [*_command_line(options, folder / FUNCTIONS, files), f"--run-dir={folder}"]
    log = folder / METRICS
    earlier = log.stat().st_size if log.is_file() else 0
    is_new = not folder.exists()
    try:
        _write_functions(files)
        _drive(argv)
    finally:
        if is_new and list(folder.glob("*")) in ([], [folder / FUNCTIONS]):  # the run has not begun
            shutil.rmtree(folder, ignore_errors=True)
    lines = log.read_bytes()[earlier:].splitlines() if log.is_file() else []
    return Run(folder, [json.loads(line) for line in lines if line])


def plan(*, search: bool = False, **options: Unpack[Options]) -> MemoryPlan:
    """Say whether the job of `train(**options)` fits in memory. With `search`, rank the layouts that do."""
    details, text = plan_report(_command_line(options, Path(), {}), search)
    return MemoryPlan(details["fits"], details["gpu_peak_gib"], details["host_peak_gib"], details, text)


def _command_line(options: Mapping[str, Any], folder: Path, files: dict[Path, bytes]) -> list[str]:
    """Return the options as flags. A function that cannot be imported goes into `files`, with a path in `folder`."""

    def named(key: str, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: named(name, item) for name, item in value.items()}
        if isinstance(value, list | tuple):
            return [named(key, item) for item in value]
        if not (callable(value) and str(key).endswith("_path")):
            return value
        if path := dotted_path(value):
            return path
        name, content = pickled(value, key)
        files[folder / name] = content
        return str(folder / name)

    options = dict(options)
    flags, configs = options.pop("flags", None) or [], options.pop("config", None) or []
    configs = [configs] if isinstance(configs, str | os.PathLike) else configs
    words = shlex.split(flags) if isinstance(flags, str) else list(map(str, flags))
    uses = last_uses(expanded([*words, *(f"{CONFIG_FLAG}={os.fspath(path)}" for path in configs)]))
    return command_line(with_options(uses, named("", options)))


def _unused(folder: Path) -> Path:
    """Return a name that no earlier call of this process has, though it came in the same second."""
    return _unused(folder.with_name(f"{folder.name}-1")) if folder.exists() else folder


def _write_functions(files: dict[Path, bytes]) -> None:
    for path, content in files.items():
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)  # a function may refer to a key
            if not path.exists():  # its name has the hash of its content, and a run may be reading it
                with replacing(path) as file:
                    file.write(content)
        except OSError as error:
            raise UsageError(f"Cannot write {path}: {error.strerror}. Name another run_dir.") from None


def _drive(argv: list[str]) -> None:
    """Run the driver in a process of its own, so that the caller's memory, Ray and event loop are no part of it."""
    installed = tuple(os.path.join(prefix, "lib", "") for prefix in (sys.prefix, sys.base_prefix))
    search_path = [os.path.abspath(folder) for folder in sys.path if not folder.startswith(installed)]
    search_path = list(filter(os.path.exists, search_path))
    is_terminal = sys.stdout.isatty()  # else its output is relayed, since a notebook shows only sys.stdout
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(
            [sys.executable, "-u", "-m", "slime.called_driver", str(errors.fileno())],
            stdin=subprocess.PIPE,
            stdout=None if is_terminal else subprocess.PIPE,
            stderr=None if is_terminal else subprocess.STDOUT,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
            pass_fds=[errors.fileno()],
            start_new_session=True,  # so that Ctrl-C reaches it once, from here
            text=True,
            errors="replace",
        ) as driver,
    ):
        assert driver.stdin
        with _forwarding_signals(driver):
            print(json.dumps(argv), file=driver.stdin, flush=True)  # `ps` would show keys on a command line
            for line in driver.stdout or ():
                print(line, end="", flush=True)
            code = driver.wait()
        errors.seek(0)
        message = errors.read().strip().removeprefix("error: ")
    if code == _INTERRUPTED or -code in STOP_SIGNALS:
        raise KeyboardInterrupt(message)
    if code:
        error = UsageError if code == _USAGE_ERROR else RunError
        raise error(message or f"The driver ended with code {code}. Its output is above.")


@contextlib.contextmanager
def _forwarding_signals(driver: subprocess.Popen[str]) -> Iterator[None]:
    numbers = STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()
    handlers = {number: signal.signal(number, lambda number, _: driver.send_signal(number)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
