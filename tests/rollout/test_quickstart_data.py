import asyncio
import itertools
import json
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from examples.quickstart.reward import last_number_is_label
from slime.utils.types import Sample

PROMPTS = Path(__file__).parents[2] / "examples" / "quickstart" / "prompts.jsonl"
ROWS = [json.loads(line) for line in PROMPTS.read_text().splitlines()]


def test_each_pair_occurs_once_with_its_sum():
    form = "<|im_start|>user\nWhat is {} + {}?<|im_end|>\n<|im_start|>assistant\n"
    expected = [(form.format(a, b), str(a + b)) for a, b in itertools.product(range(10), repeat=2)]
    assert sorted((row["prompt"], row["label"]) for row in ROWS) == expected


def test_the_format_is_smollm2s_without_its_system_turn():
    try:
        tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", local_files_only=True)
    except OSError:
        pytest.skip("SmolLM2 has not been downloaded")
    prompt = next(row["prompt"] for row in ROWS if "7 + 5" in row["prompt"])
    messages = [{"role": "user", "content": "What is 7 + 5?"}]
    rendered = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    system, _, rest = rendered.partition("<|im_end|>\n")
    assert system.startswith("<|im_start|>system") and rest == prompt


@pytest.mark.parametrize(
    "response, reward",
    [("7 + 5 = 12.<|im_end|>", 1), ("12.0", 1), ("12, or 13", 0), ("112", 0), ("0.12", 0), ("twelve", 0)],
)
def test_the_last_number_counts(response, reward):
    assert asyncio.run(last_number_is_label(None, Sample(response=response, label="12"))) == reward
