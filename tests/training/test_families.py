"""Each registered family in every layout, in a sync and in the plan. Parity and conversion have their own files."""

import json
import sys
from dataclasses import replace

import pytest
import torch
from safetensors.torch import save_file
from torch.utils.flop_counter import FlopCounterMode

import slime.config.families
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.commands import make_random_checkpoint as make_command
from slime.commands import plan as plan_command
from slime.core.errors import UsageError
from slime.engines.spec import EngineSpec
from slime.layers import DecoderLayer
from slime.layers.weights import hf_shapes
from slime.memory.sizes import trainer_size
from slime.models import load_spec, model_families
from slime.models.families import qwen3_moe
from slime.models.hf_config import read_hf_config, with_text_keys
from slime.models.presets import presets
from slime.models.registry import spec_of, transformers_config
from slime.weight_sync.source import WeightSource
from tests.engines.harness import ONE_THREAD, load_model, log_prob_gap, needs_sglang, started
from tests.models.test_conversion import tensors_in, to_hf, to_torch_dist
from tests.training.harness import PlainTrainer, make_samples, make_trainer, shard_of, train_both, weights_of
from tests.training.ranks import CP2, EP2, PP2, TP2, on_trainers
from tests.training.syncing import colocated

LAYOUTS = TP2, f"{TP2} --sequence-parallel", PP2, f"{CP2} --recompute-granularity full"


# The slow ones have the blocks of another family, and nothing more.
IN_LAYOUTS = [
    pytest.param(name, marks=[pytest.mark.slow] if name in ("kimi_k2", "glm4_moe_lite", "mimo") else [])
    for name in model_families()
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    class MadeOnDemand(dict):
        def __missing__(self, family):
            self[family] = tmp_path_factory.mktemp(family)
            make_random_checkpoint(f"tiny-{family}", self[family], num_hidden_layers=2)
            return self[family]

    return MadeOnDemand()


def trained(model, flags):
    trainer, config = make_trainer(model, flags)
    trainer.train(0, shard_of(make_samples(0), config))
    planned = trainer_size(config, load_spec(model), trainer.actor.shard).length
    assert 0.95 < sum(flat.numel for flat in trainer.actor.policy.flats) / planned <= 1
    return trainer


def train_and_sync(model, engine, layouts=None):
    """The weights after a step in each layout. The engine ends with those of the first layout."""
    weights = []
    for flags in reversed(layouts or ([*LAYOUTS, EP2] if load_spec(model).num_experts else LAYOUTS)):
        trainer = trained(model, flags)
        weights.insert(0, weights_of(trainer))
    colocated(WeightSource(trainer.weight_shards(), 20_000), [engine])(1)
    return weights


def with_weights(model, weights, folder):
    (folder / "config.json").write_text((model / "config.json").read_text())
    save_file(weights, folder / "model.safetensors")
    return load_model(folder)


@pytest.fixture(scope="module", params=IN_LAYOUTS)
def synced(request, models, tmp_path_factory):
    """Each family gets new ranks: the process groups of all their layouts would add up to a thousand threads."""
    model = models[request.param]
    with started(EngineSpec("embedded", model), tmp_path_factory.mktemp("engine"), ONE_THREAD) as server:
        yield model, on_trainers(2, train_and_sync, model, server.process.address), server


def test_each_layout_trains_as_one_rank_does(synced):
    model, by_layout, _ = synced
    alone = weights_of(trained(model, ""))
    for weights in by_layout:
        torch.testing.assert_close(weights, alone, atol=1e-5, rtol=0)


def test_after_a_sync_the_engine_gives_the_log_probs_of_transformers(synced, tmp_path):
    (model, by_layout, server), prompt = synced, list(range(5, 25))
    reply = server.generate(prompt, temperature=1, max_new_tokens=20)
    assert log_prob_gap(with_weights(model, by_layout[0], tmp_path), reply, prompt) < 1e-4
    assert log_prob_gap(load_model(model), reply, prompt) > 1e-3


@pytest.mark.slow
@needs_sglang
@pytest.mark.parametrize("family", model_families())
def test_after_a_sync_sglang_gives_the_log_probs_of_transformers(family, models, tmp_path):
    if (spec := load_spec(models[family])).is_recurrent or spec.vision:
        pytest.skip("SGLang has no linear attention and no processor of Qwen's images for a CPU")
    if family == "minimax_m2":
        with pytest.raises(UsageError, match="QK norms on a CPU"):
            make_trainer(models[family], "--rollout-engine sglang")
        return
    prompt = [5, 300, 17]
    with started(EngineSpec("sglang", models[family]), tmp_path) as server:
        server.generate(prompt, max_new_tokens=1)  # so that SGLang has made what it caches on first use
        weights = on_trainers(2, train_and_sync, models[family], server.process.address, [TP2])
        reply = server.generate(prompt, temperature=1, max_new_tokens=4)
    assert log_prob_gap(with_weights(models[family], weights[0], tmp_path), reply, prompt) < 1e-4
    assert log_prob_gap(load_model(models[family]), reply, prompt) > 1e-4


@pytest.mark.parametrize("family", model_families())
def test_the_plan_counts_the_weights_cache_and_flops_of_transformers(family, models, capsys):
    spec, length = load_spec(models[family]), 4
    model = load_model(models[family], attn_implementation="eager", experts_implementation="eager")
    padding = (spec.embedding.padded_vocab_size() - spec.vocab_size) * spec.hidden_size
    assert spec.parameter_count - padding == model.num_parameters()
    with FlopCounterMode(display=False) as counter:
        cache = model(torch.arange(length)[None], use_cache=True).past_key_values
    recurrent = [layer for layer in cache.layers if hasattr(layer, "recurrent_states")]
    full = [layer for layer in cache.layers if layer not in recurrent]
    cached = sum(layer.keys.numel() + layer.values.numel() for layer in full)
    # Transformers caches MLA's expanded heads, and the engines what this projection gives.
    latents = [item.out_features for name, item in model.named_modules() if name.endswith("kv_a_proj_with_mqa")]
    assert length * spec.cache_size(1) == (length * sum(latents) or cached)
    states = sum(layer.recurrent_states.numel() for layer in recurrent)
    assert spec.state_size(1) == states + sum(layer.conv_states[..., 1:].numel() for layer in recurrent)
    # Transformers pads a recurrence to a whole chunk. Token by token, it is three products with the state.
    by_module = counter.get_flop_counts()
    chunked = sum(counts[torch.ops.aten.bmm] for name, counts in by_module.items() if name.endswith("linear_attn"))
    expected = counter.get_total_flops() - chunked + 6 * length * states
    assert spec.forward_flops(length) == pytest.approx(expected, rel=0.01)

    flags = f"--hf-checkpoint {models[family]} --colocate --rollout-batch-size 2 --rollout-max-response-len 8 --json"
    assert plan_command.main(flags.split()) == 0
    assert json.loads(capsys.readouterr().out)["fits"]


@pytest.mark.parametrize("family", model_families())
@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"attn_logit_softcapping": 30.0}, "attn_logit_softcapping"),
        ({"rope_parameters": {"rope_type": "default", "xdrope_section": [4, 6, 6]}}, "xdrope_section"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config"),
        ({"hidden_size": "64"}, "hidden_size"),
    ],
)
def test_a_key_that_might_change_the_model_is_refused_by_name(family, change, named):
    with pytest.raises(UsageError, match=named):
        spec_of(with_text_keys(presets()[f"tiny-{family}"], change), "config.json")


