"""Stores a short run, for later releases to open: python -m tests.stored.make NAME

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
OUTPUTS = "--run-dir run --save saved --save-interval 2 --save-hf exported --save-debug-rollout-data {rollout_id}.pt"
SMALL = {"hidden_size": 8, "intermediate_size": 8, "head_dim": 4, "num_attention_heads": 2, "num_key_value_heads": 1}


def _without_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main(name):
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        make_random_checkpoint("tiny", folder / "model", vocab_size=272, **SMALL)
        rows = (json.dumps({"prompt": f"{number} + 1 =", "label": str(number + 1)}) for number in range(16))
        (folder / "prompts.jsonl").write_text("\n".join(rows))
        subprocess.run(runs.command("train.py", f"{FLAGS} {OUTPUTS}"), env=runs.environment(), cwd=folder, check=True)
        (folder / "flags.txt").write_text(FLAGS)
        for unread in "run/logs", "run/blank_draft", "saved/iter_0000002":
            shutil.rmtree(folder / unread)
        (folder / "run/report.html").unlink()
        (folder / "saved/latest_checkpointed_iteration.txt").write_text("1")
        with tarfile.open(Path(__file__).with_name(f"{name}.tar.xz"), "x:xz") as archive:
            archive.add(folder, ".", filter=_without_owner)


if __name__ == "__main__":
    main(*sys.argv[1:])
