"""Syncs from every layout of real trainers into real engines, and engines that fail in the middle of one."""

import functools
import gc
import hashlib
import importlib.util
import math
import os
import signal
import threading
import time
from collections import Counter
from unittest import mock

import psutil
import pytest
import torch.distributed as dist
from safetensors.torch import load_file, save_file

from slime.checkpoint.hf_weights import weight_files
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.errors import RunError
from slime.engines.process import EngineProcess
from slime.engines.spec import EngineSpec
from slime.weight_sync import control
from slime.weight_sync.exchange import Exchange
from slime.weight_sync.source import WeightSource
from tests.engines.derived_norm import sglang_with_derived_norm
from tests.engines.harness import ONE_THREAD, PROMPT, Server, info_of, load_model, log_prob_gap, needs_sglang, started
from tests.training.harness import make_samples, make_trainer, shard_of, weights_of
from tests.training.ranks import EP2, LAYOUTS, PP2, TP2, UNEVEN, on_trainers
from tests.training.syncing import colocated, on_engines, separate, through_files

BY_BROADCAST = "TP2", "EP2", "DP2xPP2", "TP2xEP2xETP2", "CP2xPP2xEP2"
BUCKETS = 20_000, 100_000, 1 << 30
# By name: the width, the preset with its changes, SGLang's options, and the flags of four trainers.
WIDE_ENGINES = {
    "experts, one KV head": (
        2,
        ("tiny-moe", {"num_key_value_heads": 1, "tie_word_embeddings": True}),
        {},
        f"{PP2} {UNEVEN} --expert-tensor-parallel-size 2",
    ),
    "dense, with biases": (4, ("tiny", {"model_type": "qwen2"}), {}, f"{TP2} {PP2} {UNEVEN}"),
    "expert parallel": (2, ("tiny-moe", {}), {"ep_size": ["2"]}, f"{TP2} {EP2}"),
}


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    processes, logs = [], tmp_path_factory.mktemp("engines")

    def start(*specs):
        for spec in specs:
            name = f"engine-{len(processes)}"
            processes.append(EngineProcess(spec, logs / f"{name}.log", name, environment=ONE_THREAD))
        return [Server(process) for process in processes[-len(specs) :]]

    yield start
    for process in processes:
        process.stop()


@pytest.fixture(scope="module")
def servers(start, presets):
    *dense, experts = start(*(EngineSpec("embedded", presets[preset]) for preset in ("tiny", "tiny", "tiny-moe")))
    return {"tiny": dense, "tiny-moe": [experts]}


def addresses(servers):
    return [server.process.address for server in servers]


def scale(trainer, factor):
    """Changes the weights in the same way in every layout."""
    for parameter in trainer.actor.model.weights.values():
        parameter.data.mul_(factor)


def digests(tensors):
    """As the embedded engine's /weights_checker."""
    return {name: hashlib.sha256(tensor.numpy().data).hexdigest()[:16] for name, tensor in tensors.items()}


def check_assembly_is_bounded(source, limit):
    """The general loader gets every shard once, and holds one incomplete tensor, or several within the limit."""
    slices, buckets = [shard.hf_slice for shard in source.shards], source.buckets["general"]
    assert sorted(number for bucket in buckets for number in bucket.shards) == list(range(len(slices)))
    missing, held = Counter(each.name for each in slices), {}
    for bucket in buckets:
        assert bucket.nbytes <= len(source.staging.bytes)
        held |= {slices[number].name: 4 * math.prod(slices[number].whole_shape) for number in bucket.shards}
        assert len(held) == 1 or sum(held.values()) <= limit
        missing.subtract(slices[number].name for number in bucket.shards)
        held = {name: nbytes for name, nbytes in held.items() if missing[name]}


