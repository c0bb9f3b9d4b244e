"""Watches the first GPU with nvidia-smi, which shares no code with the library's own measurements."""

import contextlib
import subprocess
import tempfile
from collections.abc import Iterator


@contextlib.contextmanager
def sampled_gpu_mib() -> Iterator[list[int]]:
    """Sample the GPU's used MiB every 10 ms. The list that it yields is filled when the block ends."""
    command = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits", "--loop-ms=10"]
    samples: list[int] = []
    with tempfile.TemporaryFile() as output:
        sampler = subprocess.Popen(command, stdout=output)
        try:
            yield samples
        finally:
            sampler.terminate()
            sampler.wait()
            output.seek(0)
            samples += [int(word) for word in output.read().split() if word.isdigit()]
