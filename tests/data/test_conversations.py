"""All that a row says reaches the model or the row is refused, and exactly the assistant's tokens are trained."""

import copy
import itertools
import json
import random
import re
from dataclasses import dataclass

import pyarrow
import pyarrow.parquet
import pytest

from slime.config.sections import DataConfig
from slime.core.errors import UsageError
from slime.data.chat_template import ChatTemplate
from slime.data.prompts import PromptSet
from slime.utils.mask_utils import MultiTurnLossMaskGenerator
from slime.utils.processing_utils import load_tokenizer

# Writes only strings, passes arguments through tojson, and keeps reasoning only after the last question.
STRINGS_ONLY = """
{%- set last = namespace(user=0) %}
{%- for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}
{%- if tools %}[tools]{{ tools | tojson }}{% endif %}
{%- for m in messages if m.role in ('system', 'user', 'assistant', 'tool') %}
  {%- set parts = (m.content if m.content is string else '').split('</think>') %}
  {%- set thought = m.reasoning_content or (parts[0].replace('<think>', '') if parts[1:] else '') %}
  {{- '<|im_start|>' ~ m.role ~ '\n' }}
  {%- if m.role == 'assistant' and loop.index0 > last.user %}<think>{{ thought.strip() }}</think>{% endif %}
  {{- parts[-1].strip() }}
  {%- for c in m.tool_calls or [] %}[call]{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}
  {{- '<|im_end|>\n' }}
{%- endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"""
# Has no end of turn but the next header, and prints arguments and results as they are given.
OPEN_ENDED = """
{%- if tools %}<|system|>{{ tools | tojson }}{% endif %}
{%- for m in messages %}<|{{ m.role }}|>{{ m.content }}
  {%- for c in m.tool_calls or [] %}[call]{{ c.function.name }}{{ c.function.arguments }}{% endfor %}
{%- endfor %}{% if add_generation_prompt %}<|assistant|>{% endif %}"""
# Gives no header to a turn after a tool, writes calls only without content, and writes no tools and no reasoning.
HEADLESS = """
{%- for m in messages %}
  {%- if m.role == 'assistant' %}
    {%- if loop.previtem.role != 'tool' %}<bot>{% endif %}
    {%- if m.content is none %}
      {%- for c in m.tool_calls %}{{ '[call]' + c.function.name + c.function.arguments }}{% endfor %}
    {%- else %}{{ m.content.split('</think>')[-1] }}{% endif %}<end>
  {%- else %}{{ '[' + m.role + ']' + m.content + '[/]' }}{% endif %}
{%- endfor %}{% if add_generation_prompt and messages[-1].role != 'tool' %}<bot>{% endif %}"""


@dataclass
class Template:
    start: str  # a pattern of all that the model is given before it writes
    ends: tuple
    cannot: tuple = ()  # what a row may be refused for
    source: str = ""


CHATML = r"<\|im_start\|>assistant\n"
EMPTY = r"(<think>\s*</think>\s*)?"
IM_END = ("<|im_end|>",)
R1_END, R1_HEADER, R1_RESULTS = (
    f"<\uff5c{name}\uff5c>".replace(" ", "\u2581") for name in ("end of sentence", "Assistant", "tool outputs end")
)
TEMPLATES = {
    "strings_only": Template(CHATML + EMPTY, IM_END, (), STRINGS_ONLY),
    "open_ended": Template(r"<\|assistant\|>", ("<|user|>", "<|tool|>"), ("reasoning field",), OPEN_ENDED),
    "headless": Template(r"<bot>|\[/\]", ("<end>",), ("tools", "text beside a call"), HEADLESS),
    "qwen2_5": Template(CHATML, IM_END, ("reasoning field",)),
    "qwen3": Template(CHATML + EMPTY, IM_END),
    "qwen3_5_think": Template(CHATML + r"(<think>\s*</think>\s*|<think>\n)?", IM_END, ("late system",)),
    "qwen3_5_nothink": Template(CHATML + EMPTY, IM_END, ("late system",)),
    "glm4moe": Template(r"<\|assistant\|>(\n<think></think>\n?)?", ("<|user|>", "<|observation|>")),
    "llama3_1": Template(
        r"assistant<\|end_header_id\|>\n\n", ("<|eot_id|>",), ("reasoning field", "text beside a call", "two calls")
    ),
    "r1_distill": Template(f"{R1_HEADER}|{R1_RESULTS}", (R1_END,), ("tools", "call", "late system")),
}


