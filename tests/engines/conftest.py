import importlib.util

import pytest
import torch

from slime.engines.process import EngineProcess
from slime.engines.spec import EngineSpec
from tests.engines.harness import ONE_THREAD, Server, load_model


@pytest.fixture(scope="package", autouse=True)
def one_thread():
    """The reference shares the cores with the engines, and idle threads of torch spin."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def reference(tiny_model):
    return load_model(tiny_model)


@pytest.fixture(scope="package")
def processes(tiny_model, tmp_path_factory):
    """Both engines start at once, since SGLang takes long."""
    kinds = ["embedded", "sglang"] if importlib.util.find_spec("sglang") else ["embedded"]
    logs = tmp_path_factory.mktemp("engines")
    started = {
        kind: EngineProcess(EngineSpec(kind, tiny_model), logs / f"{kind}.log", environment=ONE_THREAD)
        for kind in kinds
    }
    yield started
    for process in started.values():
        process.stop()


@pytest.fixture(scope="package", params=["embedded", "sglang"])
def engine(request, processes):
    if request.param not in processes:
        pytest.skip("SGLang is not installed")
    return Server(processes[request.param])


@pytest.fixture(scope="package")
def embedded(processes):
    return Server(processes["embedded"])
