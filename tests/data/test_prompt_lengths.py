"""The shortcuts that measure a large file give what rendering and tokenizing each row gives."""

import json
import random

import pytest
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.data import prompt_lengths
from slime.data.chat_template import ChatTemplate
from slime.data.loss_masks import MultiTurnLossMaskGenerator
from slime.data.prompt_lengths import FramedTemplate, TokenCounter
from slime.data.prompts import PromptSet
from slime.data.tokenizer import encode_prompts, load_tokenizer

PIECES = [
    *"of the cat sat it's 12 345 . , ( ) { } \\ \" é e\u0301 中文 ㍿ user <b> <|im_end|>".split(),
    *" " * 14,
    *"\n\n\t\u00a0",
]
TAGGED = ["<think>a</think> b", "<tool_response>a</tool_response>", "a/nothink", "a </think>", "user"]
TEMPLATES = "qwen2_5 qwen3 qwen3_5_think glm4moe llama3_1 r1_distill".split()


def texts_of(count, seed=0):
    rng = random.Random(seed)
    return ["".join(rng.choices(PIECES, k=rng.randint(0, 40))) + rng.choice(["a", "b", "c\n"]) for _ in range(count)]


def trained(splitter, normalizer=None, added="<|im_end|>"):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = splitter
    if normalizer:
        backend.normalizer = normalizer
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    backend.train_from_iterator(texts_of(300, 1), trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet))
    backend.add_special_tokens([added])
    return PreTrainedTokenizerFast(tokenizer_object=backend)


@pytest.fixture(autouse=True)
def early_shortcuts(monkeypatch):
    monkeypatch.setattr(prompt_lengths, "_TEXTS_TO_COMPARE", 1)
    monkeypatch.setattr(prompt_lengths, "_ROWS_BEFORE_A_FRAME", 3)
    monkeypatch.setattr(prompt_lengths, "_WORDS_KEPT", 500)


@pytest.mark.parametrize(
    "make",
    [
        lambda: trained(pre_tokenizers.ByteLevel(add_prefix_space=False), normalizers.NFC()),
        lambda: trained(pre_tokenizers.ByteLevel(add_prefix_space=False), normalizers.NFKC()),
        lambda: trained(pre_tokenizers.ByteLevel(add_prefix_space=True)),
        lambda: trained(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)),  # tokens span words
        lambda: trained(pre_tokenizers.ByteLevel(False), added=AddedToken("<|im_end|>", rstrip=True)),
        lambda: trained(pre_tokenizers.Metaspace(prepend_scheme="first")),
    ],
)
def test_counts_and_bounds_are_those_of_the_tokenizer(make):
    tokenizer, texts = make(), [*texts_of(600), "a", "㍿"]
    counter, expected = TokenCounter(tokenizer), list(map(len, encode_prompts(tokenizer, texts)))
    assert counter.lengths(["a"]) + counter.lengths([]) == expected[-2:-1]
    assert counter.lengths(texts[:300]) + counter.lengths(texts[300:]) == expected
    assert not any(counter.is_within(t, len(t.encode()), count - 1) for t, count in zip(texts, expected, strict=True))


def conversations(count):
    rng = random.Random(2)
    for text in texts_of(count):
        roles = rng.choice([["user"], ["system", "user"], ["user", "assistant", "user"]])
        yield [{"role": role, "content": rng.choice([text.lstrip(), "Hi", "Hi", rng.choice(TAGGED)])} for role in roles]


def outcome(render, *arguments):
    try:
        return render(*arguments)
    except UsageError as error:
        return error.args


def count_real_renderings(render, source, rows, tools=None):
    """Check that frames change no text and no error, and return how many of the rows still need the template."""
    calls = []
    framed = FramedTemplate(lambda *arguments: calls.append(1) or render(*arguments), source)
    for _ in range(4):  # by the last pass, each shape has its frame
        calls.clear()
        assert [outcome(framed.text, row, tools) for row in rows] == [outcome(render, row, tools) for row in rows]
    return len(calls)


@pytest.mark.parametrize("name", TEMPLATES)
def test_frames_give_the_text_of_real_templates(name, shared, tiny_model):
    tokenizer = load_tokenizer(tiny_model)
    tokenizer.chat_template = source = (shared / f"data/chat-templates/{name}.jinja").read_text()
    masks, rows = MultiTurnLossMaskGenerator(tokenizer), list(conversations(60))
    assert count_real_renderings(masks.template.prompt, source, rows) < 20
    answered = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": t}] for t in [*"abcde", *TAGGED]]
    assert count_real_renderings(lambda *row: masks.text_and_spans(*row)[0], source, answered) <= len(TAGGED)


@pytest.mark.parametrize(
    "expression",
    [
        "m.content | tojson",
        "m.content | upper",
        "m.content[:30]",
        "m.content.replace('cat', 'kitten')",
        "m.content * 2",
    ],
)
def test_a_template_that_changes_the_text_gets_no_wrong_frame(expression, tiny_model):
    tokenizer = load_tokenizer(tiny_model)
    tokenizer.chat_template = source = f"{{% for m in messages %}}[{{{{ {expression} }}}}]{{% endfor %}}"
    render = ChatTemplate(tokenizer).render
    assert count_real_renderings(render, source, list(conversations(60)))


def test_a_large_file_keeps_the_same_rows_and_tokenizes_few(tiny_model, tmp_path, monkeypatch):
    tokenizer, texts = load_tokenizer(tiny_model), [" ".join(["of the cat"] * (n * 7 % 31 + 1)) for n in range(3000)]
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"input": text}) for text in texts))
    rendered = [
        tokenizer.apply_chat_template([{"role": "user", "content": text}], tokenize=False, add_generation_prompt=True)
        for text in texts
    ]
    lengths, encoded = list(map(len, encode_prompts(tokenizer, rendered))), []
    monkeypatch.setattr(
        prompt_lengths, "encode_prompts", lambda t, some: encoded.extend(some) or encode_prompts(t, some)
    )
    data = DataConfig(prompt_data=str(tmp_path / "a.jsonl"), apply_chat_template=True, rollout_max_prompt_len=150)
    prompts = PromptSet(data, tokenizer, 1000)
    kept = {index: length for index, length in enumerate(lengths) if length <= 150}
    assert 0 < len(kept) < len(texts) and len(encoded) < 600
    assert [row.prompt for row in prompts.rows] == [rendered[index] for index in kept]
    assert prompts.longest == max(kept.values())


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [("a\ud83d", "half of a character"), ("a" * 200, "no room for a response"), ("a STOP b", "Not that word")],
)
def test_a_broken_row_far_down_is_named_at_the_start(prompt, cause, tiny_model, tmp_path):
    tokenizer = load_tokenizer(tiny_model)
    tokenizer.chat_template += "{% if 'STOP' in messages[0].content %}{{ raise_exception('Not that word') }}{% endif %}"
    (tmp_path / "a.jsonl").write_text("\n".join(json.dumps({"input": text}) for text in ["Hi"] * 2000 + [prompt]))
    with pytest.raises(UsageError, match=f"line 2001: .*{cause}"):
        PromptSet(DataConfig(prompt_data=str(tmp_path / "a.jsonl"), apply_chat_template=True), tokenizer, 100)
