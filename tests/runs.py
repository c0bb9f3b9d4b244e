"""Runs the library's commands as a user does, and reads what they leave behind."""

import contextlib
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[1]
# Thirty tokens a prompt, and a reward that random text can earn.
TASK = f"""--prompt-data {ROOT}/examples/quickstart/prompts.jsonl --input-key prompt
    --custom-rm-path tests.plugins.even_tokens --lr-decay-style constant"""
DUMPS = "--save-debug-rollout-data RUN_DIR/{rollout_id}.pt"


def command(script, flags):
    return ["bash" if script.endswith(".sh") else sys.executable, str(ROOT / script), *flags.split()]


def environment(**variables):
    search_path = os.pathsep.join(filter(None, [variables.pop("PYTHONPATH", ""), str(ROOT), os.getenv("PYTHONPATH")]))
    return os.environ | {"PYTHONPATH": search_path} | variables


def run_script(script, flags, timeout=540, **variables):
    return subprocess.run(
        command(script, flags), env=environment(**variables), cwd=ROOT, capture_output=True, text=True, timeout=timeout
    )


def still_alive(processes, timeout=20):
    alive = []
    for process in psutil.wait_procs(processes, timeout)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
    return alive


@dataclass
class Run:
    folder: Path
    code: int
    output: str

    def records(self, name):
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def series(self, key):
        return [record[key] for record in self.records("metrics.jsonl") if key in record]

    def samples(self, rollout_id):
        """Of a run with DUMPS among its flags."""
        import torch

        return torch.load(self.folder / f"{rollout_id}.pt", weights_only=True)["samples"]

    def violations(self):
        """Those on memory, each with its round. A random draft earns one on its acceptance in every run."""
        found = [
            item["verdict"] | {"round": item["round"]} for item in self.records("memory.jsonl") if "verdict" in item
        ]
        return [violation for violation in found if violation["check"] != "acceptance"]


def train(folder, flags, expect=0, script="train.py", **variables):
    done = run_script(script, f"--run-dir {folder} {flags.replace('RUN_DIR', str(folder))}", **variables)
    run = Run(folder, done.returncode, done.stdout + done.stderr)
    print(run.output)
    assert run.code == expect, run.output
    return run
