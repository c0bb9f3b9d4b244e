"""Writes run folders with the library's own writers, in the order in which a run does, but without its minutes."""

import json
import re
from dataclasses import asdict
from html import unescape

from slime.commands.report import main
from slime.config import parse_config
from slime.core.sample import Sample
from slime.core.units import GIB
from slime.memory.snapshot import FORMAT_VERSION, START, PoolSnapshot, Snapshot, pool_name
from slime.observability.run_folder import RunFolder
from slime.observability.samples import pick_extremes

FLAGS = """--hf-checkpoint models/tiny --prompt-data prompts.jsonl --rm-type math --colocate --num-rollout 10
    --rollout-batch-size 2 --n-samples-per-prompt 2"""
HOSTILE = (
    "\n</pre><script>window.planted = 1</script><img src=missing.png onerror='window.planted = 1'>\"{{ 7 * 7 }}"
    "[bold red]\x1b]0;title\x07\x1b[2J\x9b\r\u202e\x00\ud800 \u00e9\u4e2d"
)
SPELT_OUT = HOSTILE.partition("\x1b")[0] + r"\x1b]0;title\x07\x1b[2J\x9b\r\u202e\x00\ud800" + " \u00e9\u4e2d"


class Writer:
    def __init__(self, path, flags="", nodes=1, gpus=1):
        self.folder = RunFolder(parse_config(f"{FLAGS} {flags} --run-dir {path}".split()))
        self.path, self._nodes, self._gpus = path, nodes, gpus
        sizes = {"generate": (60, 20), "reference": (71, 20), "train": (70, 21), "sync": (50, 20)}
        phases = [{"name": name, "gpu_gib": gpu, "host_gib": host} for name, (gpu, host) in sizes.items()]
        self.folder.write("plan.json", {"gpu_limit_gib": 79, "host_limit_gib": 100, "phases": phases})
        self.read_memory(START, "start", 10)

    def round(self, index, reward=0.5, steps=({},), score=None, gpu_gib=65, **seconds):
        self.folder.log_metrics({"rollout/raw_reward": reward, "rollout/step": index})
        self.read_memory(index, "generate", 55)
        for step, values in enumerate(steps, index * len(steps)):
            self.folder.log_metrics({"train/loss": 0.1, "train/step": step} | values)
        self.read_memory(index, "train", gpu_gib)
        if score is not None:
            self.evaluate(index, score)
        seconds = {"rollout": 3, "train": 6, "handover": 1, "step": 10} | seconds
        times = {f"perf/{name}_time": value for name, value in seconds.items()}
        self.folder.log_metrics(times | {"rollout/step": index})

    def evaluate(self, step, score):
        others = {"eval/math/response_len/mean": 9, "eval/math-truncated_ratio": 1, "eval/math-pass@2": 1}
        self.folder.log_metrics({"eval/math": score, **others, "eval/step": step})

    def read_memory(self, index, phase, gpu_gib):
        """The last GPU of the last node has `gpu_gib`, and each before it 1 GiB less."""
        places = [(f"node-{node}", str(gpu)) for node in range(self._nodes) for gpu in range(self._gpus)]
        sizes = {place: gpu_gib - rank for rank, place in enumerate(reversed(places))}
        sizes |= {(f"node-{node}", None): 19 for node in range(self._nodes)}
        pools = {
            pool_name(node, gpu): PoolSnapshot(
                gpu is not None, GIB, GIB, gib * GIB, {"trainer-0": (gib - 2) * GIB, "engine-0": 2 * GIB}
            )
            for (node, gpu), gib in sizes.items()
        }
        self.folder.append("memory.jsonl", Snapshot(index, phase, {}, pools).to_json())

    def judge(self, index, violation):
        record = {"format_version": FORMAT_VERSION, "round": index, "verdict": asdict(violation)}
        self.folder.append("memory.jsonl", record)

    def keep_samples(self, index, text="text"):
        samples = [Sample(prompt=text, response=text, label=text), Sample(prompt="other", response="wrong")]
        self.folder.samples.add(pick_extremes(index, samples, [1, 0]))


class Report:
    """What the report.html of a folder says."""

    def __init__(self, folder):
        self.html = (folder / "report.html").read_text()
        body = re.sub(r"<(style|script|title)>.*?</\1>", "", self.html, flags=re.DOTALL)
        self.text = " ".join(unescape(re.sub(r"<[^>]*>", " ", body)).split())
        plots = re.findall(r'aria-label="(.*?), by round" data-hover="(.*?)"', self.html)
        self.charts = {title: {row[1]: row[2:] for row in json.loads(unescape(data))["rows"]} for title, data in plots}


def remade(folder):
    assert main([str(folder)]) == 0
    return Report(folder)
