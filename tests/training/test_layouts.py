"""Every layout against one process, which test_parity.py holds against transformers."""

import functools

import pytest
import torch
import torch.distributed as dist

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.checkpoint.sources import find_sources
from slime.memory.sizes import Placement, trainer_size
from slime.models.layout import model_shard
from slime.rollout.dumps import load_dump, save_dump
from tests.training.harness import PlainTrainer, make_samples, make_trainer, shard_of, untimed, weights_of
from tests.training.ranks import EP2, LAYOUTS, PP2, TP2, UNEVEN, on_trainers

TERMS = "--use-kl-loss --kl-loss-type k3 --kl-loss-coef 0.3 --entropy-coef 0.05 --num-steps-per-rollout 2"
LOSSES = [TERMS, f"{TERMS} --calculate-per-token-loss"]


@pytest.fixture(scope="module")
def dump(tmp_path_factory):
    path, samples = tmp_path_factory.mktemp("dump") / "0.pt", make_samples(0)
    for sample in samples:
        sample.rollout_log_probs = [-6.0] * sample.response_length
    save_dump(path, 0, samples)
    return path


def replay(model, flags, dump, placement=None):
    """The metrics of both steps, and the weights after them."""
    trainer, config = make_trainer(model, flags, placement)
    spec = find_sources(config).spec
    planned = trainer_size(config, spec, model_shard(config, spec, dist.get_rank()))
    assert 0.95 < sum(flat.numel for flat in trainer.actor.policy.flats) / planned.length <= 1
    assert 0.9 < sum(len(piece.values) for piece in trainer.actor.optimizer.adam.pieces) / planned.shard_size <= 1
    trainer.sleep()
    trainer.wake(for_training=True)
    steps = untimed(trainer.train(0, shard_of(load_dump(dump), config)))
    trainer.sleep()
    if config.checkpoint.save:
        trainer.save(0)
    trainer.wake()
    return steps, weights_of(trainer)


def replay_each_loss(model, flags, dump, folder):
    on_host = Placement(True, True, True)
    return [
        replay(model, f"{flags} {LOSSES[0]}", dump),
        replay(model, f"{flags} {LOSSES[1]} --save {folder}", dump, on_host),
    ]


replay_alone = functools.cache(replay)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_trains_as_one_process_does_and_one_process_resumes_from_it(layout, presets, dump, tmp_path):
    preset, count, flags = LAYOUTS[layout]
    results = on_trainers(count, replay_each_loss, presets[preset], flags, dump, tmp_path)
    for loss, result in zip(LOSSES, results, strict=True):
        torch.testing.assert_close(result, replay_alone(presets[preset], loss, dump), atol=1e-5, rtol=1e-6)

    resumed, _ = make_trainer(presets[preset], f"{LOSSES[1]} --load {tmp_path}")
    torch.testing.assert_close(weights_of(resumed), results[1][1], atol=0, rtol=0)
    alone, config = make_trainer(presets[preset], LOSSES[1])
    alone.train(0, shard_of(load_dump(dump), config))
    torch.testing.assert_close(*(trainer.actor.optimizer.adam.adam_state.flat for trainer in (resumed, alone)))


def second_round(model, flags):
    trainer, config = make_trainer(model, flags)
    return untimed(trainer.train(1, shard_of(make_samples(1), config))), weights_of(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["TP2xPP2", "TP2xEP2xETP2"])
def test_a_layout_resumes_from_one_process(layout, presets, dump, tmp_path):
    preset, count, flags = LAYOUTS[layout]
    replay(presets[preset], f"--save {tmp_path}", dump)
    found = on_trainers(count, second_round, presets[preset], f"{flags} --load {tmp_path}")
    torch.testing.assert_close(found, second_round(presets[preset], f"--load {tmp_path}"), atol=1e-5, rtol=1e-6)


@pytest.mark.slow
def test_padding_that_fills_a_ranks_whole_shard_reaches_no_softmax(dump, tmp_path):
    sizes = {"vocab_size": 520, "num_key_value_heads": 4, "num_hidden_layers": 1}  # padded to 1,024
    make_random_checkpoint("tiny", tmp_path / "model", model_type="qwen2", tie_word_embeddings=False, **sizes)
    flags = f"{TERMS} --tensor-model-parallel-size 4 --save {tmp_path}/saved"
    found = on_trainers(4, replay, tmp_path / "model", flags, dump)
    torch.testing.assert_close(found, replay(tmp_path / "model", TERMS, dump), atol=1e-5, rtol=1e-6)
    resumed, _ = make_trainer(tmp_path / "model", f"--load {tmp_path}/saved")
    torch.testing.assert_close(weights_of(resumed), found[1], atol=0, rtol=0)


def train_on(model, flags, samples):
    trainer, config = make_trainer(model, flags)
    trainer.train(0, shard_of(samples, config))
    return weights_of(trainer)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["DP2", "EP2", "DP2xCP2", "DP2xPP2"])
def test_a_trainer_with_nothing_to_compute_keeps_pace(layout, presets):
    preset, count, flags = LAYOUTS[layout]
    samples = make_samples(0)
    for sample in samples[1:]:
        sample.loss_mask = [0] * sample.response_length
    plain = PlainTrainer(presets[preset], make_trainer(presets[preset])[1])
    plain.train(samples)
    found = on_trainers(count, train_on, presets[preset], flags, samples)
    torch.testing.assert_close(found, plain.weights(), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_replayed_routing_is_followed_in_a_layout(presets):
    model, samples = presets["tiny-moe"], make_samples(0)
    generator = torch.Generator().manual_seed(0)
    by_group = torch.rand(3, 40, 7, 4, generator=generator).topk(2).indices
    for sample in samples:  # the last sample's prompt went another way than its group's
        sample.rollout_routed_experts = by_group[sample.group_index - (sample is samples[-1])][: len(sample.tokens) - 1]
    plain = PlainTrainer(model, make_trainer(model)[1])
    plain.train(samples)
    flags = f"--use-rollout-routing-replay --recompute-granularity full {TP2} {PP2} {UNEVEN} {EP2}"
    found = on_trainers(4, train_on, model, f"{flags} --expert-tensor-parallel-size 1", samples)
    torch.testing.assert_close(found, plain.weights(), atol=1e-5, rtol=0)
    with pytest.raises(AssertionError):
        torch.testing.assert_close(train_on(model, "", make_samples(0)), plain.weights(), atol=1e-5, rtol=0)
