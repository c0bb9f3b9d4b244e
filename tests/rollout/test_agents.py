"""--agent-function-path, driven by the real clients through the rollout's runner."""

import asyncio
import itertools
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import anthropic
import openai
import pytest
import requests
from aiohttp import web

from slime.core.errors import RunError, UsageError
from slime.core.sample import Sample
from slime.data.tokenizer import load_tokenizer
from slime.rollout.checks import check_rollout
from slime.rollout.dumps import load_dump
from tests.rollout.agents import (
    ANTHROPIC_WEATHER,
    END,
    WEATHER,
    ScriptedEngine,
    anthropic_client,
    call,
    openai_client,
    user,
)

AGENT = "--agent-function-path plugins.agent"
ONE = f"{AGENT} --rollout-batch-size 1 --n-samples-per-prompt 1 --rollout-max-response-len 400"
TWO_CALLS = f"<think>\nask a tool\n</think>\n\nI will look.\n{call('Oslo')}\n{call('Lima')}{END}"
ANSWER = f"<think>\nso it is\n</think>\n\nCold and a bit wet.{END}"


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return load_tokenizer(tiny_model)


@pytest.fixture
def play(start, serve, plugins, tokenizer):
    """Runs one round of an agent against scripted replies, and returns the engine and the result."""

    def play(agent, texts=None, flags="", context=4096, **options):
        plugins.agent, engine = agent, ScriptedEngine(tokenizer, serve, texts or itertools.repeat(f"so be it{END}"))
        runner = start([engine.url], f"{ONE} {flags}", context, **options)
        return engine, runner.generate(0, lambda sample: None)

    return play


def ask(base_url, messages, **options):
    return openai_client(base_url).chat.completions.create(model="m", messages=messages, **options).choices[0]


def say_once(args, sample, base_url):
    ask(base_url, [user(sample.prompt)])


@pytest.mark.parametrize("streams", [False, True])
def test_the_openai_client_gets_reasoning_and_parallel_calls(play, streams):
    def agent(args, sample, base_url):
        client, messages = openai_client(base_url), [{"role": "developer", "content": "Be brief."}, user("Weather?")]

        def create():
            options = {"model": "m", "messages": messages, "tools": [WEATHER]}
            if not streams:
                return client.chat.completions.create(**options)
            state = openai.lib.streaming.chat.ChatCompletionStreamState()
            for chunk in client.chat.completions.create(**options, stream=True, stream_options={"include_usage": True}):
                state.handle_chunk(chunk)
            return state.get_final_completion()

        first = create()
        message = first.choices[0].message
        assert (first.choices[0].finish_reason, message.content) == ("tool_calls", "I will look.")
        assert message.reasoning_content == "ask a tool"
        arguments = [json.loads(item.function.arguments) for item in message.tool_calls]
        assert arguments == [{"city": "Oslo", "days": 2}, {"city": "Lima", "days": 2}]
        messages.append(message)
        for item, text in reversed(list(zip(message.tool_calls, ["cold", "wet"], strict=True))):
            messages.append({"role": "tool", "tool_call_id": item.id, "content": text})
        last = create()
        assert (last.choices[0].finish_reason, last.choices[0].message.content) == ("stop", "Cold and a bit wet.")
        sample.metadata["tokens"] = last.usage.total_tokens
        assert [model.id for model in client.models.list()] == ["policy"]
        return 0.75

    engine, result = play(agent, [TWO_CALLS, ANSWER])
    [sample] = result.samples
    engine.check_exact([sample])
    assert (sample.reward, sample.status, sample.response) == (0.75, Sample.Status.COMPLETED, TWO_CALLS + ANSWER)
    assert sample.metadata == {"tokens": len(sample.tokens), "round_number": 2}
    results = f"\n<|im_start|>tool\ncold{END}\n<|im_start|>tool\nwet{END}\n<|im_start|>assistant\n"
    assert engine.prompts[1] == engine.prompts[0] + TWO_CALLS + results
    assert [item["role"] for item in sample.agent_messages] == "system user assistant tool tool assistant".split()
    counts = {name: result.metrics[f"rollout/agent/{name}"] for name in ("turns", "forks", "tool_calls")}
    assert counts == {"turns": 2, "forks": 0, "tool_calls": 2}


