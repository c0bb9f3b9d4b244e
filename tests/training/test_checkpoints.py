"""Saving and resuming, and our torch_dist files against Megatron's own reader and writer."""

import os
import random
import shutil
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.transformer import TransformerConfig

from slime.checkpoint.folder import latest_iteration
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.errors import RunError, UsageError
from slime.memory.sizes import Placement
from slime.models import load_spec
from slime.trainer import checkpoint
from tests.models.test_conversion import tensors_in, to_hf, to_torch_dist
from tests.training.harness import make_samples, make_trainer, shard_of, weights_of
from tests.training.ranks import EP2, TP2, on_trainers

EXACT = {"atol": 0, "rtol": 0}


@pytest.fixture(scope="module")
def converted(tiny_model, tmp_path_factory):
    return to_torch_dist(tiny_model, tmp_path_factory.mktemp("converted"))


@pytest.fixture
def megatron_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")


def test_megatron_loads_a_conversion(converted, tiny_model, megatron_on_the_cpu):
    trainer, _ = make_trainer(tiny_model)
    expected = weights_of(trainer)
    trainer.actor.policy.flats[0].param_data.zero_()
    dist_checkpointing.load(trainer.actor.model.sharded_state_dict(), converted / "release")  # in place
    torch.testing.assert_close(weights_of(trainer), expected, atol=0, rtol=0)
    assert (converted / "latest_checkpointed_iteration.txt").read_text() == "release"
    stored = dist_checkpointing.load_tensors_metadata(str(converted / "release"))
    assert stored["decoder.layers.self_attention.linear_qkv.layer_norm_weight"].global_shape == (7, 64)


def test_we_load_what_megatron_saves(tiny_model, tmp_path, megatron_on_the_cpu):
    trainer, config = make_trainer(tiny_model)
    trainer.train(0, shard_of(make_samples(0), config))
    dist_checkpointing.save(trainer.actor.model.sharded_state_dict(), str(tmp_path))
    loaded, _ = make_trainer(tiny_model, f"--ref-load {tmp_path}")
    torch.testing.assert_close(weights_of(loaded), weights_of(trainer), atol=0, rtol=0)


def stock_model(folder, per_layer=False, padded_vocabulary=512):
    """Megatron's own modules, with the keys that they have under Transformer Engine."""
    shape = SimpleNamespace(**{"num_experts": None, "moe_ffn_hidden_size": None} | load_spec(folder).flags())
    names = "num_layers hidden_size ffn_hidden_size num_attention_heads num_query_groups kv_channels qk_layernorm"
    config = TransformerConfig(
        **{name: getattr(shape, name) for name in names.split()},
        num_moe_experts=shape.num_experts or None,
        moe_ffn_hidden_size=shape.moe_ffn_hidden_size or None,
        moe_layer_freq=[1] * shape.num_layers if per_layer else 1,
        moe_token_dispatcher_type="allgather",  # 0.21's default needs a GPU
        normalization="RMSNorm",
        gated_linear_unit=True,
        add_bias_linear=False,
        use_cpu_initialization=True,
    )
    spec = get_gpt_layer_local_spec(shape.num_experts or None, qk_layernorm=True, normalization="RMSNorm")
    if shape.num_experts:
        del spec.submodules.sharded_state_dict_keys_map["pre_mlp_layernorm."]
    tied = not shape.untie_embeddings_and_output_weights
    return GPTModel(
        config, spec, padded_vocabulary, 64, position_embedding_type="none", share_embeddings_and_output_weights=tied
    )


