from pathlib import Path

import pytest

from slime.ray.cluster import private_cluster

SHARED = Path(__file__).parents[2] / "shared"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="Also run the tests that are marked as slow.")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--slow"):
        pytest.skip("needs --slow")


@pytest.fixture(scope="session")
def ray_address():
    """One cluster for the whole suite. This process is connected to it."""
    with private_cluster() as address:
        yield address


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random Qwen3 with a tokenizer. Its Eagle3 draft is `tiny_draft`."""
    from slime.checkpoint.random_checkpoint import make_random_checkpoint

    folder = tmp_path_factory.mktemp("models")
    make_random_checkpoint("tiny", folder / "tiny", eagle3_draft=folder / "draft")
    return folder / "tiny"


@pytest.fixture(scope="session")
def tiny_draft(tiny_model):
    return tiny_model.with_name("draft")


@pytest.fixture(scope="session")
def presets(tiny_model):
    """The folders of the tiny models, by preset."""
    from slime.checkpoint.random_checkpoint import make_random_checkpoint

    make_random_checkpoint("tiny-moe", tiny_model.with_name("tiny-moe"))
    return {"tiny": tiny_model, "tiny-moe": tiny_model.with_name("tiny-moe")}


@pytest.fixture(scope="session")
def shared():
    """Reference material that is not part of the repository."""
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    return SHARED
