"""SGLang's own loader as the general one: the choice between the loaders, and the checks of what is sent."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch import nn

from slime.core.errors import RunError
from slime.engines.spec import EngineSpec
from slime.weight_sync import control
from slime.weight_sync.checksum import verify
from slime.weight_sync.colocated import WeightSender
from slime.weight_sync.receiver import WeightReceiver
from tests.engines.harness import PROMPT, log_prob_gap, needs_sglang, source_of, started
from tests.training.harness import join_alone
from tests.training.syncing import separate


class Toy(nn.Module):
    """Loads as carelessly as SGLang: it skips unknown names, drops surplus rows and pads missing ones."""

    def __init__(self, derive=lambda model: None, stored_name="layer.weight"):
        super().__init__()
        self.layer, self.norm = nn.Linear(4, 4, bias=False), nn.RMSNorm(4)
        self.register_buffer("plus_one", torch.zeros(4))
        self.transposed, self.kv_cache = torch.zeros(4, 4), torch.empty(4, device="meta")  # a read of that raises
        self.derive, self.names = derive, {stored_name: "layer.weight", "norm.weight": "norm.weight"}
        self.requires_grad_(False)

    def load_weights(self, tensors):
        for name, tensor in tensors:
            if name in self.names:
                padding = torch.zeros(max(0, 4 - len(tensor)), *tensor.shape[1:], device=tensor.device)
                self.get_parameter(self.names[name]).data.copy_(torch.cat([tensor[:4], padding]))
        self.derive(self)


def sync(receiver, weights):
    """Returns the checksum, the loaders that ran, and the reason for a fallback."""
    source = source_of(weights, 1)
    status = receiver.prepare(staging=source.staging.handle, **json.loads(json.dumps(source.manifest())))
    for loader in (loaders := control.choose_loaders([json.loads(json.dumps(status))])):
        packing = (source.pack(loader, index) for index in range(len(source.buckets[loader])))
        receipt = receiver.receive_staged(loader, lambda packing=packing: next(packing, None))
        checksum = verify(1, [source.sums()], {"engine-0": [receipt["sums"]]})
    return checksum, loaders, receipt["fallback"]


def toy_weights(seed, name="layer.weight"):
    values = torch.randn(5, 4, generator=torch.Generator().manual_seed(seed))
    return {name: values[:4], "norm.weight": values[4]}


def test_the_direct_loader_takes_over_once_it_has_matched_the_general_one():
    receiver = WeightReceiver(model := Toy(), Toy.load_weights)
    assert sync(receiver, toy_weights(0))[1:] == (["direct", "general"], None)
    weights = toy_weights(1)
    assert sync(receiver, weights)[1:] == (["direct"], None)
    assert torch.equal(model.layer.weight, weights["layer.weight"])


DERIVATIONS = {
    "buffer": ("plus_one", lambda model: torch.add(model.norm.weight, 1, out=model.plus_one)),
    "attribute": ("transposed", lambda model: model.transposed.data.copy_(model.layer.weight.T)),
    "rebound attribute": ("transposed", lambda model: setattr(model, "transposed", model.layer.weight.T.clone())),
    "parameter": ("layer.weight", lambda model: model.layer.weight.mul_(2)),
}


@pytest.mark.parametrize("kind", DERIVATIONS)
def test_a_derived_tensor_keeps_the_general_loader_and_its_address(kind):
    name, derive = DERIVATIONS[kind]
    model, expected = Toy(derive), Toy(derive)
    model.load_weights(toy_weights(0).items())  # so that the first sync finds the derived tensor right already
    receiver, captured = WeightReceiver(model, Toy.load_weights), [model.plus_one, model.transposed, model.layer.weight]
    assert f"leave {name} and 0 other" in sync(receiver, toy_weights(0))[2]
    checksum, loaders, _ = sync(receiver, toy_weights(1))
    assert (checksum, loaders) == (sync(WeightReceiver(Toy()), toy_weights(1))[0], ["general"])
    expected.load_weights(toy_weights(1).items())
    torch.testing.assert_close(captured, [expected.plus_one, expected.transposed, expected.layer.weight])
    assert model.transposed is captured[1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"extra.weight": torch.ones(4)}, "read 0 of the 4 elements of extra.weight"),
        ({"stored": torch.ones(5, 4)}, "read 16 of the 20 elements of stored"),
        ({"stored": torch.ones(3, 4)}, "fill 12 of the 16 elements of layer.weight"),
        ({"stored": torch.ones(4, 2)}, r"fails on stored, sent as \[4, 2\]"),
        ({"norm.weight": None}, "fill 0 of the 4 elements of norm.weight"),
    ],
    ids=["unknown", "too long", "too short", "too narrow", "missing"],
)
def test_a_bad_sync_into_an_unmappable_model_changes_nothing(change, message):
    receiver = WeightReceiver(model := Toy(DERIVATIONS["rebound attribute"][1], "stored"), Toy.load_weights)
    good = toy_weights(0, "stored")
    assert sync(receiver, good)[1:] == (["general"], "The model has no tensor named stored.")
    with pytest.raises(RunError, match=message):
        sync(receiver, {name: each for name, each in (toy_weights(1, "stored") | change).items() if each is not None})
    held = [model.layer.weight, model.transposed.T, model.norm.weight]
    torch.testing.assert_close(held, [good["stored"], good["stored"], good["norm.weight"]])


def test_a_bucket_that_does_not_reach_the_general_loader_is_noticed():
    receiver, source = WeightReceiver(Toy(stored_name="stored"), Toy.load_weights), source_of(toy_weights(0, "stored"))
    receiver.prepare(staging=source.staging.handle, **json.loads(json.dumps(source.manifest())))
    receipt = receiver.receive_staged("general", lambda: None)
    with pytest.raises(RunError, match="did not arrive"):
        verify(1, [source.sums()], {"engine-0": [receipt["sums"]]})


SIZES = {"vocab_size": 500, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "pad_token_id": 0}
YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 2048, "rope_theta": 10000.0}
MLA = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
MLA |= {"first_k_dense_replace": 2, "moe_layer_freq": 1}
MLA |= {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}}


def saved_model(model_type, seed, folder, **options):
    """Returns a model made by transformers, and the tensors of its checkpoint."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(
        model_type, num_attention_heads=4, num_key_value_heads=4, initializer_range=0.1, **SIZES, **options
    )
    model = transformers.AutoModelForCausalLM.from_config(config).requires_grad_(False).eval()
    model.save_pretrained(folder)
    return model, load_file(folder / "model.safetensors")


