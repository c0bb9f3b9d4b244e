"""Runs from a head without GPUs, on two hosts that share one folder and a network, and nothing else."""

import contextlib
import re
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file

from tests import hosts, runs
from tests.engines.harness import needs_sglang

# Gives the workers, and not the driver, an NVML with 8 GPUs of 1 GiB.
PRETENDED_GPUS = """import sys
if any("default_worker" in word for word in sys.orig_argv):
    import types, pynvml
    from slime.config import hardware
    hardware._torch_has_cuda = pynvml.nvmlInit = lambda: True
    pynvml.nvmlDeviceGetHandleByIndex = int
    pynvml.nvmlDeviceGetMemoryInfo = lambda *_, **__: types.SimpleNamespace(total=1 << 30, reserved=0)
"""
ONE_RANK_ON_EACH = "--actor-num-nodes 2 --actor-num-gpus-per-node 1"


def made(folder, tiny_model, has_ipv6=False):
    if reason := hosts.obstacle(has_ipv6):
        pytest.skip(reason)
    with hosts.cluster(folder, has_ipv6) as cluster:
        shutil.copytree(tiny_model, cluster.shared / "model")
        yield cluster


@pytest.fixture(scope="module")
def growing(tiny_model, tmp_path_factory):
    """The cluster while it is only a head."""
    yield from made(tmp_path_factory.mktemp("hosts"), tiny_model)


@pytest.fixture(scope="module")
def outputs_while_it_grew(growing, job):
    """Of a run that gives up waiting for nodes, and of one that waits, and then finds its --save unshared."""
    flags = f"{job} {ONE_RANK_ON_EACH} --num-rollout 1 --hf-checkpoint {growing.shared}/model --save /tmp/saved"
    impatient = growing.slime("train", f"{flags} --distributed-timeout-minutes 0.01")
    with growing.start("train", flags) as patient:
        waiting = next(line for line in patient.stdout if "Waiting" in line)
        for host in growing.alpha, growing.beta:
            growing.join(host, gpus=8, UCX_TLS="tcp")  # no run computes on these GPUs
        output = waiting + patient.stdout.read()
    return impatient, (patient.returncode, output)


@pytest.fixture
def cluster(growing, outputs_while_it_grew):
    return growing


@pytest.fixture
def flags(cluster, job, request):
    return f"{job} --hf-checkpoint {cluster.shared}/model --run-dir {cluster.shared}/{request.node.originalname}"


def test_a_host_counts_a_lookup_of_a_route_that_it_lacks(tmp_path):
    """Each cluster ends with that count at 0. This host has yet to get its own address, and so has no route to it."""
    if reason := hosts.obstacle():
        pytest.skip(reason)
    with contextlib.closing(hosts.Host("alone", "10.77.0.1", tmp_path, hosts.ALWAYS_KEPT)) as host:
        assert host.unroutable_attempts() == 0
        lookup = f"import socket; socket.socket(type=socket.SOCK_DGRAM).connect(('{host.address}', 9))"
        assert "unreachable" in host.run(sys.executable, "-c", lookup)[1]
        assert host.unroutable_attempts() == 1


def test_a_run_waits_for_a_cluster_to_grow(outputs_while_it_grew):
    (code, gave_up), (_, waited) = outputs_while_it_grew
    assert code == 2 and re.search(r"error: The job needs 2 node\(s\).*has 0.*--distributed-timeout-minutes", gave_up)
    assert "Waiting up to 10 minutes" in waited and "error: The job needs" not in waited


def test_a_save_folder_that_the_nodes_lack_is_refused_at_the_start(outputs_while_it_grew):
    code, output = outputs_while_it_grew[1]
    assert code == 2 and re.search(r"On node-0 \((alpha|beta)\): --save /tmp/saved does not exist", output)


def test_a_model_that_only_the_head_has_is_refused(cluster, flags):
    cluster.head.run("cp", "-r", cluster.shared / "model", "/tmp/own")
    code, output = cluster.slime("train", f"{flags} {ONE_RANK_ON_EACH} --num-rollout 1 --hf-checkpoint /tmp/own")
    assert code == 2 and re.search(r"On node-0 \(\w+\): There is no /tmp/own/", output)


@needs_sglang
def test_the_plan_is_for_the_nodes_gpus(cluster, flags):
    (folder := cluster.shared / "pretended").mkdir()
    (folder / "sitecustomize.py").write_text(PRETENDED_GPUS)
    flags += " --actor-num-nodes 2 --num-rollout 1 --rollout-batch-size 4 --no-offload-rollout"
    code, output = cluster.slime("train", flags, CUDA_VISIBLE_DEVICES=None, PYTHONPATH=f"{folder}:{runs.ROOT}")
    assert code == 2 and "The job does not fit" in output
    assert "Each GPU" in output and "of 1.00" in output


@pytest.mark.slow
def test_a_node_that_lacks_a_plugin_or_its_gpus_is_named(cluster, flags):
    flags += f" {ONE_RANK_ON_EACH} --num-rollout 1"
    code, output = cluster.slime("train", flags, CUDA_VISIBLE_DEVICES=None)
    assert code == 2 and re.search(r"On node-0 \(\w+\): Ray has GPUs here, and torch sees none", output)
    cluster.head.run("sh", "-c", "mkdir /tmp/code && echo 'def init(args): pass' > /tmp/code/mine.py")
    code, output = cluster.slime("train", f"{flags} --custom-megatron-init-path mine.init", folder="/tmp/code")
    assert code == 2 and re.search(r"On node-0 \(\w+\): Cannot import 'mine.init'", output)


