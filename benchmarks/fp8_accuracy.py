"""Measures what FP8 does to log-probs and to the gradient, on a model's own samples. It runs on a CPU.

usage: python -m benchmarks.fp8_accuracy --hf-checkpoint MODEL [--response N]

Each engine answers 8 open questions, and each trainer scores both sets. The gradient is the policy
gradient on the bfloat16 engine's samples, with advantages of 1 and -1 in turn.
"""

import argparse
import gc
import tempfile
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import torch
from transformers import AutoTokenizer

from benchmarks.shards import DEVICE, shard_of
from benchmarks.training import SAMPLES, UNUSED_OPTIMIZER, Rig
from slime.algorithms.objectives import Objectives
from slime.checkpoint.hub import model_folder
from slime.core.sample import Sample
from slime.engines.client import EngineClient
from slime.engines.process import EngineProcess
from slime.engines.spec import EngineSpec
from slime.trainer.passes import accumulate_gradients, first_outputs
from slime.trainer.process_group import join
from slime.trainer.shard import open_shard
from slime.trainer.steps import plan_steps

_QUESTIONS = (
    "Why is the sky blue?",
    "Write a Python function that tells whether a number is prime, and explain it.",
    "A train covers 180 km in 2 hours. How far does it get in 5 hours? Reason step by step.",
    "Tell a story about a lighthouse keeper.",
    "How do vaccines work?",
    "What led to the fall of the Roman Empire?",
    "Give a recipe for vegetable soup.",
    "Write a letter that asks a landlord to repair the heating.",
)
_TRAINERS = {
    "bfloat16": "--bf16",
    "FP8": "--bf16 --fp8-format e4m3",
    "FP8 backward only": "--bf16 --fp8-format e4m3 --no-fp8-forward",
    "float32": "--fp32",
}
_LONGEST_PROMPT = 128
_ADVANTAGES = [(-1.0) ** index for index in range(SAMPLES)]


def sampled(folder: Path, fp8: bool, length: int) -> list[Sample]:
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def answer(index: int) -> Sample:
        chat = [{"role": "user", "content": _QUESTIONS[index]}]
        prompt = tokenizer.encode(tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False))
        options = {"temperature": 1.0, "max_new_tokens": length, "sampling_seed": index}
        reply = engine.post("generate", input_ids=prompt, sampling_params=options, return_logprob=True)
        log_probs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
        tokens = prompt + reply["output_ids"]
        return Sample(
            index=index, group_index=0, tokens=tokens, response_length=len(log_probs), rollout_log_probs=log_probs
        )

    with tempfile.TemporaryDirectory() as logs, ThreadPoolExecutor(SAMPLES) as pool:
        process = EngineProcess(EngineSpec("embedded", folder, dtype="bfloat16", fp8=fp8), Path(logs, "engine.log"))
        try:
            engine = EngineClient(process.wait_until_ready(600), 1800)
            return list(pool.map(answer, range(SAMPLES)))
        finally:
            process.stop()


def measure(name: str, flags: list[str], by_engine: dict[str, list[Sample]], length: int) -> torch.Tensor:
    """Print a trainer's log-prob gap to each engine, and return its gradient."""
    rig = Rig([*flags, *UNUSED_OPTIMIZER.split()], _LONGEST_PROMPT, length, SAMPLES * (_LONGEST_PROMPT + length))
    config, spec, policy = rig.config, rig.sources.spec, rig.trainer.actor.policy
    for engine, samples in by_engine.items():
        data = open_shard(shard_of(config, spec, samples, _ADVANTAGES), config, spec)
        steps = plan_steps(data, config, spec)
        theirs = torch.cat([torch.as_tensor(own) for own in data.pop("rollout_log_probs")])
        gap = (torch.cat(first_outputs(policy, steps, data)) - theirs).abs().mean()
        print(f"| trainer {name} | engine {engine} | log-prob gap {gap:.3f} | {len(theirs)} tokens |", flush=True)
    data["advantages"] = [
        reward * torch.ones_like(mask) for reward, mask in zip(data["rewards"], data["loss_masks"], strict=True)
    ]
    accumulate_gradients(policy, steps[0], data, Objectives(config, config.flat()).policy)
    return torch.cat([flat.grad_data for flat in policy.flats])


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__, allow_abbrev=False)
    parser.add_argument("--hf-checkpoint", required=True)
    parser.add_argument("--response", type=int, default=64)
    options = parser.parse_args()
    folder = model_folder(options.hf_checkpoint, "--hf-checkpoint")
    by_engine = {name: sampled(folder, name == "FP8", options.response) for name in ("FP8", "bfloat16")}
    join(torch.distributed.HashStore(), 0, 1, DEVICE, timedelta(minutes=10))
    gradients = {}
    for name, flags in _TRAINERS.items():
        gradients[name] = measure(name, ["--hf-checkpoint", str(folder), *flags.split()], by_engine, options.response)
        gc.collect()
    plain = gradients.pop("bfloat16").double()
    for name, gradient in gradients.items():
        cosine = torch.cosine_similarity(gradient.double(), plain, 0)
        print(f"| gradient in {name} | cosine with bfloat16's {cosine:.4f} |")


if __name__ == "__main__":
    main()
