"""What the library relies on, in both engines: weight syncs, release and resume."""

import pytest
import torch

from slime.core.errors import RunError
from slime.engines.client import CACHES, WEIGHTS, EngineClient
from slime.weight_sync import control
from tests.engines.harness import info_of, log_prob_gap, perturbed, sender_of, weights_of

KEY = "model.layers.3.self_attn.k_proj.weight"


@pytest.fixture(autouse=True)
def restored(engine, reference):
    yield
    engine.client.flush_cache()
    engine.sync(weights_of(reference), 0)


@pytest.mark.parametrize("buffer_bytes", [1, 5000, 100_000, 1 << 30])
def test_sync_brings_the_new_model(engine, tiny_model, reference, buffer_bytes):
    model, before = perturbed(tiny_model, buffer_bytes), engine.checksums()
    engine.generate()
    sender = sender_of(weights_of(model), buffer_bytes)
    sender.send(engine.client, 7)
    assert sender.fallback is None
    assert [status["loader"] for status in control.get_ready(engine.client)] == ["direct"]
    reply = engine.generate(temperature=1)
    assert log_prob_gap(model, reply) < 1e-4
    assert log_prob_gap(reference, reply) > 0.1
    assert reply["meta_info"]["weight_version"] == "7"
    assert engine.checksums()["model.norm.weight"] != before["model.norm.weight"]


def test_rounds_of_release_resume_and_sync(engine, tiny_model):
    model = perturbed(tiny_model, 0)
    sender, checksums = sender_of(weights_of(model), 50_000), set()
    for version in range(3):
        model.get_parameter(KEY).mul_(1.5)
        engine.client.release()
        assert engine.client.allocator_bytes() == [0]  # the guard asks a released engine too
        assert engine.client.audit_draft() is None
        engine.client.resume(WEIGHTS)
        checksums.add(sender.send(engine.client, version))
        engine.client.resume(CACHES)
        assert log_prob_gap(model, engine.generate(temperature=1)) < 1e-4
    assert len(checksums) == 3
    assert sender.send(engine.client, 3) in checksums


def test_strided_views(engine, tiny_model):
    """Megatron interleaves queries, keys and values, so a trainer's views have gaps and a third axis."""
    model = perturbed(tiny_model, 1)
    weights = weights_of(model)
    interleaved = torch.zeros(2, 96, 64)
    interleaved[:, 32:64] = weights[KEY].view(2, 32, 64)
    sender_of(weights | {KEY: interleaved[:, 32:64]}, 10_000, {KEY: (64, 64)}).send(engine.client, 1)
    assert log_prob_gap(model, engine.generate(temperature=1)) < 1e-4


def test_two_senders_take_turns(engine, tiny_model):
    models = [perturbed(tiny_model, seed) for seed in (2, 3)]
    senders = [sender_of(weights_of(model)) for model in models]
    for turn in 0, 1, 0:
        senders[turn].send(engine.client, turn)
        assert log_prob_gap(models[turn], engine.generate(temperature=1)) < 1e-4


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model.extra.weight": torch.zeros(4)}, "no tensor named model.extra.weight"),
        ({"model.norm.weight": torch.zeros(65)}, r"model.norm.weight is sent as \[65\]"),
        ({KEY: torch.zeros(64, 32)}, r"k_proj.weight is sent as \[64, 32\]"),
        ({KEY: None}, "rows for model.layers.3.self_attn"),
        ({"model.embed_tokens.weight": torch.zeros(499, 64)}, r"sent as \[499, 64\] .* is \[500, 64\]"),
    ],
    ids=["unknown", "too long", "too narrow", "missing", "short vocabulary"],
)
def test_a_bad_sync_changes_nothing(engine, tiny_model, reference, change, message):
    weights = weights_of(perturbed(tiny_model, 4)) | change
    version = info_of(engine.client.address)["weight_version"]
    with pytest.raises(RunError, match=message):
        engine.sync({name: weight for name, weight in weights.items() if weight is not None}, 99)
    reply = engine.generate()
    assert log_prob_gap(reference, reply) < 1e-4
    assert reply["meta_info"]["weight_version"] == version


def test_a_sync_in_another_dtype(engine, reference):
    with pytest.raises(RunError, match="bfloat16"):
        engine.sync({name: weight.bfloat16() for name, weight in weights_of(reference).items()}, 1)


def test_a_sync_that_does_not_arrive_is_noticed(engine, tiny_model):
    sender = sender_of(weights_of(perturbed(tiny_model, 5)), 50_000)
    sender._source.pack("direct", 3)
    sender._source._copies["direct", 3].pop()  # the engine copies stale bytes for this shard
    with pytest.raises(RunError, match="Sync 55 did not arrive"):
        sender.send(engine.client, 55)
    assert info_of(engine.client.address)["weight_version"] != "55"


def test_the_equality_check_sees_what_checksums_cannot(engine, tiny_model, reference):
    """The sums cannot show that the trainer's weights are in a wrong order."""
    weights, name = weights_of(reference), engine.client.address.name
    expected = {name: control.poison(engine.client, str(tiny_model))}
    with pytest.raises(RunError, match=r"embed_tokens\.weight and \d\d other parameters .* hold NaN"):
        control.check_restored(engine.client, {name: [{}]})
    engine.sync(weights | {KEY: weights[KEY].flip(0)}, 1)
    with pytest.raises(RunError, match=r"layers\.3\.self_attn\.q?kv?_proj\.weight and 0 other .* --hf-checkpoint"):
        control.check_restored(engine.client, expected)
    engine.sync(weights, 2)
    control.check_restored(engine.client, expected)


def test_a_second_caller_is_refused_and_harms_nothing(engine):
    other = EngineClient(engine.process.address)
    with engine.client.sessions() as sessions:
        with pytest.raises(RunError, match="one at a time"), other.sessions():
            pass
        assert [session.role for session in sessions] == ["target"]