@pytest.mark.slow
def test_a_sync_through_files_needs_a_folder_that_the_engines_share(cluster, flags):
    apart = "--actor-num-gpus-per-node 1 --num-gpus-per-node 1 --rollout-num-gpus 1 --num-rollout 1"
    disk = "--update-weight-transport disk --update-weight-disk-dir /tmp/weights"
    code, output = cluster.slime("train", f"{flags.replace('--colocate', apart)} {disk}")
    assert code == 2 and "--update-weight-disk-dir /tmp/weights is another folder than the driver's" in output


@pytest.mark.slow
def test_the_doctor_tries_each_node_and_the_network(cluster):
    cluster.alpha.run("sh", "-c", "mkdir /tmp/lib && echo 'def reward(): pass' > /tmp/lib/of_alpha.py")
    given = f"--shared {cluster.shared} /tmp --plugin of_alpha.reward"
    probes = "versions shared-memory all-reduce ray nixl"
    code, output = cluster.slime("doctor", f"{probes} --cluster {given}", PYTHONPATH=f"{runs.ROOT}:/tmp/lib")
    rows = re.findall(r"^(ok|warn|fail|skip) +(\S+)", output, re.MULTILINE)
    assert code == 1 and [name for status, name in rows if status == "fail"] == ["shared", "plugin"]
    assert {("ok", name) for name in ("nodes", "same-versions", "shared", "all-reduce", "ray", "nixl")} <= set(rows)
    assert output.count("GiB/s") == 3 and "/tmp is another folder" in output
    assert re.search(r"beta \S+: Cannot import", output) and re.search(r"alpha \S+: of_alpha.reward loads", output)


@pytest.fixture(scope="module")
def on_one_host(train, job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one-host")
    flags = f"{job} {runs.DUMPS} --num-rollout 4 --actor-num-gpus-per-node 2 --rollout-num-gpus 1"
    return train(folder / "run", f"{flags} --save {folder}/saved --save-hf {folder}/hf")


def train_on(cluster, folder, flags):
    flags = (
        f"{flags} --hf-checkpoint {cluster.shared}/model --run-dir {folder} {runs.DUMPS} --check-weight-update-equal"
    )
    run = runs.Run(folder, *cluster.slime("train", flags.replace("RUN_DIR", str(folder))))
    assert run.code == 0 and not run.violations()
    assert max(run.series("train/train_rollout_logprob_abs_diff")) < 1e-4
    return run


def assert_same_rounds(run, expected, rounds):
    for number in rounds:
        assert [item["tokens"] for item in run.samples(number)] == [item["tokens"] for item in expected.samples(number)]
    norms = expected.series("train/grad_norm")[rounds.start : rounds.stop]
    assert min(norms) > 0 and run.series("train/grad_norm") == pytest.approx(norms, rel=1e-4)


def weights_in(folder):
    return {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}


def nodes_of(run):
    return {name: item["node"] for name, item in run.records("memory.jsonl")[-1]["processes"].items()}


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_two_hosts_give_the_result_of_one(cluster, job, on_one_host):
    """Each host has a rank. Half an engine is colocated with it, and after a resume it has a whole one beside it."""
    pytest.importorskip("nixl")
    pytest.importorskip("sglang_router")
    shared = cluster.shared
    job = f"{job} --save {shared}/saved --load {shared}/saved --save-hf {shared}/hf"
    spanning = f"{ONE_RANK_ON_EACH} --rollout-num-gpus-per-engine 2 --rollout-data-transport nixl"
    first = train_on(cluster, shared / "first", f"{job} {spanning} --num-rollout 2")
    assert_same_rounds(first, on_one_host, range(2))
    nodes = nodes_of(first)
    assert (nodes["trainer-0"], nodes["trainer-1"]) == ("node-0", "node-1") and "driver" not in nodes
    assert {node for name, node in nodes.items() if name.startswith("engine-0")} == {"node-0", "node-1"}

    apart = f"{ONE_RANK_ON_EACH} --rollout-num-gpus 2 --num-gpus-per-node 2"
    second = train_on(cluster, shared / "second", f"{job.replace('--colocate', '')} {apart} --num-rollout 4")
    assert_same_rounds(second, on_one_host, range(2, 4))
    assert nodes_of(second).items() >= {"trainer-1": "node-1", "engine-0": "node-0", "engine-1": "node-1"}.items()
    found, expected = weights_in(shared / "hf"), weights_in(on_one_host.folder.parent / "hf")
    assert found and found.keys() == expected.keys()
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=0)


@needs_sglang
@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_sglang_across_both_hosts_gives_the_trainers_log_probs(cluster, job):
    flags = f"{job} {ONE_RANK_ON_EACH} --rollout-engine sglang --rollout-num-gpus-per-engine 2 --num-rollout 2"
    run = train_on(cluster, cluster.shared / "sglang", flags)
    assert len(set(run.series("sync/checksum"))) == 2
    assert {node for name, node in nodes_of(run).items() if name.startswith("engine-0")} == {"node-0", "node-1"}


@pytest.fixture
def over_ipv6(tiny_model, tmp_path):
    yield from made(tmp_path, tiny_model, has_ipv6=True)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_hosts_that_have_only_ipv6(over_ipv6, job):
    pytest.importorskip("sglang_router")
    for host in over_ipv6.alpha, over_ipv6.beta:
        over_ipv6.join(host)
    flags = f"{job} {ONE_RANK_ON_EACH} --num-rollout 1 --max-staleness 0"  # with the router and the gateway
    run = train_on(over_ipv6, over_ipv6.shared / "run", flags)
    assert len(run.samples(0)) == 8 and run.series("train/grad_norm")[0] > 0