def sync_each_layout(names, presets, engines, folder):
    """By layout: the export's digests, and for each sync its checksum and the digests of each engine."""
    results = {}
    for name in names:
        preset, _, flags = LAYOUTS[name]
        trainer, own = make_trainer(presets[preset], flags)[0], engines[preset]
        sources, syncs = [WeightSource(trainer.weight_shards(), size) for size in BUCKETS], []
        for source, size in zip(sources, BUCKETS, strict=True):
            check_assembly_is_bounded(source, size)
        scale(trainer, 1.5)
        files = functools.partial(through_files, folder=folder / name)
        for way in [colocated, separate, files] if name in BY_BROADCAST else [colocated]:
            for source in {colocated: sources, separate: sources[::2], files: sources[:1]}[way]:
                on_engines(own, control.poison, None)
                checksum = way(source, own)(1)
                found, _ = on_engines(own, lambda engine: engine.post("weights_checker", action="checksum"))
                syncs += [(checksum, reply["ranks"][0]["checksums"]) for reply in found.values()]
        results[name] = digests(weights_of(trainer)), syncs
    return results


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    return tmp_path_factory.mktemp("written")


@pytest.fixture(scope="module")
def synced(presets, servers, written):
    engines, results = {preset: addresses(own) for preset, own in servers.items()}, {}
    for count in 2, 4:
        names = [name for name, layout in LAYOUTS.items() if layout[1] == count]
        results |= on_trainers(count, sync_each_layout, names, presets, engines, written)
    return results


@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_engines_hold_the_export_bit_for_bit(layout, synced):
    export, syncs = synced[layout]
    assert len(syncs) >= len(BUCKETS)
    for _, held in syncs:
        assert held == export


@pytest.mark.parametrize("layout", BY_BROADCAST)
def test_a_sync_through_files_writes_the_export_and_each_rank_a_share(layout, synced, written):
    files = [load_file(path) for path in weight_files(written / layout)]
    assert digests({name: tensor for file in files for name, tensor in file.items()}) == synced[layout][0]
    assert len(files) == LAYOUTS[layout][1]
    assert sum(map(len, files)) == len(synced[layout][0])


def test_the_checksum_depends_on_the_weights_alone(synced):
    checksums = {(LAYOUTS[name][0], checksum) for name, (_, syncs) in synced.items() for checksum, _ in syncs}
    assert len(checksums) == len({checksum for _, checksum in checksums}) == 2


def sync_into_wide_engine(model, flags, engine, folder):
    trainer, _ = make_trainer(model, flags)
    scale(trainer, 1.25)
    export = weights_of(trainer)
    if dist.get_rank() == 0:
        save_file(export, folder / "model.safetensors")
    files = functools.partial(through_files, folder=folder / "sync")
    for way, size in (colocated, 20_000), (separate, 100_000), (files, 50_000), (colocated, 1 << 30):
        expected, _ = on_engines([engine], control.poison, str(folder))
        with mock.patch.object(Exchange, "run", autospec=True, side_effect=Exchange.run) as exchanges:
            way(WeightSource(trainer.weight_shards(), size), [engine])(size)
        assert exchanges.called
        on_engines([engine], control.check_restored, expected)


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="SGLang is not installed")
@pytest.mark.parametrize("name", WIDE_ENGINES)
def test_each_rank_of_sglang_holds_what_it_would_load_from_the_export(name, start, tmp_path):
    width, (preset, changes), options, flags = WIDE_ENGINES[name]
    make_random_checkpoint(preset, folder := tmp_path / "model", **changes)
    has_experts = preset == "tiny-moe"
    [server] = start(
        EngineSpec("sglang", folder, tp_size=width, returns_routed_experts=has_experts, sglang_options=options)
    )
    on_trainers(4, sync_into_wide_engine, folder, flags, server.process.address, tmp_path)
    assert [status["loader"] for status in control.get_ready(server.client)] == ["direct"] * width
    assert server.client.allocator_bytes() == [0] * width
    assert server.client.audit_draft() is None
    model = load_model(folder)
    for weight in model.parameters():
        weight.mul_(1.25)
    body = {"sampling_params": {"max_new_tokens": 6}, "return_logprob": True, "return_routed_experts": has_experts}
    reply = server.client.post("generate", input_ids=PROMPT, **body)
    assert log_prob_gap(model, reply) < 1e-4
    assert reply["meta_info"]["weight_version"] == str(1 << 30)
    assert bool(reply["meta_info"].get("routed_experts")) == has_experts
    server.process.stop()