@pytest.mark.parametrize("streams", [False, True])
def test_the_anthropic_client_gets_thinking_and_parallel_calls(play, streams):
    def agent(args, sample, base_url):
        client, messages = anthropic_client(base_url), [user("Weather?")]
        system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
        options = {"model": "m", "messages": messages, "tools": [ANTHROPIC_WEATHER], "system": system}
        options["thinking"] = {"type": "enabled", "budget_tokens": 1024}

        def create():
            if not streams:
                return client.messages.create(**options, max_tokens=2048)
            with client.messages.stream(**options, max_tokens=2048) as stream:
                return stream.get_final_message()

        first = create()
        thought, text, *uses = first.content
        assert (first.stop_reason, thought.thinking, text.text) == ("tool_use", "ask a tool", "I will look.")
        assert [use.input for use in uses] == [{"city": "Oslo", "days": 2}, {"city": "Lima", "days": 2}]
        results = [{"type": "tool_result", "tool_use_id": use.id, "content": "cold"} for use in uses]
        results[1] |= {"content": [{"type": "text", "text": "no such city"}], "is_error": True}
        messages += [{"role": "assistant", "content": first.content}, user(results)]
        counted, last = client.messages.count_tokens(**options).input_tokens, create()
        assert (last.stop_reason, last.content[-1].text) == ("end_turn", "Cold and a bit wet.")
        assert counted == last.usage.input_tokens
        return counted + last.usage.output_tokens

    engine, result = play(agent, [TWO_CALLS, ANSWER])
    [sample] = result.samples
    engine.check_exact([sample])
    assert sample.reward == len(sample.tokens)
    assert f"tool\ncold{END}\n<|im_start|>tool\nError: no such city{END}" in engine.prompts[1]


def test_smolagents_trains_unchanged(play):
    import smolagents

    @smolagents.tool
    def weather(city: str, days: int) -> str:
        """Forecast.

        Args:
            city: Where.
            days: How long.
        """
        return f"{days} days of snow in {city}"

    def agent(args, sample, base_url):
        model = smolagents.OpenAIModel("policy", api_base=base_url, api_key="unused", tool_choice="auto")
        return float(smolagents.ToolCallingAgent([weather], model, verbosity_level=-1).run("Weather?") == "snow")

    final = f'<tool_call>\n{{"name": "final_answer", "arguments": {{"answer": "snow"}}}}\n</tool_call>{END}'
    engine, result = play(agent, [call("Oslo") + END, final], context=16384)
    engine.check_exact(result.samples)
    assert "2 days of snow in Oslo" in engine.prompts[1]
    assert result.raw_rewards == [1, 1]  # it writes its calls back in words of its own, which forks


def test_rewritten_histories_fork_and_each_token_trains_once(play, tmp_path):
    def agent(args, sample, base_url):
        def step(messages, text):
            return [*messages, {"role": "assistant", "content": ask(base_url, messages).message.content}, user(text)]

        first = step([user("task")], "more")
        with ThreadPoolExecutor(2) as pool:  # sub-agents, one of which inherits the history
            main, _ = pool.map(step, [first, [user("a side task")]], ["on", "unused"])
        step(first, "unused")  # a retry of a turn that has been answered
        main = step(main, "on")
        step([*main[:-2], {"role": "assistant", "content": "edited"}, user("on")], "unused")
        step([user("a summary")], "unused")

    texts = (f"a reply of {number}{END}" for number in itertools.count())
    engine, result = play(agent, texts, f"--save-debug-rollout-data {tmp_path}/{{rollout_id}}.pt")
    engine.check_exact(result.samples)
    trained = [[item.get("step_loss_mask") for item in sample.agent_messages[1::2]] for sample in result.samples]
    assert trained == [[1], [0, 1], [1, 1, 1], [0, 0, 0, 1], [1]]
    assert (result.metrics["rollout/agent/forks"], result.metrics["rollout/agent/turns"]) == (4, 7)
    assert [sample.to_dict() for sample in load_dump(tmp_path / "0.pt")] == [item.to_dict() for item in result.samples]


