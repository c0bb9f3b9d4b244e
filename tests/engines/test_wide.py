"""Engines of several ranks: across nodes, with DP attention and with expert parallelism."""

import contextlib
import time

import pytest

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.errors import RunError
from slime.engines.client import CACHES, WEIGHTS, EngineClient
from slime.engines.process import EngineProcess
from slime.engines.server_process import reserve_ports
from slime.engines.spec import EngineSpec
from slime.weight_sync import control
from slime.weight_sync.rpc import RemoteListener, connect
from tests.engines.harness import (
    ONE_THREAD,
    PROMPT,
    Server,
    log_prob_gap,
    needs_sglang,
    perturbed,
    source_of,
    weights_of,
)
from tests.runs import environment
from tests.training.harness import join_alone
from tests.training.syncing import separate

# Rank 1 of SGLang is late in releasing and in resuming its graphs, and then leaves a file.
LATE_RANK = """
import functools, os, pathlib, time

def plant(last_workaround):
    last_workaround()
    import torch
    from sglang.srt.utils.torch_memory_saver_adapter import _TorchMemorySaverAdapterNoop as Adapter

    def late(name, tag):
        if tag == "cuda_graph" and torch.distributed.get_rank() == 1:
            time.sleep(2)
            pathlib.Path(__file__).with_name(name).touch()

    Adapter.pause = lambda _, tag: late("pause", tag)
    Adapter.resume = lambda _, tag: late("resume", tag)

if "SGLANG_USE_CPU_ENGINE" in os.environ:
    from slime.engines.sglang import compat
    compat.allow_experts_on_cpu = functools.partial(plant, compat.allow_experts_on_cpu)
"""


@contextlib.contextmanager
def started_on_nodes(spec, folder, variables=None):
    """Yields the engine, and its server on each node. Each has a folder of its own for the worker RPC."""
    with contextlib.ExitStack() as stack:
        servers = []
        for node in range(spec.node_count):
            options = {"node_rank": node, "rendezvous": servers[0].rendezvous if node else None}
            log, variables = folder / f"node-{node}.log", ONE_THREAD | (variables or {})
            servers.append(EngineProcess(spec, log, environment=variables, **options))
            stack.callback(servers[-1].stop)
        for server in servers[::-1]:
            server.wait_until_ready(300)
        yield Server(servers[0]), servers


def check_rounds(engine, model_dir, read=weights_of):
    """Each round's requests reach all groups of the engine, which deals them out in turn."""
    join_alone("cpu")
    for version in 1, 2:
        model = perturbed(model_dir, version)
        engine.client.flush_cache()
        engine.client.release()
        engine.client.resume(WEIGHTS)
        separate(source_of(read(model), 100_000), [engine.process.address])(version)
        engine.client.resume(CACHES)
        prompts = [PROMPT[count:] for count in range(4)]
        for prompt, reply in zip(prompts, engine.generate_all(prompts, temperature=1, max_new_tokens=4), strict=True):
            assert log_prob_gap(model, reply, prompt) < 1e-4
            assert reply["meta_info"]["weight_version"] == str(version)


def test_an_embedded_engine_on_two_nodes(tiny_model, tmp_path):
    spec = EngineSpec("embedded", tiny_model, tp_size=2, node_count=2)
    with started_on_nodes(spec, tmp_path) as (engine, (first, follower)):
        assert (first.address.local_ranks, follower.address.local_ranks) == (range(1), range(1, 2))
        check_rounds(engine, tiny_model)
        first_rank, second_rank = engine.client.post("weights_checker", action="checksum")["ranks"]
        assert first_rank == second_rank
        EngineClient(follower.address).post("release_memory_occupation", tags=["kv_cache"])
        assert sorted(engine.call("generate", input_ids=PROMPT).status_code for _ in range(2)) == [200, 400]
        follower.kill()
        began = time.monotonic()
        with pytest.raises(RunError, match="node 1 does not answer"):
            engine.client.allocator_bytes()
        assert time.monotonic() - began < 60  # half of the client's deadline
        assert engine.call("health").status_code == 502


def test_a_rank_on_another_node_needs_its_token():
    with RemoteListener("127.0.0.1", 1, "engine-0", timeout=30) as listener:
        host, port, token = listener.contact.split()
        stale, right = connect(1, f"{host} {port} {'0' * len(token)}"), connect(1, listener.contact)
        right.send({"result": "target"})
        listener.accept().begin("status")
        assert (right.receive()["command"], stale.receive()) == ("status", None)
        stale.close()
        right.close()


def test_two_engines_never_reserve_the_same_ports():
    reserved = [reserve_ports("127.0.0.1", 14) for _ in range(30)]
    ports = [holder.getsockname()[1] for _, holders in reserved for holder in holders]
    for _, holders in reserved:
        for holder in holders:
            holder.close()
    assert ports == [first + offset for first, _ in reserved for offset in range(14)]
    assert len(set(ports)) == len(ports)


def stored_weights(folder):
    """Returns a function that gives a model's tensors under their names in its files, as a trainer has them."""
    from safetensors.torch import load_file

    def read(model):
        model.save_pretrained(folder)
        return load_file(folder / "model.safetensors")

    return read


@pytest.mark.slow
@needs_sglang
def test_sglang_on_two_nodes_and_a_release_that_waits_for_the_last_rank(tiny_model, tmp_path):
    (tmp_path / "sitecustomize.py").write_text(LATE_RANK)
    variables = {"PYTHONPATH": environment(PYTHONPATH=str(tmp_path))["PYTHONPATH"]}
    spec = EngineSpec("sglang", tiny_model, tp_size=2, node_count=2)
    with started_on_nodes(spec, tmp_path, variables) as (engine, _):
        engine.client.release(("cuda_graph",))
        assert (tmp_path / "pause").exists()
        engine.client.resume(("cuda_graph",))
        assert (tmp_path / "resume").exists()
        check_rounds(engine, tiny_model)


@pytest.mark.slow
@needs_sglang
@pytest.mark.parametrize(
    ("preset", "options"),
    [("tiny-moe", {"ep_size": ["2"]}), ("tiny", {"enable_dp_lm_head": []})],
    ids=["expert parallel", "dense, with a head in each group"],
)
def test_sglang_with_dp_attention(preset, options, tmp_path):
    make_random_checkpoint(preset, folder := tmp_path / "model")
    spec = EngineSpec("sglang", folder, tp_size=2, dp_size=2, sglang_options=options)
    with started_on_nodes(spec, tmp_path) as (engine, _):
        check_rounds(engine, folder, stored_weights(tmp_path / "sent"))
        assert [status["loader"] for status in control.get_ready(engine.client)] == ["direct"] * 2
        for _ in range(2):  # the long request goes to each group in turn
            with engine.busy():
                assert {engine.call("flush_cache", admin=True).status_code for _ in range(5)} == {400}
            engine.client.flush_cache()
            engine.generate(max_new_tokens=1)
