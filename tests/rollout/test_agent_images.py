"""Agents that send images, on the embedded engine and against transformers."""

import json
from unittest import mock

import openai
import pytest
import torch

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.image_tokens import PLACEHOLDER
from slime.data.image_files import ImageReader, encode_image_for_rollout_engine
from slime.data.tokenizer import load_tokenizer
from slime.engines.process import EngineProcess
from slime.engines.spec import EngineSpec
from slime.rollout.runner import RolloutRunner
from tests.images import load_whole_model, logits_of, noise, processed
from tests.rollout.agents import ANTHROPIC_WEATHER, END, ScriptedEngine, anthropic_client, call, openai_client, user

ROW, LATER, OTHER = noise(0, 43, 21), noise(1, 16, 30), noise(2, 16, 30)
FLAGS = '--agent-function-path plugins.agent --multimodal-keys {"image":"images"} --rollout-batch-size 1'


def part(image):
    url = image if isinstance(image, str) else encode_image_for_rollout_engine(image)
    return {"type": "image_url", "image_url": {"url": url}}


def block(image):
    data = encode_image_for_rollout_engine(image).partition(",")[2]
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}


def reply_to(base_url, messages):
    return openai_client(base_url).chat.completions.create(model="m", messages=messages).choices[0].message


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_random_checkpoint("tiny-qwen3_vl", folder := tmp_path_factory.mktemp("model"), num_hidden_layers=2)
    return folder


@pytest.fixture
def play(configure, model, plugins, request):
    def play(agent, engines, flags="", prompt="<image>?"):
        plugins.agent = agent
        rows = [{"input": prompt, "images": [encode_image_for_rollout_engine(ROW)], "label": 0}]
        runner = RolloutRunner(configure(f"{FLAGS} {flags}", rows=rows), model, 2048)
        request.addfinalizer(runner.close)
        runner.connect(engines)
        return runner.generate(0, lambda sample: None).samples

    return play


def test_images_of_the_row_and_of_later_turns_have_the_log_probs_of_transformers(play, model, tmp_path):
    def agent(args, sample, base_url):
        messages = [user(sample.prompt)]
        messages += [reply_to(base_url, messages), user([{"type": "text", "text": "And"}, part(LATER)])]
        messages += [reply_to(base_url, messages), user("So?")]
        reply_to(base_url, messages)
        messages[2] = user([{"type": "text", "text": "And"}, part(OTHER)])  # the same ids, and other pixels
        reply_to(base_url, messages)

    engine = EngineProcess(
        EngineSpec("embedded", model, reads_images=True), tmp_path / "log", environment={"OMP_NUM_THREADS": "1"}
    )
    try:
        samples = play(agent, [engine.wait_until_ready()], "--n-samples-per-prompt 1 --rollout-max-response-len 2")
    finally:
        engine.stop()
    assert [sample.agent_messages[2]["content"] for sample in samples] == [f"And{PLACEHOLDER}"] * 2
    assert [sum(sample.loss_mask) for sample in samples] == [6, 2]
    reference = load_whole_model(model).requires_grad_(False)
    for sample, later in zip(samples, [LATER, OTHER], strict=True):
        inputs, response = processed(model, [ROW, later]), sample.tokens[-sample.response_length :]
        torch.testing.assert_close(dict(sample.multimodal_train_inputs), inputs)
        table = logits_of(reference, sample.tokens[:-1], inputs)[-len(response) :].log_softmax(-1)
        expected = table[range(len(response)), response] * torch.tensor(sample.loss_mask)
        torch.testing.assert_close(torch.tensor(sample.rollout_log_probs), expected, atol=1e-4, rtol=0)


def test_images_in_tool_results_follow_their_calls_and_are_decoded_once(play, model, serve, start):
    def agent(args, sample, base_url):
        client, messages = anthropic_client(base_url), sample.prompt
        options = {"model": "m", "messages": messages, "tools": [ANTHROPIC_WEATHER]}
        uses = client.messages.create(**options, max_tokens=400).content
        results = [
            {"type": "tool_result", "tool_use_id": use.id, "content": [block(image)]}
            for use, image in zip(uses, [LATER, OTHER], strict=True)
        ]
        messages += [{"role": "assistant", "content": uses}, user(results[::-1])]
        counted = client.messages.count_tokens(**options).input_tokens
        return counted + client.messages.create(**options, max_tokens=400).usage.output_tokens

    engine = ScriptedEngine(load_tokenizer(model), serve, [f"{call('Oslo')}\n{call('Lima')}{END}", f"Cold.{END}"])
    flags = "--n-samples-per-prompt 1 --rollout-max-response-len 400"
    with mock.patch.object(ImageReader, "read", autospec=True, side_effect=ImageReader.read) as reads:
        [sample] = play(agent, start.addresses([engine.url]), flags, [user("<image>?")])
    assert sum(isinstance(item.args[1], str) for item in reads.call_args_list) == 3
    torch.testing.assert_close(dict(sample.multimodal_train_inputs), processed(model, [ROW, LATER, OTHER]))
    assert sample.reward == len(sample.tokens)
    images = sample.multimodal_inputs["images"]
    assert engine.bodies[1]["image_data"] == list(map(encode_image_for_rollout_engine, images))
    assert engine.prompts[1].count(PLACEHOLDER) == 3
    assert (
        json.loads((model / "config.json").read_text())["image_token_id"]
        in (engine.bodies[1]["sampling_params"]["stop_token_ids"])
    )


def test_an_image_that_cannot_be_read_is_refused_and_a_sample_has_only_those_that_were_sent(
    play, serve, start, tmp_path
):
    LATER.save(tmp_path / "a.png")
    refused = [
        ([user([part(str(tmp_path / "a.png"))])], "is not base64|is damaged"),
        ([user([part(f"{serve()}/a.png")])], "--fetch-image-urls"),
        ([user([part("data:image/png;base64,AAAA")])], "is damaged"),
        ([user([part(noise(3, 101, 100))])], "--image-pixel-limit"),
        ([user([part(LATER)] * 1000)], "context_length_exceeded"),
        ([user([{"type": "image_url", "image_url": {"url": "data:", "detail": "low"}}])], "--image-max-pixels"),
        ([user(PLACEHOLDER)], "stands for an image"),
        ([{"role": "system", "content": [part(LATER)]}, user("a")], "does not take there"),
    ]

    def agent(args, sample, base_url):
        for messages, words in refused:
            with pytest.raises(openai.BadRequestError, match=words):
                reply_to(base_url, messages)
        reply_to(base_url, [user("a")])

    [sample] = play(agent, start.addresses([serve()]), "--n-samples-per-prompt 1 --image-pixel-limit 10000")
    assert (sample.multimodal_inputs, sample.multimodal_train_inputs) == ({"images": []}, None)