def test_a_reply_that_is_only_spelled_differently_does_not_fork_and_dropped_reasoning_does(play):
    def agent(args, sample, base_url):
        messages = [user("Weather?")]
        for keeps_reasoning in True, False, True:
            message = ask(base_url, messages, tools=[WEATHER]).message.model_dump()
            message["reasoning_content"] = message["reasoning_content"] if keeps_reasoning else None
            messages += [message, {"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "ok"}]

    odd = '<think>hm </think> <tool_call>{ "arguments":{"city":"Os\\u006co"},"name":"weather"}</tool_call>\n' + END
    engine, result = play(agent, [odd] * 3)
    engine.check_exact(result.samples)
    assert [sample.response for sample in result.samples] == [odd * 2, odd]
    assert engine.prompts[1].startswith(engine.prompts[0] + odd)
    assert engine.prompts[2].count("hm") == 1


@pytest.mark.parametrize("group_rm", ["", "--group-rm"])
def test_an_episode_is_scored_and_counted_once(play, plugins, group_rm):
    def agent(args, sample, base_url):
        for number in range(1 + 3 * (sample.index == 0)):
            ask(base_url, [user(f"task {number}")])

    scored = []

    async def reward(args, given):
        samples = given if group_rm else [given]
        scored.extend((sample.index, sample.agent_messages[0]["content"]) for sample in samples)
        rewards = [float(sample.index == 0) for sample in samples]
        return rewards if group_rm else rewards[0]

    plugins.reward = reward
    _, result = play(agent, flags=f"--n-samples-per-prompt 2 --disable-grpo-std-normalization {group_rm}")
    assert sorted(scored) == [(0, "task 3"), (1, "task 0")]
    assert [sample.rollout_id for sample in result.samples] == [0, 0, 0, 0, 1]
    assert result.rewards == [0.5] * 4 + [-0.5]
    assert [result.metrics[f"rollout/{name}"] for name in ("raw_reward", "rewards", "agent/forks")] == [0.5, 0, 1.5]


def test_limits_stops_and_tool_choices_are_honoured(play):
    def agent(args, sample, base_url):
        cut = ask(base_url, [user("a")], max_tokens=4, temperature=0.5, top_p=1, n=1, user="me")
        assert (cut.finish_reason, cut.message.content) == ("length", "one ")
        assert ask(base_url, [user("b")], max_completion_tokens=3).finish_reason == "stop"  # its last token is the end
        assert ask(base_url, [user("c")], stop="STOP").message.content == "one "
        stopped = anthropic_client(base_url).messages.create(
            model="m", messages=[user("d")], max_tokens=9999, stop_sequences=["STOP"]
        )
        assert (stopped.stop_reason, stopped.stop_sequence, stopped.content[0].text) == ("stop_sequence", "STOP", "a")
        assert len(ask(base_url, [user("e")], tools=[WEATHER], parallel_tool_calls=False).message.tool_calls) == 1
        assert not ask(base_url, [user("f")], tools=[WEATHER], tool_choice="none").message.tool_calls
        ask(base_url, [user("g")], reasoning_effort="none")

    texts = [f"one two{END}", f"ok{END}", "one STOP", "aSTOP", TWO_CALLS, TWO_CALLS, END]
    engine, result = play(agent, texts, "--rollout-temperature 0.5 --rollout-stop HALT")
    engine.check_exact(result.samples)
    params = [body["sampling_params"] for body in engine.bodies]
    assert [item["max_new_tokens"] for item in params[:4]] == [4, 3, 400, 400]
    assert (params[1]["stop"], params[2]["stop"]) == (["HALT"], ["HALT", "STOP"])
    assert len({item["sampling_seed"] for item in params}) == len(params)
    assert engine.prompts[-1].endswith("<think>\n\n</think>\n\n")


def test_the_runs_template_options_reach_the_endpoint(play):
    engine, _ = play(say_once, flags='--apply-chat-template-kwargs {"enable_thinking":false}')
    assert engine.prompts[0].endswith("<think>\n\n</think>\n\n")


def test_a_call_that_cannot_be_made_stays_text(play):
    strict = {"type": "function", "function": WEATHER["function"] | {"strict": True}}
    broken = [
        call("Oslo")[:-5],
        call("Oslo").replace("weather", "other"),
        call("Oslo").replace("2", "NaN"),
        call("Oslo").replace("2", '"two"'),
        call("Oslo") + "<tool_call>[]</tool_call>",
    ]

    def agent(args, sample, base_url):
        messages = [user("Weather?")]
        for text in broken:
            choice = ask(base_url, messages, tools=[strict])
            assert (choice.finish_reason, choice.message.content, choice.message.tool_calls) == ("stop", text, None)
            messages += [choice.message, user("Again.")]
        assert ask(base_url, messages, tools=[strict]).finish_reason == "tool_calls"

    engine, result = play(agent, [text + END for text in [*broken, call("Oslo")]])
    engine.check_exact(result.samples)
    assert (result.metrics["rollout/agent/malformed_calls"], result.metrics["rollout/agent/forks"]) == (5, 0)


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}
BAD_CALL = {"role": "assistant", "tool_calls": [{"id": "1", "function": {"name": "weather", "arguments": "{"}}]}
REFUSED_BY_OPENAI = [
    ({"temperature": 0}, "temperature", "--rollout-temperature 1"),
    ({"top_p": 0.9}, "top_p", "--rollout-top-p 1"),
    ({"n": 2}, "n", "one reply"),
    ({"seed": 0}, "seed", "must differ"),
    ({"logprobs": True}, "logprobs", "trainer"),
    ({"presence_penalty": 1}, "presence_penalty", "policy"),
    ({"response_format": {"type": "json_object"}}, "response_format", "constrained"),
    ({"tool_choice": "required"}, "tool_choice", '"auto"'),
    ({"reasoning_effort": "high"}, "reasoning_effort", "chat template"),
    ({"chat_template_kwargs": {"messages": []}}, "messages", "no option"),
    ({"best_of": 2}, "best_of", "does not implement"),
    ({"max_tokens": 0}, "max_tokens", "greater than"),
    ({"stop": [""]}, "stop", "at least 1"),
    ({"messages": []}, "messages", "at least 1"),
    ({"messages": [user([IMAGE])]}, "messages", "--multimodal-keys"),
    ({"messages": [user([{"type": "input_audio"}])]}, "messages", "'input_audio'"),
    ({"messages": [user("a"), {"content": "b"}]}, "messages", "messages[1] lacks the field 'role'"),
    ({"messages": [user(7)]}, "messages", "malformed"),
    ({"messages": [user("a"), BAD_CALL, user("b")]}, "messages", "no JSON object"),
    ({"tools": [{"type": "custom"}]}, "tools", "'custom'"),
    ({"messages": [user("x" * 5000)]}, "messages", "maximum context length is 4096"),
]
REFUSED_BY_ANTHROPIC = [
    ({"top_k": 5}, "--rollout-top-k -1"),
    ({"tool_choice": {"type": "any"}}, "tool_choice"),
    ({"messages": [user("a"), {"role": "assistant", "content": "b"}]}, "prefill"),
    ({"messages": [user([{"type": "image", "source": {"type": "file"}}])]}, "file_id"),
    ({"messages": [user([{"type": "tool_result", "tool_use_id": "1", "content": [{"type": "file"}]}])]}, "'file'"),
    ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_20250124"),
    ({"container": "c"}, "container"),
    ({"messages": [user("x" * 5000)], "stream": True}, "prompt is too long"),
]


def test_what_cannot_be_honoured_is_refused_in_each_protocols_form(play):
    def agent(args, sample, base_url):
        ours, theirs = openai_client(f"{base_url}/v1"), anthropic_client(base_url)
        for body, param, words in REFUSED_BY_OPENAI:
            with pytest.raises(openai.BadRequestError) as caught:
                ours.chat.completions.create(model="m", messages=[user("a")], extra_body=body)
            assert (caught.value.param, caught.value.type) == (param, "invalid_request_error")
            assert words in caught.value.body["message"]
        assert caught.value.code == "context_length_exceeded"
        for body, words in REFUSED_BY_ANTHROPIC:
            with pytest.raises(anthropic.BadRequestError) as caught:
                theirs.messages.create(model="m", messages=[user("a")], max_tokens=9, extra_body=body)
            assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")
            assert words in caught.value.body["error"]["message"]
        with pytest.raises(openai.NotFoundError, match="chat/completions"):
            ours.responses.create(model="m", input="a")
        for data in "{", "[]", '{"messages": [{"role": "user", "content": "\\ud800"}]}':
            assert requests.post(f"{base_url}/chat/completions", data, timeout=30).status_code == 400
        say_once(args, sample, base_url)

    engine, result = play(agent)
    assert len(engine.turns) == 1
    assert result.samples[0].status is Sample.Status.COMPLETED


def test_an_episode_has_its_own_secret_url_on_loopback_until_it_ends(play):
    urls = []

    def agent(args, sample, base_url):
        urls.append(base_url)
        with pytest.raises(openai.NotFoundError):
            ask(base_url[:-1], [user("a")])
        ask(base_url, [user(f"episode {sample.index}")])

    engine, result = play(agent, flags="--n-samples-per-prompt 3")
    engine.check_exact(result.samples)
    assert [sample.agent_messages[0]["content"] for sample in result.samples] == [f"episode {n}" for n in range(3)]
    assert {urlsplit(url).hostname for url in urls} == {"127.0.0.1"}
    assert len({urlsplit(url).path for url in urls if len(urlsplit(url).path) > 20}) == 3
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        anthropic_client(urls[0]).messages.create(model="m", messages=[user("a")], max_tokens=9)


def test_an_agents_requests_do_not_go_to_the_users_proxy(play, serve, monkeypatch):
    async def refuse(body):
        return web.Response(status=502)

    for name, value in {"http_proxy": serve(refuse), "no_proxy": "", "NO_PROXY": "intranet"}.items():
        monkeypatch.setenv(name, value)
    engine, result = play(say_once)
    engine.check_exact(result.samples)
    assert os.environ["NO_PROXY"] == "intranet,127.0.0.1"


def test_a_full_context_truncates_an_episode_that_a_reward_function_can_score(play):
    def agent(args, sample, base_url):
        messages = [user("go")]
        while True:
            messages += [ask(base_url, messages).message, user("x" * 100)]

    engine, result = play(agent, context=300)
    engine.check_exact(result.samples)
    assert [sample.status for sample in result.samples] == [Sample.Status.TRUNCATED]
    with pytest.raises(RunError, match="--rollout-max-context-len"):
        play(agent, context=300, reward="")


def test_a_request_whose_client_gave_up_is_not_trained(start, serve, plugins):
    async def answer(body):
        await asyncio.sleep(30 if len(body["input_ids"]) > 100 else 0)

    async def agent(args, sample, base_url):
        async with openai.AsyncOpenAI(base_url=base_url, api_key="unused", max_retries=0) as client:
            create = client.chat.completions.create
            messages = [user("a"), (await create(model="m", messages=[user("a")])).choices[0].message]
            with pytest.raises(openai.APITimeoutError):
                await create(model="m", messages=[*messages, user("x" * 100)], timeout=0.3)
            await asyncio.sleep(0.3)
            await create(model="m", messages=[*messages, user("b")])

    plugins.agent = agent
    [sample] = start([serve(answer)], ONE).generate(0, lambda sample: None).samples
    assert [message["content"] for message in sample.agent_messages] == ["a", "7", "b", "7"]


def test_an_async_agent_that_blocks_its_loop_is_still_answered(play):
    async def agent(args, sample, base_url):
        say_once(args, sample, base_url)

    engine, result = play(agent, flags="--n-samples-per-prompt 2")
    engine.check_exact(result.samples)


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (lambda args, sample, base_url: 1.0, "got no reply"),
        (say_once, "returned None, and the run has no reward function"),
        (lambda *given: say_once(*given) or "good", "--agent-function-path plugins.agent must give a finite number"),
        (lambda *given: 1 / 0, "ZeroDivisionError"),
        (lambda *given: next(iter(())), "StopIteration"),
    ],
)
def test_an_agents_mistakes_are_named(play, agent, words):
    with pytest.raises(RunError, match=words):
        play(agent, reward="")


