"""The verification of a sync, for the faults that a working engine cannot be made to have."""

import json

import pytest
import torch

from slime.core.errors import RunError
from slime.weight_sync.checksum import verify
from slime.weight_sync.receiver import WeightReceiver
from tests.engines.harness import source_of

LARGEST = (1 << 63) - 1
SENT = [[(0, "norm", 5)], [(1, "matrix", -LARGEST)]]  # the largest and 2, wrapped around
RANKS = [[(0, 0, 5), (1, 0, LARGEST)], [(0, 0, 5), (1, 32, 2)]]


def test_slices_add_up_and_copies_count_once():
    assert verify(1, SENT * 2, {"engine-0": RANKS}) == verify(1, SENT, {"engine-0": [[(0, 0, 5), (1, 0, -LARGEST)]]})


@pytest.mark.parametrize(
    ("second_rank", "name"),
    [([(0, 0, 6), (1, 32, 2)], "norm"), ([(0, 0, 5), (1, 32, 3)], "matrix"), ([(0, 0, 5)], "matrix")],
    ids=["a copy differs", "a slice differs", "nobody holds a slice"],
)
def test_a_fault_in_one_rank_is_named(second_rank, name):
    with pytest.raises(RunError, match=f"in engine-1, {name} and 0 other"):
        verify(1, SENT, {"engine-0": RANKS, "engine-1": [RANKS[0], second_rank]})


def test_replicas_of_the_trainer_must_agree():
    with pytest.raises(RunError, match=r"norm of trainer-2 .* diverged"):
        verify(1, [*SENT, [(0, "norm", 4)]], {"engine-0": RANKS})


def test_a_parameter_that_has_moved_is_noticed():
    receiver = WeightReceiver(model := torch.nn.Sequential(torch.nn.Linear(4, 4, bias=False)))
    source = source_of({"0.weight": torch.ones(4, 4)})
    receiver.prepare(staging=source.staging.handle, **json.loads(json.dumps(source.manifest())))
    receiver.receive_staged("direct", lambda: None)
    model[0].weight.data = torch.ones(4, 4)
    with pytest.raises(RunError, match=r"0\.weight has moved"):
        receiver.receive_staged("direct", lambda: None)
