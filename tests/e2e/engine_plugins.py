"""Plugins for runs with a frozen model, and with a sync through files."""

import json
from pathlib import Path

import torch.distributed as dist

from slime.rollout.sglang_rollout import get_model_url
from slime.utils.http_utils import post
from tests.plugins import even_tokens

QUESTION = [5, 300, 17, 260]


async def ask_the_judge(args, sample):
    """Notes the frozen model's reply to a fixed prompt."""
    params = {"temperature": 0, "max_new_tokens": 3, "ignore_eos": True}
    body = {"input_ids": QUESTION, "sampling_params": params, "return_logprob": True}
    reply = await post(get_model_url(args, "judge"), body)
    with Path(args.run_dir, "judged.jsonl").open("a") as file:
        print(json.dumps(reply), file=file)
    return await even_tokens(args, sample)


def note_the_files(args, version_dir, rollout_engines):
    folder = Path(version_dir)
    note = {"rank": dist.get_rank(), "folder": folder.name, "engines": [engine.name for engine in rollout_engines]}
    with Path(args.run_dir, "written.jsonl").open("a") as file:
        print(json.dumps(note | {"files": len(list(folder.glob("*.safetensors")))}), file=file)
