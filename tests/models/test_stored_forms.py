"""Published checkpoints that store a model's tensors in another form than the usual one."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file

from slime.checkpoint.hf_weights import HuggingFaceWeights
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.config.layout import ModelShard, Shard
from slime.core.errors import UsageError
from slime.engines.embedded.policy import Policy
from slime.engines.spec import EngineSpec
from slime.models import load_spec
from tests.engines.harness import load_model, log_prob_gap, needs_sglang, started
from tests.models.test_conversion import tensors_in, to_hf, to_torch_dist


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


def quantized(usual, folder, block):
    """Write the model with its projections in FP8, and return the values that they stand for."""
    shutil.copytree(usual, folder, ignore=shutil.ignore_patterns("model*"))
    stored, values = tensors_in(usual), tensors_in(usual)
    for name in [name for name in stored if name.endswith("_proj.weight")]:
        weight, size = stored[name].float(), block or stored[name].shape
        scales = torch.tensor(
            [[tile.abs().max() / 448 for tile in rows.split(size[1], 1)] for rows in weight.split(size[0])]
        )
        spread = torch.kron(scales, torch.ones(*size))[: len(weight), : weight.shape[1]]
        stored[name] = (weight / spread).to(torch.float8_e4m3fn)
        stored |= {f"{name}_scale_inv": scales} if block else {f"{name}_scale": scales[0]}
        values[name] = stored[name].float() * spread
    save_file(stored, folder / "model.safetensors")
    config = json.loads((usual / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    (folder / "config.json").write_text(json.dumps(config))
    return values


@pytest.mark.parametrize("block", [[24, 20], None])  # no shard begins or ends with such a block
def test_fp8_is_dequantized_and_the_export_is_plain(block, usual, tmp_path):
    values = quantized(usual, model := tmp_path / "fp8", block)
    assert_reads_as(model, values)
    output = to_hf(to_torch_dist(model, tmp_path / "dist", "--fp32"), tmp_path / "out", model)
    torch.testing.assert_close(tensors_in(output), values, atol=0, rtol=0, check_dtype=False)
    assert load_spec(model).is_fp8
    assert "quantization_config" not in json.loads((output / "config.json").read_text())


@pytest.mark.parametrize("fault", ["no scales", "too few scales", "integers"])
def test_what_cannot_be_dequantized_is_refused_by_name(fault, usual, tmp_path):
    quantized(usual, model := tmp_path / "fp8", [24, 20])
    stored, name = tensors_in(model), "model.layers.1.self_attn.o_proj.weight"
    if fault == "integers":
        stored[name] = stored[name].view(torch.int8)
    elif (scales := stored.pop(f"{name}_scale_inv")) is not None and fault == "too few scales":
        stored[f"{name}_scale_inv"] = scales[1:]
    save_file({name: tensor.clone() for name, tensor in stored.items()}, model / "model.safetensors")
    with pytest.raises(UsageError, match=f"holds {name} as"):
        HuggingFaceWeights(model, load_spec(model))


@pytest.mark.slow
@needs_sglang
def test_sglang_serves_an_fp8_checkpoint_with_the_weights_of_a_sync(usual, tmp_path):
    values, prompt = quantized(usual, model := tmp_path / "fp8", [32, 32]), [5, 300, 17]
    with started(EngineSpec("sglang", model, dequantizes=True), tmp_path) as server:
        server.sync({name: tensor.float() for name, tensor in values.items()}, 1)
        reply = server.generate(prompt, temperature=1, max_new_tokens=4)
    plain = to_hf(to_torch_dist(model, tmp_path / "dist", "--fp32"), tmp_path / "out", model)
    assert log_prob_gap(load_model(plain), reply, prompt) < 1e-4
