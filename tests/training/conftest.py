import pytest
import torch

from tests.training.harness import join_alone


@pytest.fixture(scope="session", autouse=True)
def process_group():
    torch.set_num_threads(1)  # the models are too small to gain from more
    join_alone("cpu")
