"""SGLang with merged weights, beside SGLang serving the adapter. It takes a GPU if there is one.

usage: python -m benchmarks.lora_serving --hf-checkpoint MODEL [--samples N] [FLAGS of `slime train`]

It prints the log-prob gap to the trainer for adapters of several sizes, the time of an update, and the speed. On a CPU,
times are the engine's CPU seconds.
"""

import argparse
import contextlib
import functools
import json
import tempfile
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from statistics import fmean

import psutil
import torch
from safetensors.torch import save_file

from benchmarks.runs import seconds
from benchmarks.shards import DEVICE
from benchmarks.training import Rig
from slime.checkpoint.lora_source import PEFT_CONFIG, PEFT_PREFIX, PEFT_WEIGHTS
from slime.data.packing import Sequences, pack
from slime.engines.client import EngineClient
from slime.engines.process import EngineProcess
from slime.engines.spec import EngineSpec
from slime.models import ModelSpec
from slime.trainer.process_group import join
from slime.trainer.trainer import Trainer
from slime.weight_sync.colocated import WeightSender
from slime.weight_sync.source import WeightSource

RANK, SHORT_PROMPT, LONG_PROMPT, RESPONSE = 32, 16, 256, 32
UPDATE_SIZES = (0, 0.001, 0.01, 0.1)  # of an update's RMS, relative to that of the weights
TARGETS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
SERVES_ADAPTERS = {
    "load_format": ["auto"],
    "enable_lora": [],
    "max_lora_rank": [str(RANK)],
    "lora_target_modules": TARGETS,
    "max_loras_per_batch": ["2"],
    "lora_backend": ["csgmv" if DEVICE.type == "cuda" else "torch_native"],
}


def set_update_size(trainer: Trainer, spec: ModelSpec, size: float) -> None:
    """Draw each B anew, so that `B @ A` has this share of the RMS of the weight that it updates."""
    model, generator = trainer.actor.model, torch.Generator(DEVICE).manual_seed(0)
    for adapter in spec.adapters():
        base, a, b = (model.tensors[weight].data for weight in (adapter.base, adapter.a, adapter.b))
        b.normal_(generator=generator).mul_(size * base.float().std() / a.float().std() / RANK**0.5)


def write_adapter(trainer: Trainer, folder: Path) -> None:
    model = trainer.actor.model
    views = (item for weight in model.adapters.weights for item in weight.hf_views(model.tensors[weight].data).items())
    folder.mkdir()
    save_file({PEFT_PREFIX + hf.name: view.to("cpu", copy=True) for hf, view in views}, folder / PEFT_WEIGHTS)
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": TARGETS}
    (folder / PEFT_CONFIG).write_text(json.dumps(config))


def generate(engine: EngineClient, count: int, prompt: int, new: int, **request: str) -> list[tuple[list[int], list]]:
    """Return each sample's tokens, and the log-probs of those that are new."""
    engine.flush_cache()
    prompts = torch.randint(256, (count, prompt), generator=torch.Generator().manual_seed(0)).tolist()
    sampling = {"max_new_tokens": new, "ignore_eos": True, "temperature": 1.0}
    replies = engine.post("generate", input_ids=prompts, sampling_params=sampling, return_logprob=True, **request)
    entries = (reply["meta_info"]["output_token_logprobs"] for reply in replies)
    pairs = zip(prompts, entries, strict=True)
    return [(own + [entry[1] for entry in new], [entry[0] for entry in new]) for own, new in pairs]


@torch.no_grad()
def gap(trainer: Trainer, samples: list[tuple[list[int], list]]) -> float:
    """Return the mean distance of the trainer's log-probs from the engine's."""
    gaps = []
    for tokens, log_probs in samples:
        mask = torch.ones(len(log_probs), dtype=torch.int32, device=DEVICE)
        ours, _ = trainer.actor.model(pack(Sequences([torch.tensor(tokens, device=DEVICE)], [mask], [0]), [0]))
        gaps.append(float((ours.cpu() - torch.tensor(log_probs)).abs().mean()))
    return fmean(gaps)


def cost(process: EngineProcess, work: Callable[[], object]) -> float:
    def cpu_seconds() -> float:
        server = psutil.Process(process.pid)
        return sum(sum(each.cpu_times()[:2]) for each in (server, *server.children(recursive=True)))

    before, taken = cpu_seconds(), seconds(work)
    return taken if DEVICE.type == "cuda" else cpu_seconds() - before


def measure(way: str, process: EngineProcess, rig: Rig, samples: int, folder: Path) -> None:
    engine, trainer, request = EngineClient(process.wait_until_ready()), rig.trainer, dict[str, str]()
    sender = WeightSender(WeightSource(trainer.weight_shards(), rig.config.cluster.update_weight_buffer_size))
    for version, size in enumerate(UPDATE_SIZES, 1):
        set_update_size(trainer, rig.sources.spec, size)
        update: Callable[[], object] = functools.partial(sender.send, engine, version)
        if way == "served":
            write_adapter(trainer, adapter := folder / str(version))
            update = functools.partial(engine.post, "load_lora_adapter", lora_name=adapter.name, lora_path=str(adapter))
            request = {"lora_path": adapter.name}
        taken = cost(process, update)
        found = gap(trainer, generate(engine, samples, SHORT_PROMPT, RESPONSE, **request))
        print(f"| {way} | update of {size:.1%} | gap {found:.5f} | arrives in {taken:.2f} s |", flush=True)
    for kind, prompt, new in ("decode", SHORT_PROMPT, RESPONSE), ("prefill", LONG_PROMPT, 1):
        work = functools.partial(generate, engine, samples, prompt, new, **request)
        rate = samples * (prompt if new == 1 else new) / min(cost(process, work) for _ in range(2))
        print(f"| {way} | {kind} | {rate:.0f} tokens/s |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--samples", type=int, default=16)
    options, flags = parser.parse_known_args()
    join(torch.distributed.HashStore(), 0, 1, DEVICE, timedelta(minutes=10))
    lora = f"--lora-rank {RANK} --lora-alpha {RANK}".split()
    rig = Rig([*flags, *lora], SHORT_PROMPT, RESPONSE, SHORT_PROMPT + RESPONSE)
    model, dtype, given = rig.sources.hf_folder, rig.config.training.dtype, rig.config.sglang_options
    tokens = 2 * options.samples * LONG_PROMPT
    merging = EngineSpec("sglang", model, DEVICE.type, dtype, 0, tokens, options.samples, sglang_options=given)
    specs = {"merged": merging, "served": replace(merging, sglang_options=given | SERVES_ADAPTERS)}
    with tempfile.TemporaryDirectory() as name, contextlib.ExitStack() as stack:
        processes = {}
        for way, spec in specs.items():
            processes[way] = EngineProcess(spec, Path(name, f"{way}.log"), way)
            stack.callback(processes[way].stop)
        for process in processes.values():
            process.wait_until_ready()
        for way, process in processes.items():
            measure(way, process, rig, options.samples, Path(name))


if __name__ == "__main__":
    main()
