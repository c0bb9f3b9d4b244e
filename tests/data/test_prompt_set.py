import json
import random
import shutil

import pytest
from tokenizers import Tokenizer, processors

from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.data.prompts import PromptSet
from slime.utils.data import Dataset
from slime.utils.processing_utils import load_processor, load_tokenizer

HI = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"


@pytest.fixture
def load(tiny_model, tmp_path):
    def load(*prompts, model=tiny_model, context=100, columns=None, **options):
        path = tmp_path / "prompts.jsonl"
        path.write_text("".join(json.dumps({"input": prompt} | (columns or {})) + "\n" for prompt in prompts))
        return PromptSet(DataConfig(prompt_data=str(path), **options), model, context)

    return load


@pytest.fixture
def model_with(tiny_model, tmp_path):
    def model_with(template):
        folder = shutil.copytree(tiny_model, tmp_path / "model")
        settings = json.loads((folder / "tokenizer_config.json").read_text())
        (folder / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": template}))
        return folder

    return model_with


def test_a_string_is_one_user_turn(load):
    prompts = load("Hi", [{"role": "user", "content": "Hi"}], apply_chat_template=True)
    assert [row.prompt for row in prompts.rows] == [HI, HI]
    assert prompts.longest == 3 + len("user\nHi\nassistant\n")
    assert prompts.notices == []


def test_tools_and_arguments_reach_the_template(load):
    options = {"apply_chat_template": True, "apply_chat_template_kwargs": {"enable_thinking": False}}
    (row,) = load("Hi", columns={"tools": [{"name": "add"}]}, **options).rows
    assert row.prompt == f'<|im_start|>system\nTools: [{{"name": "add"}}]<|im_end|>\n{HI}<think>\n\n</think>\n\n'


def test_there_is_no_second_bos(load, model_with):
    folder = model_with("<|endoftext|>{{ messages[0].content }}")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    bos = tokenizer.token_to_id("<|endoftext|>")
    tokenizer.post_processor = processors.TemplateProcessing("<|endoftext|> $A", None, [("<|endoftext|>", bos)])
    tokenizer.save(str(folder / "tokenizer.json"))
    assert tokenizer.encode("<|endoftext|>Hi").ids[:2] == [bos, bos]
    prompts = load("Hi", model=folder, apply_chat_template=True)
    assert prompts.token_ids(prompts.rows) == [[bos, *b"Hi"]]


def test_long_prompts_are_measured_after_templating_and_counted(load):
    prompts = load("Hi", "Hi!", "Ho", apply_chat_template=True, rollout_max_prompt_len=21)
    assert (len(prompts.rows), prompts.longest) == (2, 21)
    (notice,) = prompts.notices
    assert notice.startswith("1 of 3 prompts") and "line 2" in notice


def test_templating_twice_is_noticed(load):
    assert "chat format already" in load(HI, apply_chat_template=True).notices[0]
    assert load(HI).notices == []


@pytest.mark.parametrize(
    "prompt, options, cause",
    [
        ("12345", {"context": 5}, "line 2.*5 tokens.*engine accepts.*--rollout-max-prompt-len 4"),
        ("12345", {"rollout_max_context_len": 5}, "line 2.*--rollout-max-context-len allows"),
        ("12345", {"rollout_max_prompt_len": 1}, "All 2 prompts.*--rollout-max-prompt-len"),
        ("a\ud83d", {}, "line 2.*half of a character"),
    ],
)
def test_a_prompt_that_cannot_be_used_is_named(load, prompt, options, cause):
    with pytest.raises(UsageError, match=cause):
        load("1234", prompt, **options)


@pytest.mark.parametrize(
    "template, cause", [(None, "no chat template"), ("{{ raise_exception('Roles alternate') }}", "line 1.*alternate")]
)
def test_a_missing_or_failing_template_is_named(load, model_with, template, cause):
    with pytest.raises(UsageError, match=cause):
        load("Hi", model=model_with(template), apply_chat_template=True)


def test_a_model_without_a_tokenizer_is_refused(load, tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    with pytest.raises(UsageError, match="tokenizer"):
        load("Hi", model=tmp_path)


def test_a_dataset_templates_filters_and_shuffles(tiny_model, tmp_path, caplog):
    path = tmp_path / "prompts.csv"
    path.write_text("text,answer,tools\nToo long,x,\n" + "".join(f"Hi,{number},none\n" for number in range(9)))
    tokenizer, processor = load_tokenizer(str(tiny_model)), load_processor(str(tiny_model))
    dataset = Dataset(str(path), tokenizer, processor, 21, label_key="answer", seed=5, apply_chat_template=True)
    assert (len(dataset), dataset[0].prompt, processor) == (9, HI, None)
    assert "1 of 10 prompts" in caplog.text
    order = list(range(9))
    random.Random(5 + 2).shuffle(order)
    dataset.shuffle(1)
    dataset.shuffle(2)
    assert [int(sample.label) for sample in dataset.samples] == order
    assert [int(sample.label) for sample in dataset.origin_samples] == sorted(order)
    assert Dataset(f"{path}@[:1]", None, None, None)[0].prompt == "Too long"
    with pytest.raises(UsageError, match="only text"):
        Dataset(path, tokenizer, None, None, multimodal_keys={"image": "images"})
