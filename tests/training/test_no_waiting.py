"""No micro-batch makes the host wait for the device. The operators that would on a GPU are watched for here."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from slime.trainer import passes
from tests.training.harness import make_samples, make_trainer, shard_of

READ_BACK = ("_local_scalar_dense", "nonzero", "masked_select", "equal", "is_nonzero", "_unique2", "bincount")


class Waits(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator._opname, kwargs or {}
        by_mask = name.startswith("index") and isinstance(args[1], list)
        by_mask = by_mask and any(index is not None and index.dtype == torch.bool for index in args[1])
        if name in READ_BACK or by_mask or (name == "repeat_interleave" and "output_size" not in kwargs):
            self.found.append(name)
        return operator(*args, **kwargs)


@pytest.mark.parametrize(
    "flags",
    ["--use-kl-loss --kl-loss-coef 0.1 --entropy-coef 0.01 --recompute-granularity full", "--advantage-estimator gspo"],
)
def test_no_pass_reads_a_value_back(flags, tiny_model, monkeypatch):
    waits, run = Waits(), passes._run

    def watched(*arguments, **options):
        with waits:
            run(*arguments, **options)

    monkeypatch.setattr(passes, "_run", watched)
    trainer, config = make_trainer(tiny_model, flags)
    trainer.train(0, shard_of(make_samples(0), config))
    assert waits.found == []
    with waits:
        torch.ones(2)[torch.ones(2) > 0].sum().item()
    assert waits.found == ["index", "_local_scalar_dense"]
