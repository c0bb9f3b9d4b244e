"""Our torch_dist files against Megatron's own reader and writer."""

import shutil

import pytest
import torch
from megatron.core import dist_checkpointing

from slime.commands import convert_hf_to_torch_dist
from slime.core.errors import UsageError
from tests.training.harness import make_samples, make_trainer, shard_of, weights_of


@pytest.fixture(scope="module")
def converted(tiny_model, tmp_path_factory):
    folder = tmp_path_factory.mktemp("converted")
    convert_hf_to_torch_dist.main(["--hf-checkpoint", str(tiny_model), "--save", str(folder)])
    return folder


@pytest.fixture
def megatron_on_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: "cpu")


def test_megatron_loads_a_conversion(converted, tiny_model, megatron_on_the_cpu):
    trainer, _ = make_trainer(tiny_model)
    expected = weights_of(trainer)
    trainer.policy.flats[0].param_data.zero_()
    dist_checkpointing.load(trainer.model.sharded_state_dict(), converted / "release")  # in place
    torch.testing.assert_close(weights_of(trainer), expected, atol=0, rtol=0)
    assert (converted / "latest_checkpointed_iteration.txt").read_text() == "release"
    stored = dist_checkpointing.load_tensors_metadata(str(converted / "release"))
    assert stored["decoder.layers.self_attention.linear_qkv.layer_norm_weight"].global_shape == (7, 64)


def test_we_load_what_megatron_saves(tiny_model, tmp_path, megatron_on_the_cpu):
    trainer, config = make_trainer(tiny_model)
    trainer.train(0, shard_of(make_samples(0), config))
    dist_checkpointing.save(trainer.model.sharded_state_dict(), str(tmp_path))
    loaded, _ = make_trainer(tiny_model, f"--ref-load {tmp_path}")
    torch.testing.assert_close(weights_of(loaded), weights_of(trainer), atol=0, rtol=0)


@pytest.mark.parametrize("dtype", ["--fp32", "--bf16"])
def test_a_resumed_trainer_takes_the_same_next_step(dtype, tiny_model, tmp_path):
    flags = f"{dtype} --lr-decay-style cosine --load {tmp_path} --save {tmp_path}"
    trainer, config = make_trainer(tiny_model, flags)
    trainer.train(0, shard_of(make_samples(0), config))
    trainer.save(0)
    resumed, _ = make_trainer(tiny_model, flags)
    shard = shard_of(make_samples(1), config)
    assert resumed.train(1, shard) == trainer.train(1, shard)
    torch.testing.assert_close(weights_of(resumed), weights_of(trainer), atol=0, rtol=0)


def test_a_save_is_never_replaced_or_half_resumed_in_silence(tiny_model, tmp_path):
    trainer, _ = make_trainer(tiny_model, f"--save {tmp_path} --no-save-optim")
    trainer.save(4)
    with pytest.raises(UsageError, match="already holds a checkpoint"):
        make_trainer(tiny_model, f"--save {tmp_path}")
    with pytest.raises(UsageError, match="--no-load-optim"):
        make_trainer(tiny_model, f"--load {tmp_path}")
    assert make_trainer(tiny_model, f"--load {tmp_path} --no-load-optim")[0].optimizer.adam.steps == 0


@pytest.mark.parametrize("name", [".metadata", "__0_0.distcp"])
def test_a_cut_file_is_named(name, converted, tiny_model, tmp_path):
    shutil.copytree(converted, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "release" / name
    path.write_bytes(path.read_bytes()[:-500])
    with pytest.raises(UsageError, match=f"Cannot read {path}"):
        make_trainer(tiny_model, f"--ref-load {tmp_path}")