def test_multimodal_rotary_positions_are_refused_where_the_family_has_none():
    with pytest.raises(UsageError, match="mrope_section"):
        spec_of(presets()["tiny"] | {"rope_parameters": {"mrope_section": [4, 6, 6]}}, "config.json")


def test_partial_rotary_positions_are_refused_where_the_family_has_none():
    with pytest.raises(UsageError, match="partial_rotary_factor"):
        spec_of(presets()["tiny"] | {"partial_rotary_factor": 0.5}, "config.json")


@pytest.mark.parametrize("family", model_families())
def test_a_config_as_transformers_saves_it_gives_the_same_model(family, models, tmp_path):
    transformers_config(read_hf_config(models[family])).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(read_hf_config(tmp_path) | {"model_type": family}))
    make_command.main(["--config", str(tmp_path / "config.json"), "--save", str(tmp_path / "random")])
    assert load_spec(tmp_path / "random") == load_spec(models[family])
    shapes = {name: tuple(item.shape) for name, item in tensors_in(tmp_path / "random").items()}
    spec = load_spec(tmp_path)
    mtp = spec.mtp_weights() if "num_nextn_predict_layers" in read_hf_config(tmp_path) else []
    assert shapes == spec.hf_shapes() | spec.frozen_shapes() | hf_shapes(mtp)


def test_published_configs_of_these_families_are_read(shared):
    configs = {path.stem: json.loads(path.read_text()) for path in (shared / "data/configs").glob("*.json")}
    for name, billions in (
        ("Qwen3-14B", 14.8),
        ("Qwen3-235B-A22B", 235.1),
        ("DeepSeek-R1", 671.0),
        ("Moonlight-16B-A3B", 16.0),
    ):
        assert spec_of(configs[name], name).parameter_count / 1e9 == pytest.approx(billions, abs=0.05)
    for name, config in configs.items():
        if config["model_type"] in model_families():
            spec = spec_of(config, name)
            assert spec.parameter_count > spec.vocab_size * spec.hidden_size > 1e7


def test_layers_may_differ_within_a_model(tmp_path, monkeypatch):
    def read(config):
        spec = qwen3_moe.read(config)
        layer = spec.layers[0]
        return replace(spec, layers=(DecoderLayer(layer.norm, layer.attention, config.mlp()), layer))

    monkeypatch.setitem(model_families(), "qwen3_moe", replace(qwen3_moe.FAMILY, read=read))
    monkeypatch.setattr("slime.models.hf_config.HfConfig.expect", lambda config, **keys: config.ignore(*keys))
    make_random_checkpoint("tiny-moe", model := tmp_path / "model", num_hidden_layers=2, mlp_only_layers=[0])
    trainer, config = make_trainer(model)
    train_both(trainer, PlainTrainer(model, config), range(1))
    output = to_hf(to_torch_dist(model, tmp_path / "dist"), tmp_path / "out", model)
    torch.testing.assert_close(tensors_in(output), tensors_in(model), atol=0, rtol=0)


def test_a_family_of_switches_is_still_found(models, tmp_path, monkeypatch, request):
    text = 'from slime.config.families import Family\nFAMILY = Family("OwnForCausalLM", add_qkv_bias=True)'
    (tmp_path / "own.py").write_text(text)
    monkeypatch.setattr(slime.config.families, "__path__", [str(tmp_path)])
    model_families.cache_clear()
    request.addfinalizer(model_families.cache_clear)
    spec = spec_of(presets()["tiny"] | {"model_type": "own", "num_hidden_layers": 2, "own_key": 1}, "config.json")
    del sys.modules["slime.config.families.own"]
    assert spec == load_spec(models["qwen2"])