def as_hugging_face(model):
    """Written out for the tiny presets, without the weight map."""
    state = {name: parameter.data for name, parameter in model.named_parameters()}
    named = {"model.embed_tokens": state["embedding.word_embeddings.weight"][:500]}
    named["model.norm"] = state["decoder.final_layernorm.weight"]
    if "output_layer.weight" in state:
        named["lm_head"] = state["output_layer.weight"][:500]
    for number, layer in enumerate(model.decoder.layers):
        attention, mlps = layer.self_attention, {"mlp": layer.mlp}
        q, k, v = attention.linear_qkv.weight.view(2, 128, 64).split([64, 32, 32], 1)
        own = {"q_proj": q.flatten(0, 1), "k_proj": k.flatten(0, 1), "v_proj": v.flatten(0, 1)}
        own |= {"q_norm": attention.q_layernorm.weight, "k_norm": attention.k_layernorm.weight}
        own = {f"self_attn.{name}": tensor for name, tensor in (own | {"o_proj": attention.linear_proj.weight}).items()}
        own["input_layernorm"] = layer.input_layernorm.weight
        own["post_attention_layernorm"] = layer.pre_mlp_layernorm.weight
        if hasattr(layer.mlp, "router"):
            own["mlp.gate"] = layer.mlp.router.weight
            mlps = {f"mlp.experts.{index}": mlp for index, mlp in enumerate(layer.mlp.experts.local_experts)}
        for name, mlp in mlps.items():
            own[f"{name}.gate_proj"], own[f"{name}.up_proj"] = mlp.linear_fc1.weight.chunk(2)
            own[f"{name}.down_proj"] = mlp.linear_fc2.weight
        named |= {f"model.layers.{number}.{name}": tensor for name, tensor in own.items()}
    return {f"{name}.weight": tensor.detach() for name, tensor in named.items()}


def test_megatron_finds_all_that_its_own_experts_need(presets, tmp_path, megatron_on_the_cpu):
    folder = presets["tiny-moe"]
    make_trainer(folder, f"--save {tmp_path}")[0].save(0)
    model = stock_model(folder, padded_vocabulary=640)
    loaded = dist_checkpointing.load(model.sharded_state_dict(), tmp_path / "iter_0000000", strict="raise_unexpected")
    model.load_state_dict({name: loaded[name] for name, _ in model.named_parameters()}, strict=False)
    torch.testing.assert_close(as_hugging_face(model), tensors_in(folder), check_dtype=False, **EXACT)


@pytest.mark.parametrize(("preset", "per_layer"), [("tiny", True), ("tiny-moe", False), ("tiny-moe", True)])
def test_folders_of_stock_megatron_load_and_export(preset, per_layer, tmp_path, megatron_on_the_cpu):
    folder, saved = tmp_path / "model", tmp_path / "saved"
    make_random_checkpoint(preset, folder, num_hidden_layers=2)
    make_trainer(folder)  # for its process groups
    model = stock_model(folder, per_layer, padded_vocabulary=504 if per_layer else 1024)
    for parameter in model.parameters():
        parameter.data.normal_()
    saved.mkdir()
    dist_checkpointing.save(model.sharded_state_dict(), str(saved))
    assert per_layer == any(".layers.1." in key for key in dist_checkpointing.load_tensors_metadata(str(saved)))
    torch.testing.assert_close(
        weights_of(make_trainer(folder, f"--ref-load {saved}")[0]), as_hugging_face(model), **EXACT
    )
    torch.testing.assert_close(tensors_in(to_hf(saved, tmp_path / "out", folder)), as_hugging_face(model), **EXACT)


@pytest.mark.parametrize(("per_layer", "prefix"), [(True, "decoder.layers.3."), (False, "decoder.layers.")])
def test_a_missing_tensor_is_named(per_layer, prefix, tiny_model, tmp_path, megatron_on_the_cpu):
    make_trainer(tiny_model)
    key = f"{prefix}self_attention.k_layernorm.weight"
    state = stock_model(tiny_model, per_layer).sharded_state_dict()
    dist_checkpointing.save({name: item for name, item in state.items() if item.key != key}, str(tmp_path))
    with pytest.raises(UsageError, match=f"lacks the tensor {key}"):
        make_trainer(tiny_model, f"--ref-load {tmp_path}")


@pytest.mark.parametrize("dtype", ["--fp32", "--bf16"])
def test_a_resumed_trainer_takes_the_same_next_step(dtype, tiny_model, tmp_path):
    flags = f"{dtype} --lr-decay-style cosine --load {tmp_path} --save {tmp_path}"
    trainer, config = make_trainer(tiny_model, flags)
    trainer.train(0, shard_of(make_samples(0), config))
    trainer.save(0)
    resumed, _ = make_trainer(tiny_model, flags)
    shard = shard_of(make_samples(1), config)
    assert resumed.train(1, shard)[0] == trainer.train(1, shard)[0]
    torch.testing.assert_close(weights_of(resumed), weights_of(trainer), atol=0, rtol=0)


