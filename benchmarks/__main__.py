"""Runs the GPU benchmarks, each beside its baseline, and prints the table of docs/performance.md.

usage: python -m benchmarks FOLDER [--only NAME...] [--tiny] [FLAGS of `slime train`]

Random checkpoints are made in FOLDER/models, and used again. Each call keeps its logs and its table in a new folder
within FOLDER. Every benchmark gets the FLAGS. --tiny rehearses, with tiny models, those that can run on a CPU.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.runs import ROOT, ROW


@dataclass(frozen=True)
class Benchmark:
    command: str  # a module and its arguments. MODEL stands for a checkpoint, and RUN for a new folder
    preset: str
    tiny_flags: str | None  # None if it needs a GPU
    tiny_preset: str = "tiny"
    overrides: dict[str, int] = field(default_factory=dict)  # of the preset's config


_MAKE_CHECKPOINT = """import json, pathlib, sys
from slime.checkpoint.random_checkpoint import make_random_checkpoint
make_random_checkpoint(sys.argv[1], pathlib.Path(sys.argv[2]), **json.loads(sys.argv[3]))"""
_FLOPS, _SHORT = "training flops --hf-checkpoint MODEL", "--prompt 8 --response 24"
_GENERATION = """generation --hf-checkpoint MODEL --run-dir RUN --colocate --actor-num-gpus-per-node 1 --num-rollout 3
    --rollout-batch-size 32 --n-samples-per-prompt 8 --rollout-max-response-len 1024 --use-dynamic-batch-size
    --max-tokens-per-gpu 16384 --custom-rm-path tests.plugins.even_tokens
    --prompt-data examples/quickstart/prompts.jsonl --input-key prompt"""
BENCHMARKS = {
    "dense": Benchmark(_FLOPS, "qwen3-4B", _SHORT),
    "moe": Benchmark(_FLOPS, "qwen3-30B-A3B", _SHORT, "tiny-moe", {"num_hidden_layers": 6}),
    "hybrid": Benchmark(_FLOPS, "qwen3.5-0.8B", _SHORT, "tiny-qwen3_5"),
    "fp8-training": Benchmark("training fp8 --hf-checkpoint MODEL", "qwen3-4B", _SHORT),
    "sharing": Benchmark("training sharing --hf-checkpoint MODEL", "qwen3-1.7B", _SHORT),
    "optimizer-step": Benchmark("optimizer_step", "qwen3-8B", "--preset tiny --length 64 --samples 4"),
    "generation": Benchmark(_GENERATION, "qwen3-1.7B", None),
    "fp8-rollout": Benchmark("fp8_rollout speed RUN", "qwen3-8B", None),
    "long-tail": Benchmark("continuous RUN --fp8 --seconds 450", "qwen3-4B", "--tiny --seconds 1"),
}


def run(benchmark: Benchmark, tiny: bool, flags: list[str], models: Path, log: Path) -> tuple[list[str], bool]:
    """Run a benchmark in a process of its own. Return its rows, and whether it succeeded."""
    preset, overrides = (benchmark.tiny_preset, {}) if tiny else (benchmark.preset, benchmark.overrides)
    label = "".join([preset, *(f",{key}={value}" for key, value in overrides.items())])
    paths = {"MODEL": models / label, "RUN": log.with_suffix("")}
    module, *words = f"{benchmark.command} {benchmark.tiny_flags if tiny else ''}".split()
    commands = [["-m", f"benchmarks.{module}", *(paths.get(word, word) for word in words), *flags]]
    if "MODEL" in words and not (paths["MODEL"] / "config.json").exists():
        commands.insert(0, ["-c", _MAKE_CHECKPOINT, preset, paths["MODEL"], json.dumps(overrides)])
    with log.open("w") as output:
        streams = {"stdout": output, "stderr": subprocess.STDOUT}
        failed = any(subprocess.call([sys.executable, "-u", *command], cwd=ROOT, **streams) for command in commands)
    lines = log.read_text(errors="replace").splitlines()
    rows = [f"| {label} {line.partition(ROW)[2]}" for line in lines if f"{ROW}| " in line]
    return rows, bool(rows) and not failed


def versions() -> str:
    found = []
    for package in "torch", "triton", "transformers", "megatron-core", "sglang", "fla-core":
        try:
            found.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            found.append(f"no {package}")
    return ", ".join(found)


def gpu_name() -> str:
    """Ask in another process, so that this one holds no GPU memory."""
    script = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    return subprocess.check_output([sys.executable, "-c", script], text=True).strip()


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS)
    parser.add_argument("--tiny", action="store_true")
    options, flags = parser.parse_known_args()
    able = [name for name, benchmark in BENCHMARKS.items() if not options.tiny or benchmark.tiny_flags is not None]
    names, folder = list(dict.fromkeys(options.only or able)), options.folder.absolute()
    if unable := [name for name in names if name not in able]:
        parser.error(f"{unable[0]} has no tiny form. Leave out --tiny, or choose among {', '.join(able)}.")
    if not ((gpu := gpu_name()) or options.tiny):
        parser.error("torch finds no GPU. Add --tiny to rehearse on a CPU.")
    folder.mkdir(parents=True, exist_ok=True)
    logs = Path(tempfile.mkdtemp(prefix=time.strftime("%Y%m%d-%H%M%S-"), dir=folder))
    table = [f"{gpu or 'CPU'}; {versions()}\n", "| Model | What | Ours | Baseline | Times as fast |", "|---" * 5 + "|"]
    failed = []
    for name in names:
        log = logs / f"{name}.log"
        print(f"Running {name}, with its output in {log}", file=sys.stderr, flush=True)
        rows, succeeded = run(BENCHMARKS[name], options.tiny, flags, folder / "models", log)
        table += rows
        if not succeeded:
            failed.append(name)
            table.append(f"| | {name} failed | | | |")
            print(*log.read_text(errors="replace").splitlines()[-5:], sep="\n", file=sys.stderr)
        (logs / "table.md").write_text("\n".join(table) + "\n")  # an interrupted call keeps what it has
    print(*table, sep="\n")
    if failed:
        sys.exit(f"error: {', '.join(failed)} failed. See the logs in {logs}.")


if __name__ == "__main__":
    main()