def test_failed_episodes_are_retried_from_the_start_or_dropped(play, monkeypatch):
    monkeypatch.setattr("slime.rollout.sample_errors._FIRST_BACKOFF_SECONDS", 0)
    tries = []

    async def agent(args, sample, base_url):
        tries.append(sample.index)
        assert (sample.metadata, sample.prompt) == ({}, [user("a")])
        sample.prompt[0]["content"] += " edited"
        sample.metadata["try"] = tries.count(sample.index)
        await asyncio.to_thread(ask, base_url, [user(f"try {sample.metadata['try']}")])
        if sample.index == 0 or (sample.index == 1 and sample.metadata["try"] == 1):
            raise ValueError("the tool broke")

    flags = "--n-samples-per-prompt 3 --on-sample-error drop --max-sample-retries 1 --max-dropped-ratio 0.5"
    _, result = play(agent, flags=flags, rows=[{"input": [user("a")], "label": 0}])
    assert [sample.remove_sample for sample in result.samples] == [True, False, False]
    assert [sample.agent_messages[0]["content"] for sample in result.samples[1:]] == ["try 2", "try 1"]
    assert (result.metrics["rollout/dropped_samples"], result.metrics["rollout/sample_errors"]) == (1, 3)


def test_a_stuck_agent_meets_its_deadline(play):
    async def agent(args, sample, base_url):
        await asyncio.sleep(30)

    with pytest.raises(RunError, match=r"(?s)--sample-timeout.*agent function.*asyncio.sleep\(30\)"):
        play(agent, flags="--sample-timeout 0.2")


