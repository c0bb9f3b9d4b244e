"""Rollouts with images, on the embedded engine: groups, later turns, SFT, dumps, and a paused request."""

import json
from unittest import mock

import pytest
import torch

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.config.sections.rollout import SFT
from slime.core.errors import RunError
from slime.data.image_files import ImageReader
from slime.data.image_processor import ImageProcessor
from slime.engines.process import EngineProcess
from slime.engines.spec import EngineSpec
from slime.rollout.continuation import Continuation, can_continue
from slime.rollout.runner import RolloutRunner
from slime.rollout.sglang_rollout import generate
from slime.utils.processing_utils import add_image, encode_image_for_rollout_engine, engine_inputs
from tests.images import ids_of, load_whole_model, logits_of, noise, processed

FIRST, SECOND, LATER = noise(0, 43, 21), noise(1, 16, 30), noise(2, 25, 25)
ROWS = [
    {"input": "<image>?", "images": [encode_image_for_rollout_engine(FIRST)], "label": 0},
    {"input": "<image>,<image>", "images": list(map(encode_image_for_rollout_engine, [SECOND, FIRST])), "label": 0},
]
IMAGES_OF_GROUP = [[FIRST], [SECOND, FIRST]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    make_random_checkpoint("tiny-qwen3_vl", folder := tmp_path_factory.mktemp("model"), num_hidden_layers=2)
    return folder


@pytest.fixture(scope="module")
def engine(model, tmp_path_factory):
    spec = EngineSpec("embedded", model, reads_images=True)
    engine = EngineProcess(spec, tmp_path_factory.mktemp("engine") / "log", environment={"OMP_NUM_THREADS": "1"})
    try:
        yield engine.wait_until_ready()
    finally:
        engine.stop()


@pytest.fixture
def collect(configure, model, request):
    def collect(flags="", rows=ROWS, engines=None):
        runner = RolloutRunner(configure(f'--multimodal-keys {{"image":"images"}} {flags}', rows=rows), model, 512)
        request.addfinalizer(runner.close)
        runner.connect([request.getfixturevalue("engine")] if engines is None else engines)
        return runner.generate(0, lambda sample: None).samples

    return collect


def check_against_transformers(model, samples, later=()):
    reference = load_whole_model(model).requires_grad_(False)
    for sample in samples:
        inputs = processed(model, [*IMAGES_OF_GROUP[sample.group_index], *later])
        torch.testing.assert_close(dict(sample.multimodal_train_inputs), inputs)
        response = sample.tokens[-sample.response_length :]
        table = logits_of(reference, sample.tokens[:-1], inputs)[-len(response) :].log_softmax(-1)
        expected = table[range(len(response)), response] * torch.tensor(sample.loss_mask)
        torch.testing.assert_close(torch.tensor(sample.rollout_log_probs), expected, atol=1e-4, rtol=0)


def counted(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def test_a_group_decodes_and_processes_an_image_once_and_a_dump_replays_it(collect, model, tmp_path):
    with counted(ImageReader, "read") as reads, counted(ImageProcessor, "pixel_values") as patchings:
        samples = collect(f"--save-debug-rollout-data {tmp_path}/{{rollout_id}}.pt")
    assert (len(samples), reads.call_count, patchings.call_count) == (6, 3, 3)
    assert len({id(sample.multimodal_train_inputs["pixel_values"]) for sample in samples}) == 2
    check_against_transformers(model, samples)
    assert (tmp_path / "0.pt").stat().st_size < 20_000  # one copy of one image's patches takes 23,040
    check_against_transformers(model, collect(f"--load-debug-rollout-data {tmp_path}/0.pt", engines=[]))


def test_a_plugin_adds_an_image_in_a_later_turn(collect, model, plugins):
    async def two_turns(args, sample, params):
        await generate(args, sample, params | {"max_new_tokens": 2, "top_k": 5})
        sample.append_response_tokens(tokens=[10, *add_image(args, sample, LATER), 11], trainable=False)
        return await generate(args, sample, params | {"max_new_tokens": sample.response_length + 2, "top_k": 5})

    plugins.generate = two_turns
    check_against_transformers(model, collect("--custom-generate-function-path plugins.generate"), [LATER])


def test_sglang_gets_one_token_for_an_image_and_none_that_a_model_sampled(collect, model, plugins, serve, start):
    pad, bodies = json.loads((model / "config.json").read_text())["image_token_id"], []

    async def answer(body):
        bodies.append(body)
        return {"output_token_logprobs": [[-1.0, pad, None]]}

    async def goes_on(args, sample, params):
        return await engine_inputs(args, await generate(args, sample, params))

    plugins.generate, engines = goes_on, start.addresses([serve(answer)])
    collect("--rollout-engine sglang", ROWS[:1], engines)
    assert bodies[0]["input_ids"] == ids_of(model, FIRST, [ord("?")], expand=False)
    assert pad in bodies[0]["sampling_params"]["stop_token_ids"]
    with pytest.raises(RunError, match="which SGLang would take for an image"):
        collect("--rollout-engine sglang --custom-generate-function-path plugins.generate", engines=engines)


def test_a_paused_request_is_sent_its_images_again():
    body = {"input_ids": [1, 2], "image_data": ["data:"], "return_logprob": True}
    assert can_continue(body)
    request = Continuation(body, None, ())
    reply = {"meta_info": {"finish_reason": {"type": "abort"}, "output_token_logprobs": [[-1.0, 7, None]]}}
    assert request.add(reply, is_interrupted=True) is None
    assert request.request().items() >= {"input_ids": [1, 2, 7], "image_data": ["data:"]}.items()


def test_sft_reads_the_images_of_every_turn_and_trains_on_none(collect, model):
    turns = [("user", "<image>?"), ("assistant", "A"), ("user", "And <image>?"), ("assistant", "B")]
    row = ROWS[1] | {"input": [{"role": role, "content": text} for role, text in turns]}
    flags = f"--rollout-function-path {SFT} --loss-type sft_loss --debug-train-only --n-samples-per-prompt 1"
    sample = collect(flags, [row], engines=[])[0]
    torch.testing.assert_close(dict(sample.multimodal_train_inputs), processed(model, [SECOND, FIRST]))
    for image in SECOND, FIRST:
        assert str(ids_of(model, image))[1:-1] in str(sample.tokens)
    trained = [
        token for token, kept in zip(sample.tokens[-sample.response_length :], sample.loss_mask, strict=True) if kept
    ]
    assert bytes(token for token in trained if token < 256) == b"AB"