@pytest.mark.slow
@needs_sglang
@pytest.mark.parametrize(
    ("model_type", "options", "ranks", "loader"),
    [("glm4", {"head_dim": 16, "eos_token_id": 1}, 2, "direct"), ("deepseek_v3", MLA, 1, "general")],
    ids=["fused gate_up_proj", "MLA"],
)
def test_sglang_computes_what_transformers_does(model_type, options, ranks, loader, tmp_path):
    """SGLang fuses MLA's first projections, which the direct loader cannot map, and derives `w_kc` and `w_vc`."""
    join_alone("cpu")
    saved_model(model_type, 0, tmp_path / "first", **options)
    spec = EngineSpec("sglang", tmp_path / "first", tp_size=ranks, sglang_options={"skip_tokenizer_init": []})
    with started(spec, tmp_path) as server:
        for seed in 1, 2:
            model, weights = saved_model(model_type, seed, tmp_path / str(seed), **options)
            separate(source_of(weights, 10_000), [server.process.address])(seed)
            assert log_prob_gap(model, server.generate(PROMPT)) < 1e-4
        assert [status["loader"] for status in control.get_ready(server.client)] == [loader] * ranks
        if ranks == 1:
            name = "model.layers.1.self_attn.kv_b_proj.weight"
            for bad in {f"{name}2": weights[name]}, {name: weights[name].repeat(2, 1)}, {name: weights[name][:-1]}:
                with pytest.raises(RunError, match="kv_b_proj"):
                    WeightSender(source_of({key: 2 * each for key, each in (weights | bad).items()})).send(
                        server.client, 3
                    )
            assert log_prob_gap(model, server.generate(PROMPT)) < 1e-4
