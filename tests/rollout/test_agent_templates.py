"""Real chat templates: what the engine is given is the template's text, and what it sampled is what is trained."""

import json
import re
import sys

import pytest

from slime.agent.adapters import BaseAdapter
from slime.agent.aiohttp_threaded import run_app_in_thread
from slime.agent.chat import ApiError, ToolCall
from slime.agent.renderer import Renderer, Sampled
from slime.agent.tool_formats import FORMATS, sglang_format
from slime.core.errors import UsageError
from slime.core.sample import Sample
from slime.data.tokenizer import load_tokenizer
from slime.rollout.event_loop import run
from tests.engines.harness import needs_sglang
from tests.rollout.agents import END, WEATHER, ScriptedEngine, call, openai_client, user
from tests.runs import run_script

BAR, GAP = "\uff5c", "\u2581"
R1_END = f"<{BAR}end{GAP}of{GAP}sentence{BAR}>"


def xml(city):
    parameters = f"<parameter=city>\n{city}\n</parameter>\n<parameter=days>\n2\n</parameter>"
    return f"<tool_call>\n<function=weather>\n{parameters}\n</function>\n</tool_call>"


def glm(city):
    pairs = f"<arg_key>city</arg_key>\n<arg_value>{city}</arg_value>\n<arg_key>days</arg_key>\n<arg_value>2</arg_value>"
    return f"<tool_call>weather\n{pairs}\n</tool_call>"


def llama(city):
    return f'{{"name": "weather", "parameters": {{"city": "{city}", "days": 2}}}}'


def deepseek(*cities):
    def tag(name):
        return f"<{BAR}tool{GAP}{name.replace('_', GAP)}{BAR}>"

    arguments = (json.dumps({"city": city, "days": 2}) for city in cities)
    calls = (f"{tag('call_begin')}function{tag('sep')}weather\n```json\n{a}\n```{tag('call_end')}" for a in arguments)
    return tag("calls_begin") + "\n".join(calls) + tag("calls_end")


def replies(thought, first, second, call_end, end):
    return [
        thought + first + call_end,
        thought + second + call_end,
        f"{thought}It is cold.{end}",
        f"{thought}Yes.{end}",
    ]


THOUGHT = "<think>\nlet me see\n</think>\n\n"
TWO = call("Oslo") + "\n" + call("7"), xml("Oslo") + "\n" + xml("7")
# The four replies as each model writes them, and how many of them each sample trains. The last follows a user's turn.
TEMPLATES = {
    "qwen2_5": (replies(THOUGHT[:-1], TWO[0], call("Rome"), END, END), [4]),
    "qwen3": (replies(THOUGHT, TWO[0], call("Rome"), END, END), [3, 1]),
    "qwen3_5_think": (replies(THOUGHT.removeprefix("<think>\n"), TWO[1], xml("Rome"), END, END), [3, 1]),
    "qwen3_5_nothink": (replies("", TWO[1], xml("Rome"), END, END), [3, 1]),
    "glm4moe": (
        replies(
            "\n<think>let me see</think>\n", f"{glm('Oslo')}\n{glm(7)}", glm("Rome"), "<|observation|>", "<|user|>"
        ),
        [3, 1],
    ),
    "llama3_1": (replies(THOUGHT, f"{llama('Oslo')}; {llama(7)}", llama("Rome"), "<|eot_id|>", "<|eot_id|>"), [4]),
    "r1_distill": (replies(THOUGHT, deepseek("Oslo", "7"), deepseek("Rome"), R1_END, R1_END), [1, 3]),
}
# These have no place for some of that, which is then written as text.
INCOMPLETE = ("llama3_1", "r1_distill")


def tokenizer_with(tiny_model, template):
    tokenizer = load_tokenizer(tiny_model)
    specials = re.findall(rf"<[|{BAR}][^<>\s]+[|{BAR}]>", template)
    tokenizer.add_special_tokens({"bos_token": "<|endoftext|>", "additional_special_tokens": sorted(set(specials))})
    tokenizer.chat_template = template
    return tokenizer


@pytest.fixture
def real(shared, tiny_model):
    return lambda name: tokenizer_with(tiny_model, (shared / f"data/chat-templates/{name}.jinja").read_text())


