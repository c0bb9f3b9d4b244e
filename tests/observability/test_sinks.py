import json
import os
import re
import struct
import subprocess
import sys

import pytest

from slime.config import parse_config
from slime.config.sections import LoggingConfig
from slime.core.errors import UsageError
from slime.observability.sinks import MetricSinks, check_sinks

KEY, TOKEN = "0123456789abcdef" * 2 + "01234567", "hf_notForAnyFile"
RECORDS = [
    {"rollout/raw_reward": 0.25, "perf/step_time": 2, "sync/checksum": "ab12", "flag": True, "rollout/step": 3},
    {"train/loss": 0.5, "train/step": 6},
    {"train/loss": 0.125, "train/step": 7},
    {"eval/gsm8k": 0.75, "eval/step": 1},
]
POINTS = {
    "rollout/raw_reward": [(3, 0.25)],
    "perf/step_time": [(3, 2)],
    "train/loss": [(6, 0.5), (7, 0.125)],
    "eval/gsm8k": [(1, 0.75)],
}
DRIVER = f"""
import pathlib, sys
from slime.config import parse_config
from slime.observability.sinks import MetricSinks, check_sinks

config = parse_config(sys.argv[1:], gpu_count=0)
check_sinks(config.logging)
sinks = MetricSinks(config.logging, config.shown(), pathlib.Path("run").absolute())
for record in {RECORDS!r}:
    sinks.log(record)
sinks.close()
assert "torch" not in sys.modules
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The home and working folder of a driver that has run, with all that it printed."""
    home = tmp_path_factory.mktemp("home")
    flags = f"""--prompt-data a.jsonl --rollout-batch-size 1 --use-tensorboard --use-wandb --wandb-mode offline
        --wandb-team ours --wandb-dir elsewhere
        --wandb-project demo --wandb-group first --wandb-key {KEY} --train-env-vars {{"HF_TOKEN":"{TOKEN}"}}"""
    (home / "driver.py").write_text(DRIVER)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("WANDB", "XDG", "TENS"))}
    with (home / "output").open("w") as output:
        command = [sys.executable, "driver.py", *flags.split()]
        result = subprocess.run(
            command, cwd=home, env=environment | {"HOME": str(home)}, stdout=output, stderr=output, timeout=300
        )
    assert result.returncode == 0, (home / "output").read_text()
    return home


def wandb_records(path):
    """A .wandb file is a LevelDB log: blocks of 32 KiB, which hold the pieces of protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces = path.read_bytes(), 7, b""
    while at < len(data):
        if (left := -at % 32768) < 7:
            at += left
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):  # whole, or last
            yield Record.FromString(pieces)
            pieces = b""


def test_tensorboard_has_each_number_on_its_axis(home):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(home / "run/tensorboard")).Reload()
    tags = events.Tags()["scalars"]
    assert {tag: [(point.step, point.value) for point in events.Scalars(tag)] for tag in tags} == POINTS


def test_wandb_has_each_number_on_its_axis(home):
    (path,) = home.glob("elsewhere/wandb/offline-run-*/*.wandb")
    records, points = list(wandb_records(path)), {}
    axes = {record.metric.name: record.metric.step_metric for record in records if record.metric.step_metric}
    for record in records:
        row = {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for key in row:
            if not key.startswith("_") and not key.endswith("/step"):
                points.setdefault(key, []).append((row[axes[key]], row[key]))
    assert points == POINTS
    run = next(record.run for record in records if record.HasField("run"))
    assert (run.entity, run.project) == ("ours", "demo") and run.run_group.startswith("first_")
    assert {item.key: item.value_json for item in run.config.update}["wandb_key"] == '"***"'


def test_no_file_holds_a_key(home):
    contents = {path: path.read_bytes() for path in home.rglob("*") if path.is_file()}
    assert any(b"a.jsonl" in content for content in contents.values())  # flags can be found in this way
    assert [path for path, content in contents.items() if KEY.encode() in content or TOKEN.encode() in content] == []


@pytest.mark.parametrize("variable, folder", [("", "tensorboard_log/project/first"), ("there", "there")])
def test_where_tensorboard_writes(variable, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TENSORBOARD_DIR", variable)
    logging = LoggingConfig(use_tensorboard=True, tb_project_name="project", tb_experiment_name="first")
    MetricSinks(logging, {}, tmp_path / "run").close()
    assert [path.parent for path in tmp_path.rglob("events.*")] == [tmp_path / folder]


def test_a_wandb_host_that_is_no_address_is_refused(tmp_path):
    logging = LoggingConfig(use_wandb=True, wandb_mode="offline", wandb_host="no address")
    with pytest.raises(UsageError, match=r"(?s)W&B did not start.*no address"):
        MetricSinks(logging, {}, tmp_path)


@pytest.mark.parametrize(("flag", "name"), [("", "first_[0-9a-f]{8}"), ("--disable-wandb-random-suffix", "first")])
def test_the_group_names_the_wandb_run(flag, name, tmp_path, monkeypatch):
    started = {}
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr("wandb.init", lambda **options: started.update(options))
    flags = f"--rollout-batch-size 1 --use-wandb --wandb-mode offline --wandb-group first {flag}"
    MetricSinks(parse_config(flags.split(), gpu_count=0).logging, {}, tmp_path)
    assert re.fullmatch(name, started["name"])


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.delitem(sys.modules, "wandb", raising=False)
    monkeypatch.setattr(sys, "path", [])
    check_sinks(LoggingConfig())
    with pytest.raises(UsageError, match="pip install wandb"):
        check_sinks(LoggingConfig(use_wandb=True))


def test_a_sink_that_fails_is_dropped_with_one_warning(tmp_path, monkeypatch, caplog):
    monkeypatch.delenv("TENSORBOARD_DIR", raising=False)
    sinks = MetricSinks(LoggingConfig(use_tensorboard=True), {}, tmp_path)
    sinks.log({"train/loss": 1, "train/step": 2**70})  # more than its format holds
    sinks.log({"train/loss": 1})
    sinks.close()
    assert caplog.text.count("TensorBoard failed") == 1


def test_a_wandb_run_has_the_id_that_was_asked_for(tmp_path, monkeypatch):
    started = {}
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr("wandb.init", lambda **options: started.update(options))
    MetricSinks(LoggingConfig(use_wandb=True, wandb_mode="offline", wandb_run_id="a1"), {}, tmp_path)
    assert (started["id"], started["resume"]) == ("a1", "allow")
