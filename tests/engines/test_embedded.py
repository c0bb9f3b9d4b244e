"""What the embedded engine promises beyond the contract."""

import base64
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import requests
import torch
from safetensors.torch import save_file

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.errors import RunError
from slime.core.units import MIB
from slime.engines.client import CACHES, WEIGHTS
from slime.engines.spec import EngineSpec, Speculation
from slime.models import load_spec
from slime.models.presets import PRESETS
from slime.weight_sync import control
from tests.engines.harness import PROMPT, expected_log_probs, load_model, log_prob_gap, sender_of, started, weights_of


def refusal(server, route, **body):
    reply = server.call(route, admin=True, **body)
    assert reply.status_code == 400
    return reply.json()["error"]["message"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({"input_ids": PROMPT, "sampling_params": {"min_p": 0.1}}, "min_p"),
        ({"input_ids": PROMPT, "sampling_params": {"top_k": 0}}, "top_k"),
        ({"input_ids": PROMPT, "background": True}, "background"),
        ({"input_ids": PROMPT, "top_logprobs_num": 2}, "top_logprobs_num"),
        ({"input_ids": [PROMPT]}, "input_ids"),
        ({"input_ids": [500]}, "between 0 and 499"),
        ({"input_ids": []}, "0 tokens"),
        ({}, "input_ids or text"),
        ({"text": "a " * 200_000}, "characters, which is the limit"),
    ],
)
def test_refusals_name_their_cause(embedded, body, cause):
    assert cause in refusal(embedded, "generate", **body)


def test_no_new_tokens(embedded):
    reply = embedded.generate(max_new_tokens=0)
    assert (reply["output_ids"], reply["meta_info"]["finish_reason"]["type"]) == ([], "length")


def test_a_seeded_draw_depends_only_on_its_seed_and_position(embedded):
    def draw(seed, prompt=PROMPT, length=16):
        return embedded.generate(prompt, temperature=1, max_new_tokens=length, sampling_seed=seed)["output_ids"]

    alone = [draw(seed) for seed in range(4)]
    assert len(set(map(tuple, alone))) == 4
    with embedded.busy(), ThreadPoolExecutor(8) as pool:
        assert list(pool.map(draw, [3, None, 2, 1, None, 0]))[:4:2] == [alone[3], alone[2]]
    assert draw(0, PROMPT + alone[0][:5], 11) == alone[0][5:]
    assert draw(None) != draw(None)


def test_seeded_draws_follow_the_distribution(embedded, reference):
    """Each token's place in its cumulative distribution is uniform, and independent of the one before."""
    output = embedded.generate(temperature=1, max_new_tokens=400, sampling_seed=0)["output_ids"]
    places = expected_log_probs(reference, PROMPT, output).exp().cumsum(1)[range(400), output]
    assert (places.sort().values - torch.linspace(0, 1, 400)).abs().max() < 0.1
    assert torch.corrcoef(torch.stack([places[1:], places[:-1]]))[0, 1].abs() < 0.2


@pytest.mark.parametrize("speculates", [False, True])
def test_experts_and_their_routes_match_transformers(speculates, tmp_path):
    folder, draft = tmp_path / "model", tmp_path / "draft"
    make_random_checkpoint("tiny-moe", folder, draft, norm_topk_prob=not speculates)
    model = load_model(folder)
    asked = [(PROMPT, 9), (PROMPT, 14), (PROMPT, 1), ([9], 6), (list(range(40)), 20), (PROMPT[:3], 0)]
    with started(
        EngineSpec("embedded", folder, speculation=Speculation(draft) if speculates else None), tmp_path
    ) as server:

        def ask(prompt, length):
            params = {"max_new_tokens": length, "ignore_eos": True}
            body = {"input_ids": prompt, "sampling_params": params, "return_logprob": True}
            return server.call("generate", **body, return_routed_experts=True).json()

        with ThreadPoolExecutor(len(asked)) as pool:
            replies = list(pool.map(ask, *zip(*asked, strict=True)))
        assert "routed_experts" not in server.generate()["meta_info"]
        assert server.checksums().keys() >= load_spec(folder).hf_shapes().keys()
    for (prompt, length), reply in zip(asked, replies, strict=True):
        assert not length or log_prob_gap(model, reply, prompt) < 1e-4
        logits = model(torch.tensor([prompt + reply["output_ids"]])[:, :-1], output_router_logits=True).router_logits
        routes = np.frombuffer(base64.b64decode(reply["meta_info"]["routed_experts"]), np.int32)
        assert routes.reshape(-1, 7, 2).tolist() == torch.stack(logits, 1).topk(2).indices.tolist()


def test_tensors_over_http_are_refused(embedded):
    payload = base64.b64encode(pickle.dumps([("model.norm.weight", torch.zeros(64))])).decode()
    assert "unpickles nothing" in refusal(embedded, "update_weights_from_tensor", serialized_named_tensors=[payload])


def test_release_is_refused_while_busy(embedded):
    with embedded.busy():
        assert "running" in refusal(embedded, "release_memory_occupation")


