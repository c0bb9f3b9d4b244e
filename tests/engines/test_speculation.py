"""Eagle3 in the embedded engine. SGLang cannot speculate on a CPU."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from slime.engines.client import CACHES, WEIGHTS
from slime.engines.spec import EngineSpec, Speculation
from slime.models.eagle3 import load_draft_spec
from tests.engines.drafts import PlainDraft, make_echo_pair
from tests.engines.harness import (
    PROMPT,
    expected_log_probs,
    is_greedy,
    load_model,
    log_prob_gap,
    perturbed,
    started,
    weights_of,
)

PROMPTS = [PROMPT, [9], [44, 271], list(range(280, 295))]
LENGTH = 48
FAULTS = """
from slime.engines.embedded.engine import Engine

def release_kv_cache(engine):
    engine.draft.hot_token_id[[0, 1]] = engine.draft.hot_token_id[[1, 0]]
    engine.draft.cos_sin_cache.zero_()
    engine.draft.fc.weight.zero_()

Engine.release_kv_cache = release_kv_cache
"""


@pytest.fixture(scope="module")
def greedy(embedded):
    """What the engine says without a draft."""
    return [embedded.generate(prompt, max_new_tokens=LENGTH - len(prompt))["output_ids"] for prompt in PROMPTS]


@pytest.fixture(scope="module")
def plain_draft(tiny_draft, reference, greedy):
    torch.manual_seed(0)
    draft = PlainDraft(tiny_draft, reference)
    # Stops while it still makes mistakes, so that chains of each length are accepted.
    draft.memorise(torch.tensor([prompt + output for prompt, output in zip(PROMPTS, greedy, strict=True)]), steps=12)
    return draft


@pytest.fixture(scope="module")
def trained(tiny_model, tiny_draft, plain_draft, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    shutil.copy(tiny_draft / "config.json", folder)
    torch.save(plain_draft.state_dict(), folder / "pytorch_model.bin")
    with started(EngineSpec("embedded", tiny_model, speculation=Speculation(folder)), folder) as server:
        yield server


@pytest.fixture(scope="module")
def echo(tmp_path_factory):
    """Its release damages the draft."""
    folder = tmp_path_factory.mktemp("echo")
    make_echo_pair(folder / "model", folder / "draft")
    (folder / "sitecustomize.py").write_text(FAULTS)
    environment = {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[2])])}
    spec = EngineSpec("embedded", folder / "model", speculation=Speculation(folder / "draft"))
    with started(spec, folder, environment) as server:
        yield server, load_model(folder / "model")


def audit(server):
    return server.client.audit_draft()


def accept_length(replies):
    metas = [reply["meta_info"] for reply in replies]
    return 1 + sum(meta["spec_num_correct_drafts"] for meta in metas) / sum(meta["spec_verify_ct"] for meta in metas)


def test_greedy_output_is_unchanged_and_guesses_match_a_plain_draft(trained, reference, plain_draft, greedy):
    replies, seen = trained.generate_all(PROMPTS * 2, max_new_tokens=28), set()
    for prompt, output, reply in zip(PROMPTS * 2, greedy * 2, replies, strict=True):
        assert reply["output_ids"] == output[:28]
        assert log_prob_gap(reference, reply, prompt) < 1e-4
        meta = reply["meta_info"]
        verifications = len(plain_draft.accepted_counts(prompt, output[:28], depth=3))
        counts = plain_draft.accepted_counts(prompt, output, depth=3)[:verifications]
        assert (meta["spec_verify_ct"], meta["spec_num_correct_drafts"]) == (verifications, sum(counts))
        assert meta["spec_num_proposed_drafts"] == 3 * verifications
        seen.update(counts)
    assert seen == {0, 1, 2, 3}
    assert accept_length(replies) > 1.5


def test_a_stop_inside_an_accepted_chain(trained, greedy):
    for stop in set(greedy[0][:12]):
        reply = trained.generate(stop_token_ids=[stop], ignore_eos=False, max_new_tokens=30)
        assert reply["output_ids"] == greedy[0][: greedy[0].index(stop) + 1]


def test_a_seeded_response_is_the_same_with_a_draft(trained, embedded):
    params = {"temperature": 0.05, "max_new_tokens": 28, "sampling_seed": 7}  # cold, so that guesses are accepted
    replies = trained.generate_all(PROMPTS, **params)
    assert accept_length(replies) > 1.1
    for prompt, reply in zip(PROMPTS, replies, strict=True):
        assert reply["output_ids"] == embedded.generate(prompt, **params)["output_ids"]


def test_sampling_distribution_is_unchanged(echo):
    """A lossy acceptance rule would favour the draft's guess, which is a repeat."""
    server, model = echo
    replies = server.generate_all([PROMPT] * 64, temperature=1.2, max_new_tokens=60)
    assert 1.3 < accept_length(replies) < 3.5
    repeats, chances = 0, []
    for reply in replies:
        output = reply["output_ids"]
        previous = torch.tensor([PROMPT[-1], *output[:-1]])
        repeats += int((previous == torch.tensor(output)).sum())
        chances.append(expected_log_probs(model, PROMPT, output, 1.2)[range(60), previous].exp())
    chance = torch.cat(chances)
    assert abs(repeats - chance.sum()) < 4.5 * (chance * (1 - chance)).sum().sqrt()
    assert log_prob_gap(model, replies[0], temperature=1.2) < 1e-4


def test_the_draft_survives_release_and_sync(trained, tiny_model, tiny_draft, reference):
    before, checksums, acceptance = audit(trained), trained.checksums(), accept_length([trained.generate()])
    assert before["borrowed"] == ["embed_tokens.weight"]
    assert {"hot_token_id", "cos_sin_cache", "norm.weight", "lm_head.weight"} <= before["fingerprints"].keys()
    buffers = 250 * 8 + 8192 * 2 * 32 * 4
    assert before["nbytes"] == 4 * load_draft_spec(tiny_draft).parameter_count + buffers
    for model in perturbed(tiny_model, 0), reference:
        trained.client.release()
        assert audit(trained) == before
        trained.client.resume(WEIGHTS)
        trained.sync(weights_of(model), 1)
        trained.client.resume(CACHES)
        assert audit(trained) == before
        assert is_greedy(model, trained.generate())
        changed = {name for name, value in trained.checksums().items() if value != checksums[name]}
        assert changed == (set() if model is reference else {*weights_of(model), "draft.embed_tokens.weight"})
    assert accept_length([trained.generate()]) == acceptance


def test_the_audit_shows_damage_and_acceptance_collapses(echo):
    server, model = echo
    before = audit(server)["fingerprints"]
    assert accept_length([server.generate(max_new_tokens=40)]) > 3
    server.client.post("release_memory_occupation", tags=list(CACHES))
    server.client.resume(CACHES)
    changed = {name for name, value in audit(server)["fingerprints"].items() if value != before[name]}
    assert changed == {"hot_token_id", "cos_sin_cache", "fc.weight"}
    reply = server.generate(max_new_tokens=40)
    assert is_greedy(model, reply)
    assert accept_length([reply]) == 1