@pytest.fixture
def converse(serve):
    def converse(tokenizer, texts):
        """Return the engine, the samples, and the messages of each request as a template takes them."""
        engine = ScriptedEngine(tokenizer, serve, texts)
        adapter = BaseAdapter(tokenizer=tokenizer, sglang_url=engine.url)
        server = run_app_in_thread(adapter.app)
        adapter.open_session("s")
        client = openai_client(f"http://127.0.0.1:{server.port}/v1", "s")
        messages, requests = [{"role": "system", "content": "Be brief."}, user("Weather?")], []
        try:
            for _ in texts:
                requests.append(list(messages))
                reply = client.chat.completions.create(model="m", messages=messages, tools=[WEATHER]).choices[0].message
                message = reply.model_dump(exclude_none=True) | {"content": reply.content or ""}
                for item in message.get("tool_calls", ()):
                    item["function"]["arguments"] = json.loads(item["function"]["arguments"])
                results = [
                    {"role": "tool", "tool_call_id": item.id, "content": "cold"} for item in reply.tool_calls or ()
                ]
                messages += [message, *(results or [user("Sure?")])]
        finally:
            server.stop()
        return engine, run(adapter.finish_session("s", base_sample=Sample(0, 0))), requests

    return converse


def test_all_templates_are_listed(shared):
    assert {path.stem for path in (shared / "data/chat-templates").glob("*.jinja")} == set(TEMPLATES)


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_conversation_with_tools_and_reasoning_trains_exactly_the_sampled_tokens(real, converse, name):
    tokenizer, (texts, turns) = real(name), TEMPLATES[name]
    engine, samples, requests = converse(tokenizer, texts)
    engine.check_exact(samples)
    assert [sum(item.get("step_loss_mask", 0) for item in sample.agent_messages) for sample in samples] == turns
    calls = [item["function"]["arguments"] for message in requests[-1] for item in message.get("tool_calls", ())]
    assert calls == [{"city": city, "days": 2} for city in ("Oslo", "7", "Rome")]
    options = {"tools": [WEATHER], "add_generation_prompt": True, "tokenize": False}
    if name in INCOMPLETE:
        said = (text.removesuffix(R1_END).removesuffix("<|eot_id|>") for text in texts)
        as_text = [{"role": m["role"], "content": next(said)} if m["role"] == "assistant" else m for m in requests[-1]]
        expected = tokenizer.apply_chat_template(as_text, **options).partition("Weather?")[2]
        assert engine.prompts[-1].partition("Weather?")[2].split() == expected.split()
        assert [engine.prompts[-1].count(text) for text in ("Forecast", "Oslo", "Rome", "cold")] == [1, 1, 1, 4]
    else:
        assert engine.prompts == [tokenizer.apply_chat_template(messages, **options) for messages in requests]


@pytest.mark.parametrize("name", ["qwen3", "glm4moe"])
def test_reasoning_of_a_much_earlier_turn_is_dropped_as_the_template_drops_it(real, converse, name):
    texts = TEMPLATES[name][0]
    plain = [re.sub(r"(?s)<think>.*</think>\n\n", "", text).replace("let me see", "") for text in texts]
    engine, samples, _ = converse(real(name), [texts[0], plain[1], plain[1], plain[2], plain[3]])
    engine.check_exact(samples)
    assert ["let me see" in prompt for prompt in engine.prompts] == [False, True, True, True, False]


def test_a_template_that_counts_its_turns_is_rendered_whole(tiny_model, converse):
    template = "{% for m in messages %}[{{ loop.index }} {{ m.role }}]{{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}[{{ messages | length + 1 }} assistant]{% endif %}"
    engine, samples, _ = converse(tokenizer_with(tiny_model, template), [f"ok{END}"] * 4)
    engine.check_exact(samples)
    assert len(samples) == 1
    assert re.findall(r"\[(\d) ", engine.prompts[-1]) == list("123456789")


def test_a_turn_renders_a_fixed_number_of_messages(real, converse, monkeypatch):
    tokenizer, counts = real("qwen3"), []
    render = tokenizer.apply_chat_template
    monkeypatch.setattr(tokenizer, "apply_chat_template", lambda m, **o: counts.append(len(m)) or render(m, **o))
    converse(tokenizer, [TEMPLATES["qwen3"][0][1]] * 12)
    assert counts[-10:] == [4] * 10


