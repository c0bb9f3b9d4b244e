"""Times what a job's control plane computes, as the cluster and the round grow together. Needs only config.json.

python -m benchmarks.scale deepseek-ai/DeepSeek-R1
"""

import argparse
import itertools
import random
import time
from collections.abc import Callable

import numpy as np

from slime.checkpoint.hub import model_folder
from slime.config import Config, parse_config
from slime.core.batch import COLUMNS, Batch
from slime.core.units import GIB
from slime.data.schedule import split_round
from slime.memory.plan import Limits, make_plan
from slime.memory.search import LayoutSearch
from slime.memory.suggestions import suggestions
from slime.memory.workload import Workload
from slime.models import ModelSpec, load_spec

_SAMPLES_PER_GPU, _GROUP_SIZE, _PROMPT_TOKENS = 32, 8, 512
_LIMITS = Limits(gpu=79 * GIB, host=2000 * GIB)
_JOB = f"""--colocate --actor-num-gpus-per-node 8 --n-samples-per-prompt {_GROUP_SIZE} --num-steps-per-rollout 4
    --rollout-max-response-len 32768 --use-kl-loss --balance-data"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder with a config.json, or a name on the hub")
    parser.add_argument("--gpus", type=int, nargs="+", default=[64, 128, 256, 512])
    parser.add_argument(
        "--layout",
        default="""--tensor-model-parallel-size 8 --pipeline-model-parallel-size 4 --decoder-last-pipeline-num-layers 13
        --context-parallel-size 2 --expert-model-parallel-size 16 --expert-tensor-parallel-size 1
        --use-dynamic-batch-size --max-tokens-per-gpu 16384 --rollout-num-gpus-per-engine 8""",
    )
    args = parser.parse_args()
    folder = model_folder(args.model, "model", ("config.json",))
    for gpus in args.gpus:
        flags = f"{_JOB} --actor-num-nodes {gpus // 8} --rollout-batch-size {gpus * _SAMPLES_PER_GPU // _GROUP_SIZE}"
        fixed, free = (parse_config(f"{flags} {own}".split(), gpu_count=8) for own in (args.layout, "--auto-layout"))
        for name, work in _tasks(fixed, free, load_spec(folder)).items():
            start = time.process_time()
            outcome = work()
            print(f"{gpus:>5} GPUs  {name:<12}{time.process_time() - start:7.2f} s of CPU  {outcome}", flush=True)


def _tasks(fixed: Config, free: Config, spec: ModelSpec) -> dict[str, Callable[[], str]]:
    workload, train_data = Workload(fixed, spec, None, _PROMPT_TOKENS), _round(fixed)

    def plan() -> str:
        return "fits" if make_plan(workload, _LIMITS).fits else "does not fit"

    def suggest() -> str:
        """The worst case: with so little memory, nothing helps."""
        return f"{len(suggestions(make_plan(workload, Limits(20 * GIB, _LIMITS.host)))) - 1} found"

    def search() -> str:
        ranked = LayoutSearch(Workload(free, spec, None, _PROMPT_TOKENS), _LIMITS).ranked()
        return f"{len(list(itertools.islice(ranked, 5)))} ranked"

    def schedule() -> str:
        shards = split_round(train_data, fixed, spec.forward_flops)
        return f"{sum(len(shard['partition']) for shard in shards):,} samples"

    return {"plan": plan, "suggestions": suggest, "search": search, "schedule": schedule}


def _round(config: Config) -> Batch:
    """Return a round with long-tailed responses. Its arrays are views of one, so it takes little memory."""
    rng, count = random.Random(0), config.rollout.samples_per_round
    lengths = [min(32768, 1 + int(rng.lognormvariate(8.5, 0.9))) for _ in range(count)]
    tokens, mask = (np.ones(_PROMPT_TOKENS + 32768, COLUMNS[name].wire) for name in ("tokens", "loss_masks"))
    return {
        "tokens": [tokens[: _PROMPT_TOKENS + length] for length in lengths],
        "loss_masks": [mask[:length] for length in lengths],
        "response_lengths": lengths,
        "rollout_ids": list(range(count)),
        "group_indices": [sample // _GROUP_SIZE for sample in range(count)],
    }


if __name__ == "__main__":
    main()
