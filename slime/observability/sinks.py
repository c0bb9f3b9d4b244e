"""Sends the records of metrics.jsonl on to TensorBoard and Weights & Biases. Imports no torch."""

import importlib.util
import numbers
import os
import secrets
import time
from collections.abc import Callable, Mapping
from logging import getLogger
from pathlib import Path
from typing import Any

from slime.config.sections import LoggingConfig
from slime.core.errors import UsageError

_AXES = ("train/step", "eval/step", "rollout/step")
_UPLOAD_SECONDS = 300  # at the end; `wandb sync` can send what is left


def check_sinks(logging: LoggingConfig) -> None:
    for name, wanted in ("tensorboard", logging.use_tensorboard), ("wandb", logging.use_wandb):
        if wanted and importlib.util.find_spec(name) is None:
            raise UsageError(f"--use-{name} needs the package {name}. Run `pip install {name}`, or leave the flag out.")


class MetricSinks:
    """Logs to the dashboards that the flags turn on, if any. `shown` is `Config.shown()`, which holds no secrets."""

    def __init__(self, logging: LoggingConfig, shown: Mapping[str, Any], run_dir: Path) -> None:
        self._steps = dict.fromkeys(_AXES, 0)  # the latest of each, for a record that lacks its own
        self._sinks: list[_TensorBoard | _Wandb] = []
        try:
            if logging.use_tensorboard:
                self._sinks.append(_TensorBoard(logging, run_dir))
            if logging.use_wandb:
                self._sinks.append(_Wandb(logging, shown, run_dir))
        except BaseException:
            self.close()
            raise

    def log(self, record: Mapping[str, Any]) -> None:
        values = {key: value for key, value in record.items() if _is_number(value)}
        self._steps |= {axis: int(values.pop(axis)) for axis in _AXES if axis in values}
        for axis, step in self._steps.items():
            if on_axis := {key: float(value) for key, value in values.items() if _axis_of(key) == axis}:
                self._sinks = [sink for sink in self._sinks if _survives(sink.log, on_axis, axis, step)]

    def close(self, failed: bool = False) -> None:
        while self._sinks:
            _survives(self._sinks.pop().close, failed)


def _survives(method: Callable[..., None], *arguments: Any) -> bool:
    """Call a sink's method, and return whether it worked. A failure only warns, so that it does not end the run."""
    try:
        method(*arguments)
    except Exception as error:
        name = method.__qualname__.strip("_").partition(".")[0]
        getLogger(__name__).warning("%s failed with %r, and gets no more metrics. metrics.jsonl has all.", name, error)
        return False
    return True


def _is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def _axis_of(key: str) -> str:
    axis = f"{key.partition('/')[0]}/step"
    return axis if axis in _AXES else "rollout/step"


class _TensorBoard:
    def __init__(self, logging: LoggingConfig, run_dir: Path) -> None:
        from tensorboard.summary.writer.event_file_writer import EventFileWriter

        folder = run_dir / "tensorboard"
        if logging.tb_project_name or logging.tb_experiment_name:
            folder = Path("tensorboard_log", logging.tb_project_name or "", logging.tb_experiment_name or run_dir.name)
        folder = Path(os.environ.get("TENSORBOARD_DIR") or folder).expanduser().absolute()
        try:
            self._writer = EventFileWriter(str(folder))
        except OSError as error:
            raise UsageError(f"TensorBoard cannot write in {folder}: {error.strerror}. Set TENSORBOARD_DIR.") from None

    def log(self, values: dict[str, float], axis: str, step: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        scalars = [{"tag": key, "simple_value": value} for key, value in values.items()]
        self._writer.add_event(Event(wall_time=time.time(), step=step, summary={"value": scalars}))
        self._writer.flush()

    def close(self, failed: bool) -> None:
        self._writer.close()


class _Wandb:
    def __init__(self, logging: LoggingConfig, shown: Mapping[str, Any], run_dir: Path) -> None:
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # it is sent even by an offline run
        import wandb

        name = logging.wandb_group
        if name and logging.wandb_random_suffix:
            name = f"{name}_{secrets.token_hex(4)}"
        # The key goes in as a setting, because `wandb.login` would store it in ~/.netrc.
        given: dict[str, Any] = {
            "api_key": logging.wandb_key,
            "base_url": logging.wandb_host,
            "mode": logging.wandb_mode,
        }
        try:
            folder = Path(logging.wandb_dir or run_dir).expanduser()
            folder.mkdir(parents=True, exist_ok=True)
            settings = wandb.Settings(
                **{option: value for option, value in given.items() if value},
                # Each of these would record the command line, the output or the launch script, with their keys.
                x_disable_meta=True,
                console="off",
                save_code=False,
                disable_git=True,
                disable_job_creation=True,
                x_save_requirements=False,
                quiet=True,
                finish_timeout=_UPLOAD_SECONDS,
            )
            self._run = wandb.init(
                entity=logging.wandb_team,
                project=logging.wandb_project,
                group=name,
                name=name,
                id=logging.wandb_run_id,
                resume="allow" if logging.wandb_run_id else None,
                dir=folder,
                config=dict(shown),
                settings=settings,
            )
        except (wandb.Error, ValueError, OSError) as error:
            cause = str(error).replace(logging.wandb_key, "***") if logging.wandb_key else error
            raise UsageError(
                f"W&B did not start: {cause}\nCheck --wandb-key (or $WANDB_API_KEY), --wandb-host and --wandb-dir, "
                "or use --wandb-mode offline."
            ) from None
        self._defined: set[str] = set()

    def log(self, values: dict[str, float], axis: str, step: int) -> None:
        for key in values.keys() - self._defined:
            self._run.define_metric(key, step_metric=axis)
        self._defined.update(values)
        self._run.log(values | {axis: step})

    def close(self, failed: bool) -> None:
        self._run.finish(exit_code=int(failed))
