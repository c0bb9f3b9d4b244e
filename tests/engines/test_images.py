"""Images in the embedded engine, against transformers."""

import asyncio

import pytest
import requests
import torch

from slime.data.image_files import encode_image_for_rollout_engine as encoded
from slime.engines.spec import EngineSpec, Speculation
from slime.models.hf_config import read_hf_config
from tests.engines.harness import ONE_THREAD, started
from tests.images import ids_of, load_whole_model, logits_of, noise, processed, saved_by_transformers

WIDE, TWIN, ODD = noise(0, 40, 16), noise(1, 40, 16), noise(2, 21, 37)


@pytest.fixture(scope="module", params=["qwen3_vl", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def served(request, tmp_path_factory):
    folder = saved_by_transformers(request.param, tmp_path_factory.mktemp("model"))
    spec = EngineSpec("embedded", folder, reads_images=True, speculation=Speculation(None, num_steps=2))
    with started(spec, tmp_path_factory.mktemp("engine"), ONE_THREAD) as server:
        yield folder, f"{server.process.address.url}/generate"


def ask(url, **body):
    params = {"max_new_tokens": 12, "top_k": 100, "sampling_seed": 1, "ignore_eos": True}
    return requests.post(url, json={"sampling_params": params, "return_logprob": True} | body, timeout=120)


def test_log_probs_are_those_of_transformers_and_other_pixels_are_another_prompt(served):
    folder, url = served
    prompts = [[[5, 6], WIDE, [7]], [[5, 6], TWIN, [7]], [[5, 6], WIDE, [7]], [ODD, WIDE, [8], ODD], [[9, 10, 11]]]

    async def together():
        return await asyncio.gather(*(asyncio.to_thread(one, *item) for item in enumerate(prompts)))

    def one(number, prompt):
        images = [piece for piece in prompt if not isinstance(piece, list)]
        ids = ids_of(folder, *prompt, expand=number % 2)
        return images, ask(url, input_ids=ids, image_data=list(map(encoded, images))).json()

    model = load_whole_model(folder).requires_grad_(False)
    for prompt, (images, reply) in zip(prompts, asyncio.run(together()), strict=True):
        ids, (found, tokens, _) = (
            ids_of(folder, *prompt),
            zip(*reply["meta_info"]["output_token_logprobs"], strict=True),
        )
        assert reply["meta_info"]["prompt_tokens"] == len(ids)
        table = logits_of(model, [*ids, *tokens[:-1]], processed(folder, images))[len(ids) - 1 :].log_softmax(-1)
        torch.testing.assert_close(torch.tensor(found), table[range(12), tokens], atol=1e-4, rtol=0)


def test_a_bad_image_is_refused_and_the_engine_goes_on(served, tmp_path):
    folder, url = served
    WIDE.save(path := tmp_path / "private.png")
    ids = ids_of(folder, [5], WIDE, expand=False)
    for image_data, named in [
        ([], "count of images, 0"),
        ([encoded(WIDE)] * 2, "count of images, 2"),
        ([encoded(WIDE)[:400]], "cannot be read"),
        ([str(path)], "not base64"),  # it reads no file
        ([url], "fetches no URL"),
        ([encoded(noise(0, 600, 600))], "The images take more than"),
    ]:
        reply = ask(url, input_ids=ids, image_data=image_data)
        assert (reply.status_code, named in reply.text) == (400, True), reply.text
    stray = read_hf_config(folder)["image_token_id"]  # as a model may sample it
    assert ask(url, input_ids=[*ids, stray, 6], image_data=encoded(WIDE)).json()["meta_info"]["prompt_tokens"] == 15
