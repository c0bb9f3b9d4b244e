"""Times a batch from per-sample arrays in the producer to usable tensors in a trainer, and prints Markdown tables.

The baseline is THUDM/slime's method: a torch tensor per field of each sample, all in one `ray.put`. Each method starts
from its own conversion of the samples, which is not timed. The clock is the driver's, so Ray's calls count too.
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

sys.path.insert(0, str(Path(__file__).parents[1]))

import numpy as np
import psutil
import ray
import torch

from slime.core.batch import COLUMNS
from slime.core.errors import UsageError
from slime.core.sample import Sample
from slime.core.units import MIB
from slime.data.train_data import build_train_data, tensorize
from slime.memory.heap import trim_heap
from slime.ray.cluster import private_cluster
from slime.transport import BatchReceiver, BatchSender, actor_options, check_transport

TRANSPORTS = ("object-store", "nixl")
PER_TOKEN = ("tokens", "loss_masks", "rollout_log_probs", "rollout_routed_experts")
LAYERS, TOP_K = 48, 8  # Qwen3-30B-A3B's routing
CHECK_EVERY = 16  # samples
ENOUGH_SECONDS = 3  # of one measurement, after which two transfers will do


class Case(NamedTuple):
    samples: int
    routed: bool = False
    baseline: bool = True

    def __str__(self) -> str:
        return f"{self.samples:,} samples" + (" with routed experts" if self.routed else "")


def make_round(case: Case) -> dict[str, Any]:
    numbers = np.random.default_rng(0)
    routes = numbers.integers(128, size=(4608 + case.samples if case.routed else 0, LAYERS, TOP_K), dtype=np.int32)
    samples = []
    for index, length in enumerate(numbers.integers(3584, 4608, case.samples).tolist()):
        response = length - 128
        sample = Sample(index=index, group_index=index // 8, response_length=response)
        vars(sample).update(
            tokens=numbers.integers(150_000, size=length, dtype=np.int32),
            rollout_log_probs=-numbers.random(response, np.float32),
        )
        if case.routed:
            sample.rollout_routed_experts = routes[index : index + length - 1]
        samples.append(sample)
    return build_train_data(samples, [tensorize(sample) for sample in samples], *[[0.0] * case.samples] * 2)


def per_sample_tensors(data: dict[str, Any], every: int) -> dict[str, Any]:
    dtypes = {name: getattr(torch, COLUMNS[name].dtype or "int32") for name in PER_TOKEN if name in data}
    return data | {name: [torch.tensor(row, dtype=dtypes[name]) for row in data[name][::every]] for name in dtypes}


def checksums(batch: dict[str, Any], every: int) -> list[int]:
    return [int(tensor.view(torch.int32).sum()) for name in PER_TOKEN for tensor in batch.get(name, [])[::every]]


class End:
    """The producer or the trainer."""

    def __init__(self, transport: str, device: str) -> None:
        self.transport, self.device = transport, device
        self.sender, self.receiver = BatchSender(transport), BatchReceiver(transport, device)
        self.batch: dict[str, Any] = {}

    def prepare(self, case: Case, ours: bool) -> list[int]:
        data = make_round(case)
        self.batch = data if ours else per_sample_tensors(data, every=1)
        return checksums(per_sample_tensors(data, every=CHECK_EVERY), every=1)

    def send(self, ours: bool) -> list[Any]:
        if ours:
            return self.sender.send(0, [self.batch])
        return [ray.put(self.batch, _tensor_transport="nixl" if self.transport == "nixl" else None)]

    def receive(self, tickets: list[Any], ours: bool) -> None:
        if ours:
            self.batch = self.receiver.receive(tickets[0])
        else:
            self.batch = ray.get(tickets[0], timeout=60)
            for name in self.batch.keys() & PER_TOKEN:
                self.batch[name] = [tensor.to(self.device, non_blocking=True) for tensor in self.batch[name]]
        if self.device == "cuda":
            torch.cuda.synchronize()

    def release(self) -> None:
        self.sender.release(0)

    def take_summary(self) -> tuple[int, list[int]]:
        batch, self.batch = self.batch, {}
        nbytes = sum(tensor.nbytes for name in PER_TOKEN for tensor in batch.get(name, []))
        return nbytes, checksums(batch, CHECK_EVERY)

    def memory(self) -> int:
        """Private resident bytes and bytes on the GPU, without the samples themselves."""
        self.batch = {}
        trim_heap()
        usage = psutil.Process().memory_info()
        return usage.rss - getattr(usage, "shared", 0) + (torch.cuda.memory_allocated() if self.device == "cuda" else 0)

    def copy_seconds(self, nbytes: int, device: str) -> float:
        source = torch.ones(nbytes, dtype=torch.uint8, pin_memory=device == "cuda")
        target = torch.ones(nbytes, dtype=torch.uint8, device=device)
        if device == "cuda":
            return statistics.median(timed(lambda: target.copy_(source)) for _ in range(5))
        return statistics.median(timed(lambda: np.copyto(target.numpy(), source.numpy())) for _ in range(5))


def timed(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def wait(references: Any) -> Any:
    return ray.get(references, timeout=120)


class Link:
    def __init__(self, transport: str, device: str) -> None:
        self.transport = transport
        # The trainer sees the GPU whether or not Ray has found it.
        environment = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
        actor = ray.remote(num_cpus=0, runtime_env=environment, **actor_options(transport))(End)
        self.producer, self.trainer = actor.remote(transport, "cpu"), actor.remote(transport, device)

    def measure(self, case: Case, ours: bool, repeats: int) -> tuple[float, int]:
        """The median seconds, which leaves out the cold first transfer, and the bytes at the trainer."""
        expected = wait(self.producer.prepare.remote(case, ours))
        times: list[float] = []
        while len(times) < repeats and (len(times) < 2 or sum(times) < ENOUGH_SECONDS):
            times.append(timed(lambda: wait(self.trainer.receive.remote(wait(self.producer.send.remote(ours)), ours))))
            (nbytes, arrived), _ = wait([self.trainer.take_summary.remote(), self.producer.release.remote()])
            if arrived != expected:
                sys.exit(f"{case} arrived changed over {self.transport}.")
        return statistics.median_low(times), nbytes

    def memory(self) -> int:
        return sum(wait([self.producer.memory.remote(), self.trainer.memory.remote()]))


def print_table(header: list[str], rows: list[list[str]]) -> None:
    print()
    for row in header, ["---"] * len(header), *rows:
        print(f"| {' | '.join(row)} |", flush=True)


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.1f}"


def run(device: str, cases: list[Case]) -> None:
    speed, growth = [], []
    links = [Link(transport, device) for transport in TRANSPORTS]
    wait([link.trainer.receive.remote(link.producer.send.remote(True), True) for link in links])  # all start at once
    wait([link.producer.release.remote() for link in links])
    for link in links:
        idle, ours = link.memory(), {}
        for case in cases:  # in rising size, so that the buffers fit each
            seconds, _ = ours[case] = link.measure(case, ours=True, repeats=7)
            memory = link.memory() - idle
            print(f"{link.transport}, {case}: {ms(seconds)} ms, {memory / MIB:.0f} MiB", file=sys.stderr)
            if not case.routed:
                per_sample = [f"{seconds / case.samples * 1e6:.1f}", f"{memory / case.samples / 1024:.0f}"]
                growth.append([link.transport, f"{case.samples:,}", ms(seconds), f"{memory / MIB:.0f}", *per_sample])
        for case in (case for case in cases if case.baseline):
            theirs, nbytes = link.measure(case, ours=False, repeats=3)
            seconds = ours[case][0]
            copies = [ms(wait(link.trainer.copy_seconds.remote(nbytes, to))) for to in sorted({"cpu", device})]
            ratio = f"{theirs / seconds:.1f}x"
            print(f"{link.transport}, {case}: {ms(theirs)} ms with per-sample tensors, {ratio}", file=sys.stderr)
            speed.append([link.transport, str(case), f"{nbytes / MIB:.0f}", ms(seconds), ms(theirs), ratio, *copies])
        for end in link.producer, link.trainer:
            ray.kill(end)
    header = ["Transport", "Batch", "MiB", "Packed, ms", "Per-sample tensors, ms", "Speed-up", "Memory copy, ms"]
    print_table(header + ["Copy to the GPU, ms"] * (device == "cuda"), speed)
    print_table(["Transport", "Samples", "ms", "Memory of both ends, MiB", "µs per sample", "KiB per sample"], growth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="Where the batch ends.")
    parser.add_argument("--quick", action="store_true", help="Batches of a 16th of the size.")
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none.")
    try:
        for transport in TRANSPORTS:
            check_transport(transport)
    except UsageError as error:
        parser.error(str(error))
    cases = [Case(512), Case(2048, baseline=False), Case(4096), Case(5120, baseline=False), Case(64, routed=True)]
    if args.quick:
        cases = [case._replace(samples=case.samples // 16) for case in cases]
    target = torch.cuda.get_device_name() if args.device == "cuda" else "host memory"
    print(f"{os.cpu_count()} cores, ending in {target}; torch {torch.__version__}, Ray {ray.__version__}", flush=True)
    start = time.perf_counter()
    with private_cluster():
        run(args.device, cases)
    print(f"\nThe whole run took {time.perf_counter() - start:.0f} s.", file=sys.stderr)


if __name__ == "__main__":
    main()
