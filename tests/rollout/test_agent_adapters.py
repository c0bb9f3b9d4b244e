"""THUDM/slime's `slime.agent`, used as its generate plugins use it."""

import itertools

import anthropic
import openai
import pytest
import requests

from slime.agent.adapters import AnthropicAdapter, OpenAIAdapter
from slime.agent.adapters.common import flatten_content
from slime.agent.aiohttp_threaded import FilteredAccessLogger, run_app_in_thread
from slime.core.errors import UsageError
from slime.core.sample import Sample
from slime.data.tokenizer import load_tokenizer
from slime.rollout.event_loop import run
from tests.rollout.agents import (
    ANTHROPIC_WEATHER,
    END,
    ScriptedEngine,
    anthropic_client,
    call,
    openai_client,
    user,
)


@pytest.fixture
def served(tiny_model, serve):
    servers, tokenizer = [], load_tokenizer(tiny_model)

    def served(kind, texts, url=None, **options):
        engine = ScriptedEngine(tokenizer, serve, texts)
        adapter = kind(tokenizer=tokenizer, sglang_url=url or engine.url, **options)
        logging = {"access_log_class": FilteredAccessLogger}
        servers.append(run_app_in_thread(adapter.app, thread_name="adapter", runner_kwargs=logging))
        return engine, adapter, f"http://127.0.0.1:{servers[-1].port}"

    yield served
    for server in servers:
        server.stop()


def test_a_session_gives_samples_once(served):
    engine, adapter, url = served(AnthropicAdapter, [call("Oslo") + END, f"Cold.{END}"], max_turns_per_sid=2)
    adapter.open_session("s", sampling_defaults={"temperature": 0.7, "max_new_tokens": 200})
    with pytest.raises(ValueError, match="open already"):
        adapter.open_session("s")
    client = anthropic_client(url, "s")

    def ask(text, **body):
        options = {"model": "m", "max_tokens": 999, "tools": [ANTHROPIC_WEATHER], "extra_body": body}
        return client.messages.create(messages=[user(text)], **options)

    ask("a", temperature=0.2)
    ask("b")
    with pytest.raises(anthropic.RateLimitError):
        ask("c")
    assert [body["sampling_params"]["temperature"] for body in engine.bodies] == [0.2, 0.7]
    assert {body["sampling_params"]["max_new_tokens"] for body in engine.bodies} == {200}
    base = Sample(group_index=3, index=9, prompt="p", label="l")
    samples = run(adapter.finish_session("s", base_sample=base, reward=0.5, extra_metadata={"task": 1}))
    engine.check_exact(samples)
    assert [(s.group_index, s.index, s.rollout_id, s.label, s.reward) for s in samples] == [(3, 9, 9, "l", 0.5)] * 2
    assert samples[0].metadata.items() >= {"task": 1, "use_tool": True, "ill_formed": False, "truncated": False}.items()
    assert not base.metadata
    assert run(adapter.finish_session("s", base_sample=base)) == []
    with pytest.raises(anthropic.APIStatusError, match="503"):
        ask("d")
    assert requests.get(f"{url}/healthz", timeout=30).ok


def test_a_full_context_replies_empty_and_a_key_must_name_a_session(served):
    engine, adapter, url = served(OpenAIAdapter, itertools.repeat(f"ok{END}"))
    adapter.open_session("s", max_context_tokens=50)
    create = openai_client(f"{url}/v1", "s").chat.completions.create
    choice = create(model="m", messages=[user("x" * 60)]).choices[0]
    assert (choice.message.content, choice.finish_reason, engine.turns) == ("", "length", [])
    with pytest.raises(openai.AuthenticationError):
        openai_client(f"{url}/v1", "other").chat.completions.create(model="m", messages=[user("a")])
    body = {"messages": [user("a")], "metadata": {"session_id": "s"}}
    assert requests.post(f"{url}/v1/chat/completions", json=body, timeout=30).ok
    run(adapter.drop_session("s"))
    assert run(adapter.finish_session("s", base_sample=Sample())) == []


def test_an_abort_is_no_stop(served, serve):
    reasons = iter(["stop", "abort"])

    async def answer(body):
        return {"finish_reason": {"type": next(reasons)}}

    _, adapter, url = served(OpenAIAdapter, [], serve(answer))
    adapter.open_session("s")
    create = openai_client(f"{url}/v1", "s").chat.completions.create
    create(model="m", messages=[user("a")])
    with pytest.raises(openai.InternalServerError, match="aborted"):
        create(model="m", messages=[user("b")])
    assert [item.status for item in run(adapter.finish_session("s", base_sample=Sample()))] == [Sample.Status.ABORTED]


def test_content_is_flattened():
    blocks = [{"type": "text", "text": "a"}, {"type": "tool_result", "content": ["b", {"type": "image"}]}]
    assert (flatten_content(blocks), flatten_content(None), flatten_content("c")) == ("a\nb\n[image]", "", "c")


def test_harnesses_and_sandboxes_are_refused_by_name():
    with pytest.raises(UsageError, match=r"ClaudeCodeHarness is not included.*--agent-function-path"):
        from slime.agent.harness import ClaudeCodeHarness  # noqa: F401
    with pytest.raises(UsageError, match=r"E2BSandbox is not included.*--agent-endpoint-host"):
        from slime.agent.sandbox import E2BSandbox  # noqa: F401
