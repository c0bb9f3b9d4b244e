"""A policy's calls reach the policy alone, and a draft's the draft alone, in engines that have both."""

import base64
import pickle
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from slime.engines.client import CACHES, WEIGHT_LOADERS, WEIGHTS
from slime.engines.spec import EngineSpec, Speculation
from slime.weight_sync import control
from slime.weight_sync.rpc import Connection, LocalListener, NoSession
from tests.engines.drafts import sglang_without_kernels
from tests.engines.harness import needs_sglang, perturbed, started, weights_of


@pytest.fixture(scope="module")
def start(tiny_model, tiny_draft, tmp_path_factory):
    folder = tmp_path_factory.mktemp("speculating")
    variables, speculation = sglang_without_kernels(folder), Speculation(tiny_draft)
    return lambda ranks: started(
        EngineSpec("sglang", tiny_model, speculation=speculation, tp_size=ranks), folder, variables
    )


@pytest.fixture(scope="module")
def speculating(start):
    with start(1) as server:
        yield server


def pickled_norm(values):
    """By another process: megatron-core 0.21 puts a loader of its own in pickled tensors, and SGLang refuses that."""
    code = f"import pickle, torch; pickle.dump([('model.norm.weight', torch.tensor({values}))], open(1, 'wb'))"
    return subprocess.check_output([sys.executable, "-c", code])


def offer_to_both_models(server, load_format, pickled=None):
    """The stock route with its defaults."""
    server.call("begin_weight_update", admin=True)
    payload = base64.b64encode(pickled or pickle.dumps([])).decode()
    server.client.post("update_weights_from_tensor", serialized_named_tensors=[payload], load_format=load_format)
    server.call("end_weight_update", admin=True)


@pytest.mark.slow
@needs_sglang
def test_a_sync_leaves_sglangs_draft_alone_and_the_stock_route_does_not(speculating, tiny_model):
    client = speculating.client
    before, checksums = client.audit_draft(), speculating.checksums()
    assert before["borrowed"] == ["model.embed_tokens.weight"]
    assert {"model.norm.weight", "lm_head.weight", "worker.hot_token_id"} <= before["fingerprints"].keys()
    client.release()
    client.resume(WEIGHTS)
    speculating.sync(weights := weights_of(perturbed(tiny_model, 0)), 1)
    client.resume(CACHES)
    assert client.audit_draft() == before
    changed = {name for name, value in speculating.checksums().items() if value != checksums[name]}
    assert {name for name in changed if name.startswith("draft.")} == {"draft.model.embed_tokens.weight"}
    assert "model.norm.weight" in changed

    offer_to_both_models(speculating, None, pickled_norm(weights["model.norm.weight"].tolist()))
    assert client.audit_draft()["fingerprints"]["model.norm.weight"] != before["fingerprints"]["model.norm.weight"]


@pytest.mark.slow
@needs_sglang
@pytest.mark.parametrize(("role", "other"), [("target", "draft"), ("draft", "target")])
def test_a_loader_brings_its_own_model_only_even_if_sglang_offers_both(speculating, role, other):
    with speculating.client.listen(0) as listener, ThreadPoolExecutor(1) as pool:
        request = pool.submit(offer_to_both_models, speculating, WEIGHT_LOADERS[role])
        with pytest.raises(NoSession):
            listener.accept(request, other)
        listener.accept(pool.submit(offer_to_both_models, speculating, WEIGHT_LOADERS[role]), role)
        listener.close()


@pytest.mark.slow
@needs_sglang
def test_each_rank_of_sglang_tells_its_draft_from_its_target(start):
    with start(2) as server:
        before = server.client.audit_draft()
        assert before["fingerprints"]["lm_head.weight"] != before["fingerprints"]["lm_head.weight (rank 1)"]
        control.poison(server.client, None)
        assert all(server.client.ask_ranks("unrestored", expected={}))
        assert server.client.audit_draft() == before


def test_an_engine_without_a_draft_says_so(engine):
    with pytest.raises(NoSession, match="engine-0 has no draft model"):
        engine.client.ask_ranks("allocator_bytes", role="draft")
    assert engine.client.allocator_bytes() == [0]


def test_an_update_session_that_was_left_open_does_not_block_the_next_call(engine):
    if engine.call("begin_weight_update", admin=True).status_code == 404:
        pytest.skip("this engine has no update sessions")
    assert engine.client.allocator_bytes() == [0]
    assert engine.call("end_weight_update", admin=True).status_code == 400  # none is open


@pytest.mark.parametrize(("role", "other"), [("target", "draft"), ("draft", "target")])
def test_a_session_of_the_other_role_is_closed_without_a_command(role, other, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path has to be short
    with LocalListener("rpc", 0, "engine-0", timeout=5) as listener:
        connections = {}
        for name in other, role:
            (client := socket.socket(socket.AF_UNIX)).connect("rpc0")
            client.settimeout(5)
            connections[name] = Connection(client)
            connections[name].send({"result": name})
        listener.accept(role=role).begin("allocator_bytes")
        assert connections[other].receive() is None
        assert connections[role].receive()["command"] == "allocator_bytes"
