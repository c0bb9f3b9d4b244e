"""Measures the peak memory and the time of both converters, beside the size of the model.

usage: python -m benchmarks.conversion [PRESET]      default: qwen3-0.6B; needs three times its size on the disk
"""

import os
import sys
import tempfile
import time
from pathlib import Path

from slime.core.units import MIB


def measure(*words: object) -> str:
    """Measure one converter. Its resident set counts mapped files too."""
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    began = time.perf_counter()
    child = os.posix_spawn(sys.executable, [sys.executable, *map(str, words)], os.environ, file_actions=quiet)
    _, status, usage = os.wait4(child, 0)
    if status:
        sys.exit(f"Failed: {words}")
    return f"{usage.ru_maxrss / 1024:6.0f} MiB {time.perf_counter() - began:6.1f} s"


def main(preset: str = "qwen3-0.6B") -> None:
    with tempfile.TemporaryDirectory() as folder:
        model, saved, export = (Path(folder, name) for name in ("model", "saved", "export"))
        measure("-m", "slime", "make-random-checkpoint", "--preset", preset, "--save", model)
        there = ["convert-hf-to-torch-dist", "--hf-checkpoint", model, "--save", saved]
        back = ["convert-torch-dist-to-hf", "--input-dir", saved, "--output-dir", export, "--origin-hf-dir", model]
        print(f"{preset:<26}{sum(path.stat().st_size for path in model.glob('*.safetensors')) / MIB:6.0f} MiB")
        print(f"{'imports alone':<26}{measure('-c', 'import slime.checkpoint.hf_export')}")
        for words in there, back:
            print(f"{words[0]:<26}{measure('-m', 'slime', *words)}")


if __name__ == "__main__":
    main(*sys.argv[1:])