def test_an_agent_cannot_hide_an_engines_failure(start, serve, plugins):
    async def fail(body):
        return web.Response(status=500, text="out of order")

    def agent(args, sample, base_url):
        with pytest.raises(openai.InternalServerError):
            say_once(args, sample, base_url)
        return 1.0

    plugins.agent = agent
    with pytest.raises(RunError, match=r"engine-0.*out of order"):
        start([serve(fail)], ONE).generate(0, lambda sample: None)


@pytest.fixture
def straggler(serve):
    """An engine that holds a request that says "wait" until an abort, at which it has sampled one token."""

    class Engine:
        version, aborts, waiting = 1, 0, 0

        async def answer(self, body):
            aborts, reason, ids = self.aborts, "stop", body["input_ids"]
            if b"wait" in bytes(token for token in ids if token < 256) and ids[-1] != 55:
                self.waiting += 1
                while aborts == self.aborts:
                    await asyncio.sleep(0.005)
                reason = "abort"
            return {"finish_reason": {"type": reason}, "weight_version": str(self.version)}

        def abort(self):
            self.aborts += 1

    engine = Engine()
    engine.url = serve(engine.answer, engine.abort)
    return engine


def test_a_full_round_interrupts_its_surplus_episodes_which_start_anew(start, straggler, plugins):
    begun = []

    async def agent(args, sample, base_url):
        begun.append(sample.index)
        if begun.count(1) == 1 == sample.index:
            try:
                await asyncio.to_thread(ask, base_url, [user("wait")])
            finally:
                await asyncio.sleep(0.05)
            await asyncio.sleep(30)
        while not straggler.waiting:
            await asyncio.sleep(0.01)
        await asyncio.sleep(0 if sample.index < 2 else 0.5)
        await asyncio.to_thread(ask, base_url, [user("go")])

    plugins.agent = agent
    runner = start([straggler.url], f"{ONE} --over-sampling-batch-size 2 --partial-rollout")
    [first], [second] = (runner.generate(number, lambda sample: None).samples for number in range(2))
    assert (first.index, second.index, second.response_length) == (0, 1, 1)


