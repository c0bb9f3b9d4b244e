"""A training step with LoRA, beside full training and PEFT on compiled transformers. It takes a GPU if there is one.

usage: python -m benchmarks.lora_step --hf-checkpoint MODEL [--length N] [--wait] [FLAGS of `slime train`]

A step has 16 x N tokens, and includes the optimizer. MODEL gives only the shape. With --wait, the benchmark reads a
line from its input once it has compiled PEFT's layer, so that other jobs can leave the GPU first.
"""

import argparse
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, NamedTuple
from unittest import mock

import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.runs import seconds
from benchmarks.shards import DEVICE, draw_weights, random_shard
from benchmarks.training import Rig
from slime.config import Config, parse_config
from slime.memory.limits import find_limits
from slime.memory.process import clear_memory
from slime.memory.sizes import OPTIMIZER_PIECE
from slime.trainer.adam_state import AdamState, State
from slime.trainer.process_group import join

RANK, REUSED_PIECES = 32, 8


class Shape(NamedTuple):
    length: int  # of a sample
    together: int  # samples in a micro-batch
    samples: int  # in a step


class ReusedAdamState(AdamState):
    """Streams as many bytes as the whole state on the host would, but from a small buffer: pinning 76 GiB is slow."""

    def __init__(self, dtypes: dict[str, str], length: int, device: torch.device, on_host: bool) -> None:
        super().__init__(dtypes, REUSED_PIECES * OPTIMIZER_PIECE if on_host else length, device, on_host)

    def of(self, span: slice) -> State:
        start = span.start // OPTIMIZER_PIECE % REUSED_PIECES * OPTIMIZER_PIECE if self.on_host else span.start
        return super().of(slice(start, start + span.stop - span.start))


def our_steps(flags: list[str], shapes: Sequence[Shape]) -> Iterator[str]:
    length, micro_batch = max(shape.length for shape in shapes), max(shape.length * shape.together for shape in shapes)
    with (
        mock.patch.multiple("slime.trainer.learner", AdamState=ReusedAdamState, load_weights=draw_weights),
        mock.patch("slime.trainer.reference.load_weights", draw_weights),
        mock.patch("benchmarks.training.find_limits", lambda *given: replace(find_limits(*given), host=sys.maxsize)),
    ):
        own = f"--n-samples-per-prompt {shapes[0].samples} --defer-optimizer-step off"
        rig = Rig([*flags, *own.split()], 1, length - 1, micro_batch)
    actor, optimizing = rig.trainer.actor, []
    step = actor.optimizer.step

    def timed_step() -> Any:
        results = []
        optimizing.append(seconds(lambda: results.append(step())))
        return results[0]

    vars(actor.optimizer)["step"] = timed_step
    try:
        for shape in shapes:
            for samples in shape.together, shape.samples:  # the first warms up
                sizes = {"n_samples_per_prompt": samples, "global_batch_size": samples}
                config = rig.config.updated(**sizes, max_tokens_per_gpu=shape.together * shape.length)
                batch = random_shard(config, rig.sources.spec, 1, shape.length - 1)
                taken = seconds(functools.partial(rig.trainer.train, 0, batch))
            yield f"{taken:.3f} s | {optimizing[-1]:.3f} s in the optimizer"
    finally:  # autograd's hooks may keep the model alive
        actor.gradients.release()
        for tensor in actor.model.tensors.values():
            tensor.untyped_storage().resize_(0)


def peft_steps(config: Config, shapes: Sequence[Shape], **changes: int) -> Iterator[str]:
    """Time PEFT at its fastest: adapters and their gradients in the model's dtype, and no recomputation."""
    sizes = AutoConfig.from_pretrained(str(config.checkpoint.hf_checkpoint))
    sizes.update(changes)
    options = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear")
    with DEVICE:
        model = AutoModelForCausalLM.from_config(sizes, dtype=config.training.dtype)
        wrapped = peft.get_peft_model(model, options, autocast_adapter_dtype=False).train()
    wrapped.enable_input_require_grads()  # so that the first layer needs no graph of its own
    for layer in model.model.layers:
        layer.compile(dynamic=False)
    adam = torch.optim.AdamW([item for item in model.parameters() if item.requires_grad], 1e-5, fused=True)

    def step(micro_batches: torch.Tensor) -> None:
        for rows in micro_batches:
            wrapped(rows, labels=rows, use_cache=False).loss.backward()
        adam.step()
        adam.zero_grad()

    for length, together, samples in shapes:
        clear_memory()
        micro_batches = torch.randint(sizes.vocab_size, (samples // together, together, length), device=DEVICE)
        try:
            step(micro_batches[:1])
            result = f"{seconds(functools.partial(step, micro_batches)):.3f} s |"
        except torch.OutOfMemoryError:
            result = "out of memory |"
        yield result


def show(name: str, steps: Callable[[Sequence[Shape]], Iterator[str]], shapes: Sequence[Shape]) -> None:
    clear_memory()
    try:
        for shape, result in zip(shapes, steps(shapes), strict=True):
            print(f"| {name} | {shape.together} x {shape.length} tokens in a pass | {result} |", flush=True)
    except RuntimeError as error:  # the others' times are still of use
        print(f"| {name} | failed: {error!r} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--length", type=int, default=4096)
    parser.add_argument("--wait", action="store_true")
    options, flags = parser.parse_known_args()
    shapes = Shape(options.length, 1, 16), Shape(options.length, 2, 16), Shape(options.length // 2, 4, 32)
    join(torch.distributed.HashStore(), 0, 1, DEVICE, timedelta(minutes=10))
    config = parse_config([*flags, "--debug-train-only", "--rollout-batch-size", "1"])
    list(peft_steps(config, shapes, num_hidden_layers=1, vocab_size=512, pad_token_id=0))
    clear_memory()
    if options.wait:
        print("Compiled. Press Enter to start timing.", flush=True)
        sys.stdin.readline()
    # With larger micro-batches, full training of an 8B model would have to recompute.
    show("full training", functools.partial(our_steps, flags), shapes[:1])
    show("LoRA", functools.partial(our_steps, [*flags, *f"--lora-rank {RANK} --lora-alpha {RANK}".split()]), shapes)
    show("PEFT, compiled", functools.partial(peft_steps, config), shapes)


if __name__ == "__main__":
    main()