def test_a_client_that_leaves_frees_the_engine(embedded):
    body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}}
    with pytest.raises(requests.Timeout):
        embedded.client._http.post(f"{embedded.process.address.url}/generate", json=body, timeout=0.3)
    # While the abandoned request runs, one with the same prompt finds that prompt cached.
    assert any(embedded.generate(max_new_tokens=1)["meta_info"]["cached_tokens"] == 0 for _ in range(20))


def test_nothing_is_generated_from_released_memory(embedded, reference):
    embedded.client.release()
    assert "kv_cache and weights" in refusal(embedded, "generate", input_ids=PROMPT)
    with pytest.raises(RunError, match="Resume them before a sync"):
        embedded.sync(weights_of(reference), 0)
    embedded.client.resume(WEIGHTS + CACHES)
    with pytest.raises(RunError, match="The sync brings 0 rows"):
        embedded.sync({"model.norm.weight": torch.zeros(64)}, 0)
    assert "no sync" in refusal(embedded, "generate", input_ids=PROMPT)
    embedded.sync(weights_of(reference), 0)
    embedded.client.resume(WEIGHTS)  # a second resume must not wipe them
    assert log_prob_gap(reference, embedded.generate()) < 1e-4


def test_diverged_weights_are_an_error_that_a_sync_fixes(embedded, reference):
    weights = weights_of(reference)
    embedded.sync(weights | {"model.layers.0.input_layernorm.weight": torch.full((64,), torch.nan)}, 1)
    assert "not finite" in refusal(embedded, "generate", input_ids=list(range(200)))
    embedded.sync(weights, 0)
    prompts = [PROMPT, list(range(50))]  # the shorter is padded, in a cache that still holds NaN
    for prompt, reply in zip(prompts, embedded.generate_all(prompts), strict=True):
        assert log_prob_gap(reference, reply, prompt) < 1e-4


def test_llama_with_scaled_rotary_in_a_small_cache(tmp_path):
    scaling = PRESETS["llama3.1-8B-Instruct"]["rope_scaling"] | {"original_max_position_embeddings": 64}
    folder = tmp_path / "model"
    make_random_checkpoint("tiny", folder, model_type="llama", rope_scaling=scaling, tie_word_embeddings=False)
    model, prompts = load_model(folder), [list(range(index % 5, 20)) for index in range(20)]
    with started(EngineSpec("embedded", folder, max_total_tokens=100, max_running_requests=3), tmp_path) as server:
        replies = server.generate_all(prompts, temperature=1, max_new_tokens=20)
        assert max(log_prob_gap(model, *pair) for pair in zip(replies, prompts, strict=True)) < 1e-4
        whole_cache = server.generate(max_new_tokens=None)  # starts only if every slot has come back
        assert len(PROMPT) + len(whole_cache["output_ids"]) == 100
        assert log_prob_gap(model, whole_cache) < 1e-4


def test_qwen2_memory_is_freed_and_flat(tmp_path):
    folder = tmp_path / "model"
    make_random_checkpoint("tiny", folder, model_type="qwen2", intermediate_size=8192, initializer_range=0.05)
    model = load_model(folder)
    sender = sender_of(weights_of(model))
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    cache_bytes = 16384 * 7 * 2 * 64 * 4
    with started(EngineSpec("embedded", folder, max_total_tokens=16384), tmp_path) as server:
        process, readings = psutil.Process(server.process.pid), []
        for version in range(6):
            prompt = list(range(10 + 37 * version))
            replies = server.generate_all([prompt] * 12, temperature=1, max_new_tokens=4)
            assert log_prob_gap(model, replies[0], prompt) < 1e-4
            server.client.release()
            released = process.memory_info().rss
            server.client.resume(WEIGHTS)
            with_weights = process.memory_info().rss
            sender.send(server.client, version)
            server.client.resume(CACHES)
            readings.append((released, with_weights, process.memory_info().rss))
    released, with_weights, whole = readings[-1]
    assert with_weights - released == pytest.approx(weight_bytes, abs=2 * MIB)
    assert whole - with_weights == pytest.approx(cache_bytes, abs=2 * MIB)
    assert all(max(phase) - min(phase) < 16 * MIB for phase in zip(*readings[1:], strict=True))


def test_weights_that_the_index_does_not_name_are_not_read(tiny_model, reference, tmp_path):
    folder, weights = shutil.copytree(tiny_model, tmp_path / "model"), weights_of(reference)
    for stale in "backup", "previous":  # before and after the shards
        save_file({"model.norm.weight": weights["model.norm.weight"] * 2}, folder / f"{stale}.safetensors")
    with started(EngineSpec("embedded", folder), tmp_path) as server:
        assert log_prob_gap(reference, server.generate(temperature=1)) < 1e-4
        expected = {server.client.address.name: control.poison(server.client, str(folder))}
        server.sync(weights, 1)
        control.check_restored(server.client, expected)


def test_bfloat16(tiny_model, reference, tmp_path):
    with started(EngineSpec("embedded", tiny_model, dtype="bfloat16"), tmp_path) as server:
        before = server.checksums()
        server.sync({name: weight.bfloat16() for name, weight in weights_of(reference).items()}, 1)
        assert server.checksums() == before
        assert 1e-4 < log_prob_gap(reference, server.generate(temperature=1)) < 0.1
