"""Stores a short run, for later releases to open: python -m tests.stored.make NAME [dense|moe|mix|lora]

Run it when a format gets a new version. An archive that is committed never changes.
"""

import json
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from tests import runs

# Paths are relative, so that the archive opens anywhere.
FLAGS = """--hf-checkpoint model --prompt-data prompts.jsonl --input-key prompt --label-key label --rollout-shuffle
    --custom-rm-path tests.plugins.even_tokens --colocate --rollout-batch-size 2 --n-samples-per-prompt 4
    --rollout-max-response-len 8 --lr 1e-2 --lr-decay-style constant --use-kl-loss --kl-loss-coef 0.01
    --train-draft --num-rollout 3"""
MOE_FLAGS = """--bf16 --actor-num-gpus-per-node 2 --expert-model-parallel-size 2 --use-rollout-routing-replay
    --advantage-estimator ppo --use-tis --num-steps-per-rollout 2"""
MIX_FLAGS = """--prompt-data prompts.jsonl@[:3] prompts.jsonl@[3:] --prompt-weights 0.7 0.3
    --prompt-options {"name":"few"} {"name":"many","input_key":"label"}"""
OUTPUTS = "--run-dir run --save saved --save-interval 2 --save-hf exported --save-debug-rollout-data {rollout_id}.pt"
SMALL = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_attention_heads": 2, "num_key_value_heads": 1}
# The preset, its changes, and the flags. Both experts of a layer get each token, so rounding cannot change a route.
RECIPES = {
    "dense": ("tiny", SMALL, FLAGS),
    "moe": ("tiny-moe", SMALL | {"num_experts": 2, "moe_intermediate_size": 8}, f"{FLAGS}\n    {MOE_FLAGS}"),
    "mix": ("tiny", SMALL, f"{FLAGS}\n    {MIX_FLAGS}"),
    "lora": ("tiny", SMALL, f"{FLAGS}\n    --lora-rank 2 --lora-alpha 6"),
}


def _without_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def _check_no_local_paths(folder):
    local = [str(path).encode() for path in (folder, runs.ROOT, sys.prefix)]
    for file in filter(Path.is_file, folder.rglob("*")):
        if any(path in file.read_bytes() for path in local):
            sys.exit(f"{file.relative_to(folder)} holds a path of this machine.")


def main(name, recipe="dense"):
    preset, changes, flags = RECIPES[recipe]
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        make_random_checkpoint(preset, folder / "model", vocab_size=272, **changes)
        rows = (json.dumps({"prompt": f"{number} + 1 =", "label": str(number + 1)}) for number in range(16))
        (folder / "prompts.jsonl").write_text("\n".join(rows))
        subprocess.run(runs.command("train.py", f"{flags} {OUTPUTS}"), env=runs.environment(), cwd=folder, check=True)
        (folder / "flags.txt").write_text(flags)
        for unread in "run/logs", "run/blank_draft":
            shutil.rmtree(folder / unread)
        (folder / "run/report.html").unlink()
        for tracker in list(folder.rglob("latest_checkpointed_iteration.txt")):  # the critic has its own
            shutil.rmtree(tracker.with_name("iter_0000002"))
            tracker.write_text("1")
        for record in *folder.rglob("lora.json"), *folder.rglob("adapter_config.json"):  # as if the base had moved
            record.write_text(record.read_text().replace(str(folder), "/moved"))
        _check_no_local_paths(folder)
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "x:xz") as archive:
            archive.add(folder, ".", filter=_without_owner)


if __name__ == "__main__":
    main(*sys.argv[1:])