def test_a_template_without_tools_is_told_of_them_in_text(tiny_model, converse):
    template = "{% for m in messages if m.role != 'tool' %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    template += "{% if add_generation_prompt %}assistant: {% endif %}"
    engine, samples, _ = converse(tokenizer_with(tiny_model, template), [call("Oslo") + END, f"Cold.{END}"])
    engine.check_exact(samples)
    assert json.dumps(WEATHER["function"]) in engine.prompts[0]
    result = f"user: <tool_response>\ncold\n</tool_response>{END}assistant: "
    assert engine.prompts[1] == engine.prompts[0] + call("Oslo") + END + result


def test_an_unknown_format_needs_a_named_parser_and_no_template_is_refused(tiny_model):
    template = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls or [] %}"
    template += "CALL {{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    renderer = Renderer(tokenizer_with(tiny_model, template))
    assert renderer.prompt([user("a")], []).new_ids == [ord("a")]
    with pytest.raises(ApiError, match="--agent-tool-call-parser"):
        renderer.prompt([user("a")], [WEATHER])
    with pytest.raises(UsageError, match="needs a chat template"):
        Renderer(tokenizer_with(tiny_model, ""))


def test_a_reply_that_was_cut_off_is_continued_with_a_masked_end(tiny_model):
    tokenizer = load_tokenizer(tiny_model)
    renderer, messages = Renderer(tokenizer), [user("a"), {"role": "assistant", "content": "so"}, user("b")]
    prompt = renderer.continuation(renderer.prompt(messages[:1], []), Sampled("so", ""), messages, [])
    assert tokenizer.decode(prompt.new_ids) == f"{END}\n<|im_start|>user\nb{END}\n<|im_start|>assistant\n"


WRITERS = {
    "qwen25": lambda *cities: "\n".join(map(call, cities)),
    "qwen3_coder": lambda *cities: "\n".join(map(xml, cities)),
    "glm45": lambda *cities: "\n".join(map(glm, cities)),
    "deepseekv3": deepseek,
    "llama3": lambda *cities: "<|python_tag|>" + ";".join(map(llama, cities)),
}


def check_format(name, tool_format):
    for cities in ["Oslo"], ["São Paulo", "7", "a <b> {c}"]:
        around, calls = tool_format.read("I will look.\n" + WRITERS[name](*cities), [WEATHER])
        assert calls == [ToolCall("weather", {"city": city, "days": 2}) for city in cities], name
        assert "".join(around).strip() == "I will look.", name
    assert tool_format.read("No call, {only} text.", [WEATHER]) == (["No call, {only} text."], []), name


def check_sglangs_parsers(model):
    tokenizer = load_tokenizer(model)
    for name in FORMATS:
        check_format(name, sglang_format(name))
    renderer = Renderer(tokenizer, None, "pythonic", "deepseek-r1")
    reply = renderer.parse('hm</think>[weather(city="Oslo")]', [WEATHER], False)
    assert (reply.reasoning, reply.calls) == ("hm", (ToolCall("weather", {"city": "Oslo"}),))
    for parsers in ("qwen4", None), (None, "qwen4"):
        with pytest.raises(UsageError, match=r"SGLang has no .* 'qwen4'"):
            Renderer(tokenizer, None, *parsers)


@pytest.mark.parametrize("name", FORMATS)
def test_the_built_in_formats_read_calls(name):
    check_format(name, FORMATS[name])


@pytest.mark.slow
@needs_sglang
def test_sglangs_parsers_read_the_same_and_others_can_be_named(tiny_model):
    """In a process of its own, since SGLang patches transformers."""
    done = run_script("tests/rollout/test_agent_templates.py", str(tiny_model))
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("name", FORMATS)
def test_any_cut_of_a_call_is_text_or_an_error_of_the_formats_own(name):
    text = WRITERS[name]("Oslo")
    for broken in [*(text[:end] for end in range(len(text))), *(text[:at] + text[at + 1 :] for at in range(len(text)))]:
        try:
            calls = FORMATS[name].read(broken, [WEATHER])[1]
        except ValueError:
            continue
        assert all(isinstance(item.name, str) and isinstance(item.arguments, dict) for item in calls)


if __name__ == "__main__":
    check_sglangs_parsers(sys.argv[1])