def test_a_save_is_never_replaced_or_half_resumed_in_silence(tiny_model, tmp_path):
    trainer, _ = make_trainer(tiny_model, f"--save {tmp_path} --no-save-optim")
    trainer.save(4)
    with pytest.raises(UsageError, match="already holds a checkpoint"):
        make_trainer(tiny_model, f"--save {tmp_path}")
    with pytest.raises(UsageError, match="--no-load-optim"):
        make_trainer(tiny_model, f"--load {tmp_path}")
    assert make_trainer(tiny_model, f"--load {tmp_path} --no-load-optim")[0].actor.optimizer.adam.steps == 0


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_cut_file_is_named(name, converted, tiny_model, tmp_path):
    shutil.copytree(converted, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "release" / name
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UsageError, match=f"Cannot read {path}"):
        make_trainer(tiny_model, f"--ref-load {tmp_path}")


def trained(model, flags, rounds=1, placement=None):
    trainer, config = make_trainer(model, flags, placement)
    for rollout_id in range(rounds):
        trainer.train(rollout_id, shard_of(make_samples(rollout_id), config))
    return trainer, config


def state_of(trainer):
    return weights_of(trainer), {
        kind: flat.clone() for kind, flat in trainer.actor.optimizer.adam.adam_state.flat.items()
    }


def test_the_moments_may_change_their_dtype(tiny_model, tmp_path):
    narrow = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
    for name, before, after in ("down", "", narrow), ("up", narrow, ""):
        trainer, _ = trained(tiny_model, f"--bf16 {before} --save {tmp_path / name}")
        trainer.save(0)
        saved, found = (
            state_of(trainer)[1],
            state_of(make_trainer(tiny_model, f"--bf16 {after} --load {tmp_path / name}")[0])[1],
        )
        assert found["exp_avg"].dtype != saved["exp_avg"].dtype
        torch.testing.assert_close(found, {kind: flat.to(found[kind].dtype) for kind, flat in saved.items()}, **EXACT)


def test_a_resume_keeps_its_masters_under_dither(tiny_model, tmp_path):
    flags = "--bf16 --dither-master-weights"
    trainer, _ = trained(tiny_model, f"{flags} --save {tmp_path}")
    trainer.save(0)
    resumed, _ = make_trainer(tiny_model, f"{flags} --load {tmp_path}")
    torch.testing.assert_close(state_of(resumed), state_of(trainer), **EXACT)


def draws():
    return random.gauss(0, 1), np.random.normal(), torch.rand(()).item()


def draws_after_a_save_and_a_resume(model, folder):
    trainer, _ = make_trainer(model, f"--save {folder}")
    for _ in range(1 + 2 * dist.get_rank()):  # an odd count leaves a normal in the caches of Python and NumPy
        draws()
    trainer.save(0, wait=False)
    expected = draws(), draws()
    trainer.actor.checkpoints.finish()
    make_trainer(model, f"--load {folder}")
    assert (draws(), draws()) == expected
    trainer.save(1)
    return expected[0]


def test_each_trainer_gets_its_generators_back_and_another_count_is_seeded(tiny_model, tmp_path):
    saved, seeded = on_trainers(2, draws_after_a_save_and_a_resume, tiny_model, tmp_path), []
    for flags in "--ckpt-step 0", "--ckpt-step 0", "--ckpt-step 1", "--ckpt-step 0 --seed 5":
        make_trainer(tiny_model, f"--load {tmp_path} {flags}")
        seeded.append(draws())
    assert seeded[0] == seeded[1]
    assert all(len(set(values)) == 4 for values in zip(saved, *seeded[1:], strict=True))


def test_resuming_from_an_earlier_round(tiny_model, tmp_path):
    flags, states = f"--load {tmp_path} --save {tmp_path}", []
    trainer, config = make_trainer(tiny_model, flags)
    for rollout_id in range(2):
        trainer.train(rollout_id, shard_of(make_samples(rollout_id), config))
        trainer.save(rollout_id)
        states.append(state_of(trainer))
    for flag in "--ckpt-step", "--ref-ckpt-step":
        with pytest.raises(UsageError, match=rf"{flag} 7: .* \(0, 1\)"):
            make_trainer(tiny_model, f"--load {tmp_path} --ref-load {tmp_path} --use-kl-loss {flag} 7")
    from_reference, _ = make_trainer(tiny_model, f"--ref-load {tmp_path} --ref-ckpt-step 0")
    torch.testing.assert_close(weights_of(from_reference), states[0][0], **EXACT)
    make_trainer(tiny_model, f"--load {tmp_path} --save {tmp_path}/elsewhere --ckpt-step 0")
    assert latest_iteration(tmp_path) == 1

    (tmp_path / "iter_0000009.unfinished").mkdir()
    resumed, _ = make_trainer(tiny_model, f"{flags} --ckpt-step 0")
    torch.testing.assert_close(state_of(resumed), states[0], **EXACT)
    assert latest_iteration(tmp_path) == 0  # round 1 and its data cursor are about to be replaced
    assert not list(tmp_path.glob("*.unfinished"))
    resumed.train(1, shard_of(make_samples(5), config))
    resumed.save(1)
    torch.testing.assert_close(state_of(make_trainer(tiny_model, flags)[0]), state_of(resumed), **EXACT)


