import pytest
import torch

from slime.core.errors import RunError
from slime.memory.sizes import Placement
from slime.trainer import optimizer
from tests.training.harness import make_samples, make_trainer, shard_of


def step_with(trainer, seed):
    gradients = trainer.actor.policy.flats[0].grad_data
    gradients.copy_(torch.randn(gradients.shape, generator=torch.Generator().manual_seed(seed)))
    trainer.actor.optimizer.step()


def masters(trainer):
    adam = trainer.actor.optimizer.adam
    remainders = adam.adam_state.flat["remainder"]
    return [
        (piece.values.float().view(torch.int32) + remainders[piece.span]).view(torch.float32) for piece in adam.pieces
    ]


@pytest.mark.parametrize("on_host", [False, True])
def test_bfloat16_weights_and_their_remainders_are_float32_masters(on_host, tiny_model, monkeypatch):
    monkeypatch.setattr(optimizer, "_CPU_PIECE", 1000)  # so that the slots are reused within a weight
    flags = "--no-offload-train --lr 1e-6 --clip-grad 0 --weight-decay 0"
    trainer, _ = make_trainer(tiny_model, f"{flags} --bf16", Placement(optimizer_on_host=on_host))
    pieces = trainer.actor.optimizer.adam.pieces
    plain = [piece.values.float() for piece in pieces]
    adam = torch.optim.AdamW(plain, lr=1e-6, eps=1e-4, weight_decay=0, fused=True)
    for seed in range(3):
        step_with(trainer, seed)
        for master, piece in zip(plain, pieces, strict=True):
            master.grad = piece.grad.clone()
        adam.step()
    torch.testing.assert_close(masters(trainer), plain, atol=0, rtol=0)
    assert any(not torch.equal(master, master.bfloat16().float()) for master in plain)
    for master, piece in zip(plain, pieces, strict=True):
        assert ((piece.values.float() - master).abs() <= (master.bfloat16().float() - master).abs()).all()


def weights(trainer):
    return torch.cat([piece.values.float() for piece in trainer.actor.optimizer.adam.pieces])


def test_dithered_weights_follow_steps_that_plain_ones_round_away(tiny_model):
    """Adam's first step moves each master by the rate, which is far less than most weights' rounding interval."""
    followed = []
    for flags in "", "--dither-master-weights":
        trainer, _ = make_trainer(tiny_model, f"--no-offload-train --bf16 --lr 2e-6 --weight-decay 0 {flags}")
        before, old = weights(trainer), torch.cat(masters(trainer))
        assert torch.equal(old, before) != bool(flags)
        assert ((old - before).abs() <= (old.bfloat16().float() - old).abs()).all()
        step_with(trainer, 0)
        step = torch.cat(masters(trainer)) - old
        followed.append(float((weights(trainer) - before) @ step / step.square().sum()))
    assert followed[0] < 0.2
    assert followed[1] == pytest.approx(1, abs=0.15)


def test_dither_leaves_zeros_alone(tiny_model):
    trainer, _ = make_trainer(tiny_model, "--no-offload-train --bf16 --lora-rank 4 --dither-master-weights")
    is_zero = weights(trainer) == 0
    assert is_zero.any() and not torch.cat(masters(trainer))[is_zero].any()


def test_dither_is_the_same_however_a_weight_is_cut(tiny_model, monkeypatch):
    flags = "--no-offload-train --bf16 --dither-master-weights"
    whole = torch.cat(masters(make_trainer(tiny_model, flags)[0]))
    monkeypatch.setattr(optimizer, "_CPU_PIECE", 1000)
    assert torch.equal(torch.cat(masters(make_trainer(tiny_model, flags)[0])), whole)


def test_bfloat16_moments_take_less_and_step_nearly_the_same(tiny_model):
    small = "--use-precision-aware-optimizer --exp-avg-dtype bf16 --exp-avg-sq-dtype bf16"
    trainers = [make_trainer(tiny_model, f"--no-offload-train --bf16 {flags}")[0] for flags in ("", small)]
    before = torch.cat(masters(trainers[0]))
    for trainer in trainers:
        for seed in range(3):
            step_with(trainer, seed)
    exact, rounded = (torch.cat(masters(trainer)) - before for trainer in trainers)
    assert 0 < (exact - rounded).norm() < 0.01 * exact.norm()
    assert [trainer.actor.optimizer.adam.adam_state.nbytes for trainer in trainers] == pytest.approx(
        [10 * len(before), 6 * len(before)], rel=0.05
    )


@pytest.mark.parametrize(
    ("flags", "rates"),
    [
        ("--lr-warmup-iters 2", [0, 5e-4, 1e-3, 7.5e-4, 5e-4, 2.5e-4]),
        ("--lr-decay-iters 4 --lr-warmup-fraction 0.5 --min-lr 2e-4", [0, 5e-4, 1e-3, 6e-4, 2e-4, 2e-4]),
    ],
)
def test_the_schedule_warms_up_and_decays(flags, rates, tiny_model):
    trainer, config = make_trainer(tiny_model, f"--lr-decay-style linear --num-steps-per-rollout 2 {flags}")
    steps = [step for index in range(3) for step in trainer.train(index, shard_of(make_samples(index), config))[:-1]]
    assert [step["train/lr-pg_0"] for step in steps] == pytest.approx(rates)


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [
        ("reward", float("inf"), "no step was taken"),
        ("multimodal_train_inputs", {"pixels": torch.ones(2)}, "reads only text"),
        ("tokens", [500] * 30, "has the token 500"),
    ],
)
def test_an_unusable_sample_changes_no_weight(field, value, cause, tiny_model):
    trainer, config = make_trainer(tiny_model)
    before, samples = trainer.actor.policy.flats[0].param_data.clone(), make_samples(0)
    setattr(samples[0], field, value)
    with pytest.raises(RunError, match=cause):
        trainer.train(0, shard_of(samples, config))
    assert torch.equal(trainer.actor.policy.flats[0].param_data, before)
