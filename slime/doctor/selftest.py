"""Short training runs that check parity, weight sync and memory on all GPUs of this machine."""

import json
import os
import subprocess
import sys
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from slime.core.units import GIB
from slime.doctor.probe import Finding
from slime.observability.run_files import MEMORY, METRICS, PLAN, read_json

RUN_PARTS = ("colocated", "separate", "parity")
_ROUNDS = 8  # the guard needs some to tell a leak from warm-up
_JOB = """--rm-type random --rollout-batch-size 6 --n-samples-per-prompt 4 --rollout-max-response-len 16 --lr 1e-4
    --lr-decay-style constant --entropy-coef 0.05 --use-kl-loss --use-dynamic-batch-size --max-tokens-per-gpu 256"""
_TP, _PP, _CP = (f"--{kind}-parallel-size 2" for kind in ("tensor-model", "pipeline-model", "context"))
_COMPARED = ("train/grad_norm", "train/entropy_loss")
_GAP = "train/train_rollout_logprob_abs_diff"
# For bfloat16 on GPUs, and for float32 on a CPU.
_LARGEST_DEVIATION, _LARGEST_GAP = {True: 0.03, False: 1e-3}, {True: 0.05, False: 1e-3}
_MOST_ABOVE_PLAN = 1.15
_OUTPUT_LINES = 40
_REPORT_IT = "Attach the report to a bug."


@dataclass(frozen=True)
class _Run:
    folder: Path
    failure: str | None

    def records(self, name: str) -> list[dict[str, Any]]:
        return [json.loads(line) for line in (self.folder / name).read_text().splitlines()]

    def series(self, key: str) -> list[Any]:
        return [record[key] for record in self.records(METRICS) if key in record]


class SelfTest:
    """Trains a small random model in `folder`, each time by the real command. `flags` are added to every run."""

    def __init__(self, folder: Path, ranks: int, on_gpus: bool, flags: Sequence[str], deadline: float) -> None:
        self._folder, self._ranks, self._on_gpus, self._flags, self._deadline = folder, ranks, on_gpus, flags, deadline
        self._finished: dict[str, _Run] = {}

    def findings(self, parts: Collection[str]) -> Iterator[tuple[str, Finding]]:
        """Yield the findings of those `RUN_PARTS` that are in `parts`. Parity needs the colocated run."""
        if set(RUN_PARTS).isdisjoint(parts):
            return
        self._write_inputs()
        ranks, half, dumps = self._ranks, self._ranks // 2, f"{self._folder}/dumps/{{rollout_id}}.pt"
        syncing = f"--num-rollout {_ROUNDS} --check-weight-update-equal"
        if "colocated" in parts or "parity" in parts:
            layout = f"--colocate --actor-num-gpus-per-node {ranks} --rollout-num-gpus-per-engine 2"
            colocated = self._train("colocated", f"{syncing} {layout}", "--save-debug-rollout-data", dumps)
            yield "sync, colocated", self._sync(colocated, f"{ranks} ranks to {half} engine(s) on the same GPUs")
        if "separate" in parts:
            separate = self._train("separate", f"{syncing} --actor-num-gpus-per-node {half} --rollout-num-gpus {half}")
            yield "sync, separate", self._sync(separate, f"{half} rank(s) to {half} engine(s) with GPUs of their own")
        if "parity" in parts:
            yield from self._parity(colocated, dumps)
        yield "memory", self._memory()

    def _write_inputs(self) -> None:
        from slime.checkpoint.random_checkpoint import make_random_checkpoint

        make_random_checkpoint("qwen3-0.6B" if self._on_gpus else "tiny", self._folder / "model", num_hidden_layers=4)
        rows = (json.dumps({"input": "Count on: " + " ".join(map(str, range(length)))}) for length in range(2, 26))
        (self._folder / "prompts.jsonl").write_text("\n".join(rows) + "\n")

    def _train(self, name: str, flags: str, *paths: str) -> _Run:
        folder = self._folder / name.replace(" ", "")
        inputs = ["--hf-checkpoint", f"{self._folder}/model", "--prompt-data", f"{self._folder}/prompts.jsonl"]
        words = [*inputs, "--run-dir", str(folder), *_JOB.split(), *flags.split(), *paths, *self._flags]
        try:
            done = subprocess.run(
                [sys.executable, "-m", "slime", "train", *words],
                env=os.environ | {"RAY_ADDRESS": "local"},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=self._deadline,
            )
            output, cause = done.stdout, f"The run ended with code {done.returncode}." if done.returncode else None
        except subprocess.TimeoutExpired as error:
            output, cause = error.stdout or b"", f"The run did not end within --deadline {self._deadline:g}."
        if cause:
            return _Run(folder, "\n".join([cause, *output.decode(errors="replace").splitlines()[-_OUTPUT_LINES:]]))
        self._finished[name] = _Run(folder, None)
        return self._finished[name]

    def _sync(self, run: _Run, route: str) -> Finding:
        if run.failure:
            return Finding("fail", run.failure, _REPORT_IT)
        return sync_finding(route, run.series("sync/checksum"), run.series(_GAP), _LARGEST_GAP[self._on_gpus])

    def _parity(self, colocated: _Run, dumps: str) -> Iterator[tuple[str, Finding]]:
        """Train on the first round of the colocated run again: on one rank, and in each layout."""
        if not Path(dumps.format(rollout_id=0)).is_file():
            yield "parity", Finding("skip", "It needs the first round of the colocated run.")
            return

        def replay(name: str, ranks: int, layout: str = "") -> _Run:
            flags = f"--num-rollout 1 --actor-num-gpus-per-node {ranks} {layout}"
            return self._train(name, flags, "--load-debug-rollout-data", dumps)

        if (alone := replay("one rank", 1)).failure:
            yield "parity", Finding("fail", alone.failure, _REPORT_IT)
            return
        layouts = {"DP": "", "TP2": f"{_TP} --sequence-parallel", "PP2": _PP, "CP2": _CP}
        if self._ranks % 4 == 0:
            layouts["TP2 PP2"] = f"{_TP} {_PP}"
        expected = {key: alone.series(key)[0] for key in _COMPARED}
        for name, layout in layouts.items():
            run = replay(name, self._ranks, layout) if layout or colocated.failure else colocated
            if run.failure:
                yield f"parity, {name}", Finding("fail", run.failure, _REPORT_IT)
            else:
                found = {key: run.series(key)[0] for key in _COMPARED}
                yield f"parity, {name}", parity_finding(found, expected, _LARGEST_DEVIATION[self._on_gpus])

    def _memory(self) -> Finding:
        if not self._finished:
            return Finding("skip", "No run has finished.")
        peaks = {}
        for name, run in self._finished.items():
            pools = [pool for record in run.records(MEMORY) for pool in record.get("pools", {}).values()]
            measured = max(pool["peak"] for pool in pools if pool["is_card"] == self._on_gpus) / GIB
            peaks[name] = read_json(run.folder / PLAN)["gpu_peak_gib" if self._on_gpus else "host_peak_gib"], measured
        return memory_finding("a GPU" if self._on_gpus else "the host", peaks)