def test_an_episode_outlives_a_weight_update(start, straggler, plugins):
    def agent(args, sample, base_url):
        messages = [user("go")]
        messages += [ask(base_url, messages).message, user("wait" if sample.index == 0 else "on")]
        ask(base_url, messages)

    plugins.agent = agent
    runner = start([straggler.url], f"{ONE} --max-staleness 1 --num-rollout 2 --over-sampling-batch-size 2")
    runner.resume(1)
    assert runner.generate(0, lambda sample: None).samples[0].index == 1
    while not straggler.waiting:
        time.sleep(0.01)
    runner.pause()
    straggler.version = 2
    runner.resume(2)
    result = runner.generate(1, lambda sample: None)
    [sample] = result.samples
    end = sample.response_length
    assert sample.weight_version_spans == [["1", 0, 1], ["1", end - 2, end - 1], ["2", end - 1, end]]
    assert (sum(sample.loss_mask), sample.response, result.metrics["rollout/staleness/max"]) == (3, "777", 1)


def test_evaluation_counts_episodes_and_lets_the_agent_choose_its_temperature(start, serve, plugins, tmp_path):
    seen = []

    async def answer(body):
        seen.append(body["sampling_params"]["temperature"])

    def agent(args, sample, base_url, evaluation):
        assert evaluation and sample.prompt == "x" * sample.label  # not templated
        for number in range(sample.label):
            ask(base_url, [user(f"task {number}")], **({"temperature": 0.3} if number else {}))
        return float(sample.label == 5)

    plugins.agent = agent
    flags = (
        f"--apply-chat-template --eval-interval 1 --eval-prompt-data e {tmp_path}/prompts.jsonl --eval-temperature 0"
    )
    metrics, _ = start([serve(answer)], f"{ONE} {flags}", reward="").evaluate(0)
    assert (metrics["eval/e"], metrics["eval/e/agent/forks"]) == (0.2, 2)
    assert sorted(seen) == [0] * 5 + [0.3] * 10


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--agent-function-path plugins.reward", r"function of \(args, sample, base_url\)"),
        (f"{AGENT} --custom-generate-function-path plugins.agent", "custom-generate"),
        ("--agent-endpoint-host localhost", "needs --agent-function-path"),
        (f"{AGENT} --agent-endpoint-host 0.0.0.0", "Name the address"),
    ],
)
def test_mistakes_in_the_flags_are_found_before_launch(configure, plugins, flags, words):
    plugins.agent = say_once
    with pytest.raises(UsageError, match=words):
        check_rollout(configure(flags))
