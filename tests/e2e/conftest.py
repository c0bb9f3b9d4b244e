import functools
import types

import pytest
import requests

from slime.config.hardware import gpu_sizes
from slime.engines.router import RouterProcess
from tests import runs


@pytest.fixture(scope="session", autouse=True)
def on_the_cpu():
    if gpu_sizes():
        pytest.skip("is for the CPU; run it with CUDA_VISIBLE_DEVICES=''")


@pytest.fixture(scope="session")
def train(ray_address):
    """Joins the suite's cluster."""
    return functools.partial(runs.train, RAY_ADDRESS=ray_address, OMP_NUM_THREADS="1")


@pytest.fixture(scope="session")
def job(tiny_model):
    return f"""--hf-checkpoint {tiny_model} {runs.TASK} --colocate --lr 1e-3 --rollout-batch-size 2
        --n-samples-per-prompt 4 --rollout-max-response-len 8 --use-dynamic-batch-size --max-tokens-per-gpu 512"""


@pytest.fixture(scope="session")
def speculation(tiny_draft):
    return f"--sglang-speculative-algorithm EAGLE3 --sglang-speculative-draft-model-path {tiny_draft}"


@pytest.fixture
def users_router(tmp_path):
    """It is up long before a run has started its engines."""
    pytest.importorskip("sglang_router")
    log = tmp_path / "router.log"
    router = RouterProcess({"prometheus_host": ["127.0.0.1"], "disable_health_check": []}, "127.0.0.1", None, log)
    yield types.SimpleNamespace(
        flags=f"--sglang-router-ip 127.0.0.1 --sglang-router-port {router.url.rpartition(':')[2]}",
        workers=lambda: requests.get(f"{router.url}/workers", timeout=30).json()["workers"],
        generate_requests=lambda: sum("/generate" in line and "finished" in line for line in log.open()),
    )
    router.stop()