def sync_finding(route: str, checksums: Sequence[str], gaps: Sequence[float], largest_gap: float) -> Finding:
    """Judge a run by whether the engines' weights changed with each sync, and gave the trainers' log-probs."""
    changes = len(set(checksums))
    text = (
        f"From {route}: {changes} of {len(checksums)} syncs changed the weights. The engines' log-probs were within "
        f"{max(gaps):.2g} of the trainers' (allowed: {largest_gap:g})."
    )
    is_sound = changes == len(checksums) > 1 and all(gap <= largest_gap for gap in gaps)
    return Finding("ok", text) if is_sound else Finding("fail", text, _REPORT_IT)


def parity_finding(found: dict[str, float], expected: dict[str, float], tolerance: float) -> Finding:
    text = ", ".join(f"{key} {found[key]:.6g} against {value:.6g}" for key, value in expected.items())
    text += f" on one rank (allowed: {tolerance:.1%})."
    is_close = all(abs(found[key] - value) < tolerance * abs(value) for key, value in expected.items())
    return Finding("ok", text) if is_close else Finding("fail", text, _REPORT_IT)


def memory_finding(place: str, peaks: dict[str, tuple[float, float]]) -> Finding:
    """Compare planned and measured peaks, by run. A leak or a failed release has already ended its run."""
    lines = [f"{name}: {measured:.2f}, planned {planned:.2f}" for name, (planned, measured) in peaks.items()]
    text = "\n".join([f"The guard found nothing in these runs. Their peaks on {place}, in GiB:", *lines])
    if any(measured > _MOST_ABOVE_PLAN * planned for planned, measured in peaks.values()):
        return Finding("warn", text, f"The plan is too low here, so leave a job some room. {_REPORT_IT}")
    return Finding("ok", text)
