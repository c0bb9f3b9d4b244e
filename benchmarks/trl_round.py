"""The quickstart's task under TRL's GRPOTrainer. `benchmarks.quickstart` runs this with a Python that has TRL.

usage: python -m benchmarks.trl_round {bf16,fp32} ROUNDS SEED RESULT.json
"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback
from trl import GRPOConfig, GRPOTrainer

PROMPTS = Path(__file__).parents[1] / "examples/quickstart/prompts.jsonl"


class Clock(TrainerCallback):
    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        self._began = time.perf_counter()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.seconds.append(time.perf_counter() - self._began)


def main() -> None:
    precision, rounds, seed, result = sys.argv[1:]
    rewards, clock = [], Clock()

    def last_number_is_label(completions: list[str], label: list[Any], **_: Any) -> list[float]:
        numbers = [re.findall(r"\d+(?:\.\d+)?", completion) for completion in completions]
        scores = [
            float(bool(own) and float(own[-1]) == float(right)) for own, right in zip(numbers, label, strict=True)
        ]
        rewards.append(sum(scores) / len(scores))
        return scores

    with tempfile.TemporaryDirectory() as folder:
        options = GRPOConfig(
            output_dir=folder,
            use_cpu=True,
            bf16=precision == "bf16",  # autocast: with weights in bfloat16, steps this small are rounded away
            model_init_kwargs={"dtype": "float32"},
            gradient_checkpointing=False,
            max_steps=int(rounds),
            seed=int(seed),
            per_device_train_batch_size=32,
            num_generations=8,
            max_completion_length=16,
            learning_rate=1e-5,
            lr_scheduler_type="constant",
            weight_decay=0.01,
            loss_type="grpo",
            epsilon_high=0.28,
            save_strategy="no",
            report_to="none",
        )
        rows = Dataset.from_list([json.loads(line) for line in PROMPTS.read_text().splitlines()])
        model = "HuggingFaceTB/SmolLM2-135M-Instruct"
        GRPOTrainer(model, last_number_is_label, options, rows, callbacks=[clock]).train()
    Path(result).write_text(json.dumps({"seconds": clock.seconds, "rewards": rewards}))


if __name__ == "__main__":
    main()