class Conversation:
    """A random conversation in which no word occurs twice, in a plain form and in one as APIs and exporters write."""

    def __init__(self, seed):
        self.random = chance = random.Random(seed)
        self.numbers, self.traits = itertools.count(), set()
        self.plain, self.exported, self.given, self.turns, self.thoughts = [], [], [], [], []
        self.tools = None
        if chance.random() < 0.3:
            self.traits.add("tools")
            self.tools = [{"type": "function", "function": {"name": self.word(self.given), "parameters": {}}}]
        if chance.random() < 0.4:
            self.say("system")
        for number in range(chance.randint(1, 3)):
            self.say("user")
            if number and chance.random() < 0.1:
                self.traits.add("late system")
                self.say("system")
                self.say("user")
            while chance.random() < 0.3:
                for _ in range(self.answer(calls=chance.choice([1, 1, 2]))):
                    self.say("tool")
            self.answer(calls=0)

    def word(self, words):
        words.append(f"w{next(self.numbers)}é")
        return words[-1]

    def as_parts(self, text):
        cut = self.random.randrange(len(text))
        return self.random.choice([text, [{"type": "text", "text": part} for part in (text[:cut], text[cut:])]])

    def say(self, role):
        text = f'{self.word(self.given)} "said"\n{self.word(self.given)}'
        self.plain.append({"role": role, "content": text})
        self.exported.append({"role": role, "content": self.as_parts(text), "tool_calls": None})

    def answer(self, calls):
        chance, words = self.random, []
        text = self.word(words) if not calls or chance.random() < 0.3 else ""
        message = {"role": "assistant", "content": text}
        if chance.random() < 0.4:
            thought = self.word(self.thoughts)
            if chance.random() < 0.3:
                self.traits.add("reasoning field")
                message["reasoning_content"] = thought
            else:
                message["content"] = f"<think>\n{thought}\n</think>\n\n{text}"
        is_trained = chance.random() < 0.85
        message |= {} if is_trained else {"step_loss_mask": 0}
        exported = message | {"content": self.as_parts(message["content"]) if message["content"] else None}
        if calls:
            self.traits |= {"call", "two calls" if calls > 1 else "call"}
            if message["content"] or "reasoning_content" in message:
                self.traits.add("text beside a call")
            made = [(self.word(words), {self.word(words): self.word(words), "n": 3}) for _ in range(calls)]
            for target, spell in (message, dict), (exported, json.dumps):
                functions = [{"name": name, "arguments": spell(arguments)} for name, arguments in made]
                target["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        self.plain.append(message)
        self.exported.append(exported)
        if is_trained:
            self.turns.append(words)
        else:
            self.given += words
        return calls


@pytest.fixture
def tokenizer(tiny_model):
    return load_tokenizer(tiny_model)


@pytest.fixture(params=TEMPLATES)
def template(request, tokenizer):
    template = TEMPLATES[request.param]
    tokenizer.chat_template = template.source or shared_template(request, request.param)
    return template


def shared_template(request, name):
    return (request.getfixturevalue("shared") / f"data/chat-templates/{name}.jinja").read_text()


def view(tokenizer, messages, tools=None, **options):
    """The whole text, and each run of trained tokens with all the text before it."""
    ids, mask = MultiTurnLossMaskGenerator(tokenizer, "qwen", options).get_loss_mask(messages, tools)
    text, runs = "", []
    for is_trained, run in itertools.groupby(zip(ids, mask, strict=True), key=lambda pair: pair[1]):
        piece = tokenizer.decode([token for token, _ in run])
        if is_trained:
            runs.append((text, piece))
        text += piece
    return text, runs


def words_in(text):
    return re.findall(r"w\d+é", text)


def test_every_shared_template_is_tested(shared):
    assert {path.stem for path in (shared / "data/chat-templates").glob("*.jinja")} <= set(TEMPLATES)


@pytest.mark.parametrize("are_special", [False, True])
def test_exactly_the_assistant_is_trained_or_the_row_is_refused(tokenizer, template, are_special):
    if are_special:
        tokenizer.add_tokens(list(template.ends), special_tokens=True)
    accepted = 0
    for seed in range(40 * are_special, 40 * are_special + 40):
        talk = Conversation(seed)
        untouched = copy.deepcopy(talk.exported)
        try:
            ChatTemplate(tokenizer).check_tools(talk.tools)
            text, runs = view(tokenizer, talk.exported, talk.tools)
        except UsageError:
            assert talk.traits & set(template.cannot), seed
            continue
        accepted += 1
        assert talk.exported == untouched and (text, runs) == view(tokenizer, talk.plain, talk.tools), seed
        assert set(talk.given) <= set(words_in(text)), seed
        assert len(runs) == len(talk.turns), seed
        for (before, run), words in zip(runs, talk.turns, strict=True):
            assert [word for word in words_in(run) if word not in talk.thoughts] == words, seed
            assert re.search(f"(?:{template.start})\\Z", before), (seed, before[-50:])
            assert run.endswith(template.ends) and sum(map(run.count, template.ends)) == 1, (seed, run)
            assert not re.search(r"\\\"|\{'|None|<think>\s*</think>", run), (seed, run)
        last = talk.plain[-1]
        if "step_loss_mask" not in last:
            assert sorted(words_in(json.dumps(last, ensure_ascii=False))) == sorted(words_in(runs[-1][1])), seed
    assert accepted >= 10


def test_a_prompt_holds_all_that_its_row_says_or_is_refused(tokenizer, template):
    accepted = 0
    for seed in range(100, 140):
        talk = Conversation(seed)
        try:
            text = ChatTemplate(tokenizer).prompt(talk.exported[:-1], talk.tools)
        except UsageError:
            assert talk.traits & set(template.cannot), seed
            continue
        accepted += 1
        said = set(words_in(json.dumps([talk.plain[:-1], talk.tools], ensure_ascii=False))) - set(talk.thoughts)
        assert said <= set(words_in(text)) and "{'" not in text, seed
        assert text == ChatTemplate(tokenizer).prompt(talk.plain[:-1], talk.tools), seed
        if not talk.traits & {"call", "reasoning field"}:
            options = {"tools": talk.tools, "tokenize": False, "add_generation_prompt": True}
            assert text == tokenizer.apply_chat_template(talk.plain[:-1], **options), seed
    assert accepted >= 10


ASK, REPLY = {"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "Dawn."}


def calling(*functions, **fields):
    calls = [{"id": function.get("name"), "function": function} for function in functions]
    return {"role": "assistant", "tool_calls": calls} | fields


def load(tokenizer, path, conversations, is_sft=True, tools=None, **options):
    rows = [{"input": messages, "tools": tools} for messages in conversations]
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return PromptSet(DataConfig(prompt_data=str(path), **options), tokenizer, 10_000, is_sft=is_sft)


@pytest.mark.parametrize("is_sft", [False, True])
@pytest.mark.parametrize(
    "source, message, cause",
    [
        (STRINGS_ONLY, ASK | {"content": [{"type": "image_url", "image_url": "a.png"}]}, "Message 1.*not text"),
        (STRINGS_ONLY, ASK | {"role": "developer"}, "leaves out the content of message 1.*'developer'"),
        (STRINGS_ONLY, REPLY | {"role": "Assistant:"}, "Write it as 'assistant'"),
        (STRINGS_ONLY, REPLY | {"step_loss_mask": "0"}, "0 or 1"),
        (STRINGS_ONLY, REPLY | {"content": "First <think>so</think> then"}, "a part of message 1"),
        (STRINGS_ONLY, ASK | {"content": "Is </think> a token?"}, "a part of message 1"),
        (STRINGS_ONLY, calling({"name": "tide", "arguments": '{"port": '}), "no JSON object"),
        (STRINGS_ONLY, calling({"arguments": {}}), "names no function"),
        (OPEN_ENDED, REPLY | {"reasoning_content": "So."}, "no place for the reasoning"),
        (HEADLESS, calling({"name": "tide"}, content="Wait."), "leaves out a tool call of message 1"),
        ("{% for m in messages | reverse %}{{ m.content }}{% endfor %}", REPLY, "moves message 1"),
    ],
)
def test_a_row_that_would_lose_something_is_refused_by_its_line(tokenizer, tmp_path, source, message, cause, is_sft):
    tokenizer.chat_template = source
    with pytest.raises(UsageError, match=f"line 2: .*{cause}"):
        load(
            tokenizer, tmp_path / "a.jsonl", [[ASK], [ASK, message, ASK, REPLY]], is_sft, apply_chat_template=not is_sft
        )


def test_tools_that_the_template_ignores_are_refused_unless_a_plugin_renders(tokenizer, tmp_path):
    tokenizer.chat_template, row = HEADLESS, {"conversations": [[ASK, REPLY]], "tools": [{"name": "tide"}]}
    for options in {"is_sft": True}, {"is_sft": False, "apply_chat_template": True}:
        with pytest.raises(UsageError, match=r"line 1: .*leaves out the row's tools"):
            load(tokenizer, tmp_path / "a.jsonl", **row, **options)
    assert load(tokenizer, tmp_path / "a.jsonl", **row, is_sft=False).rows[0].prompt == [ASK, REPLY]


def test_a_turn_without_an_end_is_refused(tokenizer):
    tokenizer.chat_template = HEADLESS.replace("{% endif %}<end>", "<end>{% endif %}")
    with pytest.raises(UsageError, match="does not close message 1"):
        view(tokenizer, [ASK, calling({"name": "tide"})])
    tokenizer.chat_template = OPEN_ENDED
    with pytest.raises(UsageError, match="does not close message 1"):
        view(tokenizer, [ASK, REPLY, REPLY])
    assert view(tokenizer, [ASK, calling({"name": "tide"})])[1][0][1] == "[call]tide{}<|tool|>"


def test_other_spellings_of_a_conversation_are_trained_alike(tokenizer):
    tokenizer.chat_template = STRINGS_ONLY
    first, second = {"name": "tide", "arguments": {"port": "Cork"}}, {"name": "moon", "arguments": {}}
    results = [{"role": "tool", "tool_call_id": name, "content": {"of": name}} for name in ("moon", "tide")]
    as_text = [{"role": "tool", "content": json.dumps({"of": name})} for name in ("tide", "moon")]
    schema = {"name": "tide", "parameters": {"type": "object"}}
    for plain, other in [
        ([calling(first, second), *as_text], [calling(first, second | {"arguments": ""}), *results]),
        ([calling(first)], [{"role": "assistant", "content": None, "function_call": first}]),
        ([calling(first)], [{"role": "assistant", "tool_calls": json.dumps([first])}]),
        ([REPLY | {"step_loss_mask": 0}], [REPLY | {"weight": 0}]),
        ([REPLY | {"content": "12"}], [REPLY | {"content": 12}]),
        ([REPLY | {"reasoning_content": "So."}], [REPLY | {"reasoning": "So."}]),
    ]:
        expected = view(tokenizer, [ASK, *plain], [schema])
        assert view(tokenizer, [ASK, *other], [schema | {"parameters": '{"type": "object"}'}]) == expected


def test_each_format_gives_the_same_prompts(tokenizer, tmp_path):
    tokenizer.chat_template = STRINGS_ONLY
    rows = [[ASK, calling({"name": "f", "arguments": {key: "x"}})] for key in ("content", "path")]
    files = [("a.jsonl", rows), ("a.parquet", rows), ("b.jsonl", list(map(json.dumps, rows)))]
    found = [load(tokenizer, tmp_path / name, given, False, apply_chat_template=True).rows for name, given in files]
    assert len({tuple(row.prompt for row in prompts) for prompts in found}) == 1


def test_template_arguments_reach_sft_and_an_unread_one_is_noticed(tokenizer, tmp_path):
    tokenizer.chat_template = "{{ date }}" + STRINGS_ONLY
    assert view(tokenizer, [ASK, REPLY], date="Monday")[0].startswith("Monday<|im_start|>")
    prompts = load(tokenizer, tmp_path / "a.jsonl", [[ASK, REPLY]], apply_chat_template_kwargs={"date": 1, "dtae": 2})
    assert prompts.notices == ["The chat template does not read dtae of --apply-chat-template-kwargs."]