def sync_scaled_weights(model, engine, direct_engine):
    """Returns the engine's reply after each sync."""
    trainer, replies = make_trainer(model, TP2)[0], []
    source = WeightSource(trainer.weight_shards(), 20_000)
    for way in colocated, separate, colocated:
        assert way(source, [engine])(1) == way(source, [direct_engine])(1)
        body = {"input_ids": PROMPT, "sampling_params": {"max_new_tokens": 6}, "return_logprob": True}
        replies += on_engines([engine], lambda client, body=body: client.post("generate", **body))[0].values()
        scale(trainer, 1.25)
    return replies


@pytest.mark.slow
@needs_sglang
def test_a_derived_tensor_of_sglang_follows_each_sync(servers, tiny_model, tmp_path):
    variables = sglang_with_derived_norm(tmp_path)
    with started(EngineSpec("sglang", tiny_model, tp_size=2), tmp_path, variables) as server:
        replies = on_trainers(2, sync_scaled_weights, tiny_model, *addresses([server, servers["tiny"][0]]))
        for status in control.get_ready(server.client):
            assert "leave model.norm.derived and 0 other" in status["fallback"]
    model = load_model(tiny_model)
    for reply in replies:
        assert log_prob_gap(model, reply) < 1e-4
        for weight in model.parameters():
            weight.mul_(1.25)


def fail_in_mid_sync(model, survivor, survivor_pid, cases):
    """Returns the sockets of this trainer and of the survivor, after each of several new groups."""
    trainer, config = make_trainer(model, TP2)
    source, sockets = WeightSource(trainer.weight_shards(), 100_000), []
    for way, victim, pid, signum in cases:
        send = way(source, [survivor, victim], seconds=60 if signum == signal.SIGKILL else 2)
        waking = threading.Timer(3 * (signum == signal.SIGSTOP), os.kill, (pid, signal.SIGCONT))

        def pack_and_signal(loader, index, pid=pid, signum=signum, waking=waking):
            if index == 3 and dist.get_rank() == 0:
                os.kill(pid, signum)
                waking.start()
            WeightSource.pack(source, loader, index)

        began = time.monotonic()
        with mock.patch.object(source, "pack", pack_and_signal), pytest.raises(RunError, match=victim.name):
            send(2)
        assert time.monotonic() - began < 30  # a death is noticed long before the deadline
        assert info_of(survivor)["weight_version"] != "2"
        way(source, [survivor])(3)
    trainer.train(0, shard_of(make_samples(0), config))
    for _ in range(4):
        separate(source, [survivor])(4)
        gc.collect()  # the test's own clients
        sockets.append([len(psutil.Process(pid).net_connections()) for pid in (os.getpid(), survivor_pid)])
    return sockets


def test_an_engine_that_hangs_or_dies_in_mid_sync_harms_nobody_else(start, servers, tiny_model):
    survivor, *victims = servers["tiny"][0], *start(*[EngineSpec("embedded", tiny_model)] * 2)
    cases = [
        (way, victim.process.address, victim.process.pid, signum)
        for way, victim in zip((colocated, separate), victims, strict=True)
        for signum in (signal.SIGSTOP, signal.SIGKILL)
    ]
    first, *_, last = on_trainers(
        2, fail_in_mid_sync, tiny_model, survivor.process.address, survivor.process.pid, cases
    )
    assert all(after <= before + 1 for before, after in zip(first, last, strict=True))
