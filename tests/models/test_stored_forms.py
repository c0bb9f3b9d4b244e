"""Published checkpoints that store a model's tensors in another form than the usual one."""

import pytest
import torch
from safetensors.torch import save_file

from slime.checkpoint.hf_weights import HuggingFaceWeights
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.config.layout import ModelShard, Shard
from slime.engines.embedded.policy import Policy
from slime.models import load_spec
from tests.engines.harness import load_model
from tests.models.test_conversion import tensors_in


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    make_random_checkpoint("tiny-moe", folder := tmp_path_factory.mktemp("usual"), num_hidden_layers=2)
    return folder


def assert_reads_as(folder, expected):
    """Check the last rank of a layout that splits every kind of weight, and the embedded engine."""
    spec = load_spec(folder)
    source, last = HuggingFaceWeights(folder, spec), Shard(1, 2)
    for weight in spec.weights(ModelShard(range(2), last, last, last)):
        source.read_into(weight, tensor := torch.empty(weight.shape))
        for part, view in weight.hf_views(tensor).items():
            assert torch.equal(view.reshape(part.shape), expected[part.name][part.slices].float()), part
    found = Policy(folder, torch.float32, 8).state_dict()
    torch.testing.assert_close(found, expected, atol=0, rtol=0, check_dtype=False)


def test_experts_may_be_stacked_as_transformers_holds_them(usual, tmp_path):
    stacked = load_model(usual).state_dict()
    assert stacked["model.layers.0.mlp.experts.gate_up_proj"].dim() == 3
    save_file(stacked, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((usual / "config.json").read_text())
    assert_reads_as(tmp_path, tensors_in(usual))