@pytest.mark.parametrize("placement", [Placement(), Placement(True, True, True)])
def test_a_background_save_holds_the_state_at_its_start(placement, tiny_model, tmp_path, monkeypatch):
    trainer, config = trained(
        tiny_model, f"--bf16 --save {tmp_path} --save-hf {tmp_path}/hf --async-save", 1, placement
    )
    expected, about_to_step = state_of(trainer), threading.Event()
    write_files, finish = checkpoint.write_files, trainer.actor.checkpoints.finish
    # Nothing is written until the next round can go no further without it.
    monkeypatch.setattr(checkpoint, "write_files", lambda *args: about_to_step.wait(60) and write_files(*args))
    trainer.save(0, wait=False)
    monkeypatch.setattr(trainer.actor.checkpoints, "finish", lambda: (about_to_step.set(), finish()))
    trainer.sleep()
    trainer.wake()
    assert latest_iteration(tmp_path) is None
    trainer.train(1, shard_of(make_samples(1), config))
    trainer.actor.checkpoints.finish()
    torch.testing.assert_close(state_of(make_trainer(tiny_model, f"--bf16 --load {tmp_path}")[0]), expected, **EXACT)
    torch.testing.assert_close(tensors_in(tmp_path / "hf"), expected[0], check_dtype=False, **EXACT)


def test_a_background_failure_stops_the_next_step(tiny_model, tmp_path):
    trainer, config = make_trainer(tiny_model, f"--save {tmp_path}/saved --async-save")
    (tmp_path / "saved").touch()
    trainer.save(0, wait=False)
    with pytest.raises(RunError, match="Cannot save round 0"):
        trainer.train(1, shard_of(make_samples(1), config))


def exported(model, flags):
    trainer, _ = trained(model, flags)
    trainer.save(3)
    return weights_of(trainer)


def test_ranks_export_together(presets, tmp_path):
    flags = f"{TP2} {EP2} --expert-tensor-parallel-size 1 --save {tmp_path} --save-hf {tmp_path}/hf/{{rollout_id}}"
    weights = on_trainers(2, exported, presets["tiny-moe"], flags)
    torch.testing.assert_close(tensors_in(tmp_path / "hf" / "3"), weights, **EXACT)
    assert os.listdir(tmp_path / "hf") == ["3"]


def test_an_export_never_takes_the_place_of_other_files(tiny_model, tmp_path):
    flags, mine = f"--save {tmp_path}/saved --save-hf", tmp_path / "hf-12" / "notes.txt"
    trainer, _ = make_trainer(tiny_model, f"{flags} {mine.parent}")
    mine.parent.mkdir()
    mine.write_text("came after the launch")
    for template, cause in [
        (mine.parent, "no export of slime's"),
        (f"{tmp_path}/hf-{{rollout_id}}", "hf-12 holds files"),
        (f"{tmp_path}/{{round}}", "only {rollout_id}"),
        (f"{tmp_path}/saved", "which is in use"),
        (f"{tmp_path}/saved/iter_{{rollout_id:07d}}", "which is in use"),
        (tiny_model, "which is in use"),
        (mine, "not a folder"),
    ]:
        with pytest.raises(UsageError, match=cause):
            make_trainer(tiny_model, f"{flags} {template}")
    with pytest.raises(RunError, match="no export of slime's"):
        trainer.save(0)
    assert latest_iteration(tmp_path / "saved") == 0
    assert (sorted(os.listdir(tmp_path)), os.listdir(mine.parent)) == (["hf-12", "saved"], [mine.name])
