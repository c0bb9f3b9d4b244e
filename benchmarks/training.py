"""Times one trainer on made-up samples, beside a baseline. It takes a GPU if there is one.

usage: python -m benchmarks.training KIND --hf-checkpoint MODEL [--prompt N] [--response N] [FLAGS of `slime train`]

  flops     forward and backward with the loss, beside transformers with each layer compiled
  sharing   a step on a group of 8 that share their prompt, beside one on 8 samples that do not
  draft     a round with --train-draft, and the share of it that the draft takes
"""

import argparse
import gc
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from statistics import median

import torch

from benchmarks.runs import seconds
from slime.algorithms.objectives import Objectives
from slime.backends.megatron_utils.passes import accumulate_gradients
from slime.backends.megatron_utils.process_group import join
from slime.backends.megatron_utils.shard import open_shard
from slime.backends.megatron_utils.steps import plan_steps
from slime.backends.megatron_utils.trainer import Trainer
from slime.config import parse_config
from slime.core.batch import Batch
from slime.core.sample import Sample
from slime.data.schedule import split_round
from slime.data.train_data import build_train_data, tensorize
from slime.memory.limits import find_limits
from slime.memory.plan import make_plan
from slime.memory.plan_text import plan_verdict
from slime.memory.workload import Workload
from slime.models.sources import find_sources, with_draft_folder

SAMPLES, REPEATS = 8, 3
DEVICE = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")


class Rig:
    def __init__(self, flags: list[str], prompt: int, response: int, micro_batch: int) -> None:
        self.prompt, self.response = prompt, response
        fixed = f"""--debug-train-only --actor-num-gpus-per-node 1 --rollout-batch-size 1 --use-dynamic-batch-size
            --n-samples-per-prompt {SAMPLES} --rollout-max-response-len {response} --max-tokens-per-gpu {micro_batch}"""
        self.config = config = parse_config([*fixed.split(), *flags])
        self.sources = sources = find_sources(config)
        plan = make_plan(Workload(config, sources.shape, sources.draft, prompt), find_limits(config, True))
        print(plan_verdict(plan), flush=True)
        with tempfile.TemporaryDirectory() as blank:
            self.trainer = Trainer(config, with_draft_folder(sources, config, Path(blank)), plan.placement, DEVICE)
        self.trainer.build(100)

    def batch(self, shares_prompt: bool) -> Batch:
        rows = torch.randint(self.sources.shape.vocab_size, (SAMPLES, self.prompt + self.response))
        if shares_prompt:
            rows[:, : self.prompt] = rows[0, : self.prompt].clone()
        rewards = [index - 3.5 for index in range(SAMPLES)]
        samples = [
            Sample(index=index, group_index=0, tokens=tokens, response_length=self.response, reward=rewards[index])
            for index, tokens in enumerate(rows.tolist())
        ]
        data = build_train_data(samples, list(map(tensorize, samples)), rewards, rewards)
        [shard] = split_round(data, self.config, self.sources.shape.forward_flops)
        for name, dtype in ("tokens", torch.int64), ("loss_masks", torch.int32):
            shard[name] = [torch.tensor(array, dtype=dtype, device=DEVICE) for array in shard[name]]
        return shard | {"rollout_mask_sums": torch.tensor(shard["rollout_mask_sums"], device=DEVICE)}


def typical(work: Callable[[], object]) -> float:
    work()
    return median(seconds(work) for _ in range(REPEATS))


def our_passes(rig: Rig) -> float:
    config, shape = rig.config, rig.sources.shape
    data = open_shard(rig.batch(shares_prompt=False), config, shape)
    data["advantages"] = [torch.ones_like(mask, dtype=torch.float32) for mask in data["loss_masks"]]
    [step], objective = plan_steps(data, config, shape), Objectives(config, config.flat()).policy
    return typical(lambda: accumulate_gradients(rig.trainer.actor.policy, step, data, objective))


def passes_of_transformers(folder: Path, dtype: str, length: int) -> float:
    """Its gradients have the dtype of the weights, which favours this side."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(DEVICE).train()
    for layer in model.model.layers:
        layer.compile()
    rows = torch.randint(model.config.vocab_size, (SAMPLES, 1, length), device=DEVICE)
    return typical(lambda: [model(row, labels=row, use_cache=False).loss.backward() for row in rows])


def flops(flags: list[str], prompt: int = 1, response: int = 4096) -> None:
    length = prompt + response - 1  # the last token is only a label
    rig = Rig([*flags, "--optimizer-cpu-offload"], prompt, response, length + 1)
    work, ours = 3 * SAMPLES * rig.sources.shape.forward_flops(length) / 1e12, our_passes(rig)
    print(f"| ours | {ours:.3f} s | {work / ours:.4g} TFLOP/s |", flush=True)
    model = rig.sources.hf_folder, rig.config.training.dtype
    del rig
    gc.collect()
    theirs = passes_of_transformers(*model, length)
    print(f"| transformers, compiled | {theirs:.3f} s | {work / theirs:.4g} TFLOP/s |")


def sharing(flags: list[str], prompt: int = 5500, response: int = 4096) -> None:
    rig = Rig(flags, prompt, response, 2 * prompt + SAMPLES * response)
    batches = rig.batch(shares_prompt=True), rig.batch(shares_prompt=False)
    shared, plain = (typical(lambda batch=batch: rig.trainer.train(0, batch)) for batch in batches)
    print(f"| shared | {shared:.3f} s | not shared | {plain:.3f} s | {plain / shared:.2f} times |")


def draft(flags: list[str], prompt: int = 512, response: int = 4096) -> None:
    """Odd rounds leave the draft alone."""
    rig = Rig([*flags, "--train-draft", "--draft-train-interval", "2"], prompt, response, prompt + response)
    batch = rig.batch(shares_prompt=True)
    learning, frozen = (typical(lambda index=index: rig.trainer.train(index, batch)) for index in (0, 1))
    print(f"| with the draft | {learning:.3f} s | without | {frozen:.3f} s | {learning / frozen - 1:+.1%} |")


def main() -> None:
    kinds = {kind.__name__: kind for kind in (flops, sharing, draft)}
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False, argument_default=argparse.SUPPRESS)
    parser.add_argument("kind", choices=kinds)
    parser.add_argument("--prompt", type=int)
    parser.add_argument("--response", type=int)
    options, flags = parser.parse_known_args()
    join(torch.distributed.HashStore(), 0, 1, DEVICE, timedelta(minutes=10))
    kinds[vars(options).pop("kind")](flags, **vars(options))


if __name__ == "__main__":
    main()
