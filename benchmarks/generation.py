"""Times generation through the library, beside one batched request straight to the same SGLang.

usage: python -m benchmarks.generation FLAGS      those of a `slime train` with one SGLang engine, and --run-dir

The job runs its rounds, of which the first only warms up. As many prompts, as long, then go straight to the engine.
"""

import random
import sys
from pathlib import Path
from statistics import median

from benchmarks.runs import report, seconds, series
from slime.commands.train import started
from slime.config import Config, parse_config
from slime.engines.client import EngineClient

REPEATS = 3


def direct_rate(engine: EngineClient, config: Config, prompts: list[list[int]]) -> float:
    """Send the prompts straight to SGLang, with log-probs, since training needs them."""
    rollout, replies = config.rollout, []
    sampling = {"max_new_tokens": rollout.rollout_max_response_len, "temperature": rollout.rollout_temperature}
    engine.flush_cache()
    body = {"input_ids": prompts, "sampling_params": sampling, "return_logprob": True}
    taken = seconds(lambda: replies.extend(engine.post("generate", **body)))
    return sum(reply["meta_info"]["completion_tokens"] for reply in replies) / taken


def main() -> None:
    config = parse_config(sys.argv[1:])
    if not config.run.run_dir or config.engine.rollout_engine != "sglang" or (config.rollout.num_rollout or 0) < 2:
        sys.exit("error: this benchmark needs --run-dir, SGLang, and --num-rollout 2 or more.")
    folder = Path(config.run.run_dir)
    with started(config) as loop:
        assert loop is not None
        loop.run()
        length = round(series(folder, "rollout/total_lengths")[-1] - series(folder, "rollout/response_len/mean")[-1])
        distinct = [random.choices(range(256), k=length) for _ in range(config.rollout.rollout_batch_size)]
        prompts = [prompt for prompt in distinct for _ in range(config.rollout.n_samples_per_prompt)]
        engine = EngineClient(loop.job.engines.addresses()[0])
        direct = median(direct_rate(engine, config, prompts) for _ in range(REPEATS))
    lengths, generating, training, rounds = (
        series(folder, name)[1:]
        for name in ("rollout/response_len/mean", "perf/rollout_time", "perf/train_time", "perf/step_time")
    )
    ours = len(prompts) * sum(lengths) / sum(generating)
    report("Generation, with rewards and packing", ours, direct, "tokens/s", "one batched request")
    print(f"Neither generation nor training: {1 - (sum(generating) + sum(training)) / sum(rounds):.1%} of a round.")


if __name__ == "__main__":
    main()
