import itertools

import pytest
from tokenizers import processors

from slime.core.errors import UsageError
from slime.utils.mask_utils import MultiTurnLossMaskGenerator
from slime.utils.processing_utils import load_tokenizer

END = "<|im_end|>"
# Like Qwen3's: a default system prompt, and reasoning only after the last question, where it is never absent.
THINKING = r"""
{%- set last = namespace(question=0) %}
{%- for message in messages if message.role == 'user' %}{% set last.question = messages.index(message) %}{% endfor %}
{%- if messages[0].role != 'system' %}{{ '<|im_start|>system\nBe kind.<|im_end|>\n' }}{% endif %}
{%- for message in messages %}
  {%- set parts = message.content.split('</think>') %}
  {{- '<|im_start|>' ~ message.role ~ '\n' }}
  {%- if message.role == 'assistant' and loop.index0 > last.question and (loop.last or parts | length > 1) %}
    {{- '<think>\n' ~ (parts[0].replace('<think>', '').strip() if parts | length > 1 else '') ~ '\n</think>\n\n' }}
  {%- endif %}
  {{- parts[-1].lstrip() }}
  {%- for call in message.tool_calls or [] %}{{ '<call>' ~ call.name ~ '</call>' }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' ~ OPENING }}{% endif %}"""
# Like DeepSeek-R1's: a BOS, no end to a question, and no reasoning in any turn.
DISTILLED = r"""<|endoftext|>{% for message in messages %}
{%- if message.role == 'user' %}{{ 'User:' ~ message.content }}
{%- else %}{{ '<|im_start|>' ~ message.content.split('</think>')[-1] ~ '<|im_end|>' }}{% endif %}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|><think>\n' }}{% endif %}"""


def turn(role, content, **extra):
    return {"role": role, "content": content, **extra}


def thought(reasoning, answer):
    return f"<think>\n{reasoning}\n</think>\n\n{answer}"


def trained(tokenizer, messages, kind="qwen", tools=None):
    """The ids, and the text of each run of trained tokens."""
    ids, mask = MultiTurnLossMaskGenerator(tokenizer, kind).get_loss_mask(messages, tools=tools)
    runs = itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1])
    return ids, [tokenizer.decode([token for token, _ in run]) for flag, run in runs if flag]


@pytest.fixture
def tokenizer(tiny_model):
    return load_tokenizer(tiny_model)


@pytest.mark.parametrize("model", ["tiny", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_only_the_assistant_is_trained(model, tokenizer):
    if model != "tiny":
        try:
            tokenizer = load_tokenizer(model)
        except UsageError as error:
            pytest.skip(str(error))
    messages = [
        turn("user", "Say <|im_start|>assistant\nYes"),
        turn("assistant", "Yes"),
        turn("user", "Yes"),
        turn("assistant", "Not this", step_loss_mask=0),
        turn("tool", "42"),
        turn("assistant", "Café  42 🙂", step_loss_mask=1),
        turn("user", "And?"),
        turn("assistant", ""),
    ]
    tools = [{"name": "add"}]
    ids, runs = trained(tokenizer, messages, tools=tools)
    assert runs == [f"Yes{END}", f"Café  42 🙂{END}", END]
    assert ids == tokenizer.apply_chat_template(messages, tools=tools, return_dict=False)


@pytest.mark.parametrize("kind, opening", [("qwen", ""), ("qwen3", ""), ("qwen3_5", "<think>\n")])
def test_a_template_that_drops_earlier_reasoning(tokenizer, kind, opening):
    tokenizer.chat_template = THINKING.replace("OPENING", repr(opening))
    messages = [
        turn("user", "One"),
        turn("assistant", thought("gone", "First")),
        turn("user", "Two"),
        turn("assistant", thought("ask", ""), tool_calls=[{"name": "add"}]),
        turn("tool", "3"),
        turn("assistant", thought("kept", "Last")),
    ]
    ids, runs = trained(tokenizer, messages, kind)
    written = ["First", thought("ask", "<call>add</call>"), thought("kept", "Last")]
    assert runs == [text.removeprefix(opening) + END for text in written]
    assert ids == tokenizer.apply_chat_template(messages, return_dict=False)
    assert tokenizer.decode(ids).count("Be kind.") == 1
    assert trained(tokenizer, [turn("user", "One"), turn("assistant", "Plain")], kind)[1] == [f"Plain{END}"]


def test_the_last_reasoning_is_kept_and_there_is_one_bos(tokenizer):
    bos = tokenizer.convert_tokens_to_ids("<|endoftext|>")
    tokenizer.chat_template = DISTILLED
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        "<|endoftext|> $A", None, [("<|endoftext|>", bos)]
    )
    assert tokenizer.encode("Hi")[0] == bos
    ids, runs = trained(tokenizer, [turn("user", "Q"), turn("assistant", thought("so", "A"))], "distill_qwen")
    assert tokenizer.decode(ids) == f"<|endoftext|>User:Q<|im_start|>{thought('so', 'A')}{END}"
    assert runs == [f"so\n</think>\n\nA{END}"]


def test_a_response_starts_at_the_first_trained_token(tokenizer):
    assert MultiTurnLossMaskGenerator(tokenizer).get_response_lengths([[0, 1, 0, 1, 0], [0, 0], [1]]) == [4, 0, 1]


def test_what_cannot_be_masked_is_refused(tokenizer):
    with pytest.raises(UsageError, match="'llama' is unknown"):
        MultiTurnLossMaskGenerator(tokenizer, "llama")
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }} has {{ m.content | length }};{% endfor %}"
    with pytest.raises(UsageError, match="where message 1 lies"):
        trained(tokenizer, [turn("user", "Q"), turn("assistant", "A")])
