"""What a round's images cost with 8 responses to a prompt, beside 1: the pixels in transit, and the tower's time.

usage: python -m benchmarks.vision --hf-checkpoint MODEL [--side PIXELS] [--prompts N] [FLAGS of `slime train`]

Each sample has a copy of its own of the pixels, as a plugin may make them, and a micro-batch of its own, unless the
flags say otherwise. It takes a GPU if there is one. On a CPU, the times are CPU seconds.
"""

import argparse
import gc
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any
from unittest import mock

import torch

from benchmarks.runs import seconds
from benchmarks.shards import DEVICE, on_device
from slime.checkpoint.sources import find_sources
from slime.config import parse_config
from slime.core.batch import Batch
from slime.core.sample import Sample
from slime.data.schedule import split_round
from slime.data.train_data import build_train_data, tensorize
from slime.layers import VisionTower
from slime.memory.sizes import Placement
from slime.trainer.process_group import join
from slime.trainer.trainer import Trainer
from slime.transport.packing import PackedShard

RESPONSE, REPEATS = 16, 3


def round_of(tower: VisionTower, prompts: int, size: int, side: int, dtype: torch.dtype) -> Batch:
    grid, samples = (side // tower.patch_shape[-1],) * 2, list[Sample]()
    for group in range(prompts):
        pixels = torch.randn(grid[0] * grid[1], tower.patch_values, dtype=dtype)
        for _ in range(size):
            tokens = [*tower.tokens.of_image(grid), *torch.randint(256, (1 + RESPONSE,)).tolist()]
            samples.append(Sample(group, len(samples), tokens=tokens, response_length=RESPONSE))
            inputs = {"pixel_values": pixels.clone(), "image_grid_thw": torch.tensor([(1, *grid)])}
            samples[-1].multimodal_train_inputs = inputs
    rewards = [(-1.0) ** index for index in range(len(samples))]
    return build_train_data(samples, list(map(tensorize, samples)), rewards, rewards)


def cpu_seconds(work: Callable[[], object]) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def measure(flags: list[str], prompts: int, size: int, side: int) -> tuple[int, float]:
    """Return the bytes of pixels in a round's shard, and the least seconds that the tower takes of a round."""
    fixed = f"""--debug-train-only --actor-num-gpus-per-node 1 --multimodal-keys {{}} --rollout-batch-size {prompts}
        --n-samples-per-prompt {size}"""
    config = parse_config([*fixed.split(), *flags])
    sources, times = find_sources(config), list[float]()
    trainer = Trainer(config, sources, Placement(), DEVICE)
    trainer.build(100)
    assert sources.spec.tower
    data = round_of(sources.spec.tower, prompts, size, side, getattr(torch, config.training.dtype))
    [shard] = split_round(data, config, sources.spec.forward_flops)
    without_pixels = PackedShard(shard | {"multimodal_train_inputs": [None] * prompts * size})

    def timed(work: Callable[[Any], None]) -> Callable[[Any], None]:
        def run(images: Any) -> None:
            times[-1] += (cpu_seconds if DEVICE.type == "cpu" else seconds)(lambda: work(images)) if images else 0

        return run

    features: Any = trainer.actor.model.image_features
    with mock.patch.multiple(features, _compute=timed(features._compute), _release=timed(features._release)):
        for rollout_id in range(1 + REPEATS):
            times.append(0)
            trainer.train(rollout_id, on_device(shard))
    return PackedShard(shard).nbytes - without_pixels.nbytes, min(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--side", type=int, default=768)
    parser.add_argument("--prompts", type=int, default=4)
    args, flags = parser.parse_known_args()
    join(torch.distributed.HashStore(), 0, 1, DEVICE, timedelta(minutes=10))
    results = []
    for size in 1, 8:
        results.append(measure(flags, args.prompts, size, args.side))
        print(f"n = {size}: {results[-1][0]:,} bytes of pixels, {results[-1][1]:.3f} s in the tower", flush=True)
        gc.collect()
    ratios = [many / one for one, many in zip(*results, strict=True)]
    print(f"n = 8 against n = 1: {ratios[0]:.3f} times the bytes, {ratios[1]:.2f} times the tower's time")


if __name__ == "__main__":
    main()
