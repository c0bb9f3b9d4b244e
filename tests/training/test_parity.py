"""The trainer against transformers with torch's AdamW, in float32."""

from unittest import mock

import pytest
import torch

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.config.families import families
from slime.data.packing import Sequences, pack
from slime.layers.kernels import attention as attention_kernels
from slime.layers.kernels.tiled_attention import cut_into_blocks
from slime.memory.sizes import Placement
from slime.trainer.model import PolicyModel
from tests.training.harness import PlainTrainer, gradients_of, make_samples, make_trainer, train_both

KL = "--use-kl-loss --kl-loss-type k3 --kl-loss-coef 0.3"
RECOMPUTE = "--recompute-granularity full --recompute-method"
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}
# A line for each family, with what its config.json needs beyond that of the tiny preset.
FAMILIES = {
    "llama": {"rope_scaling": LLAMA3_ROPE},
    "qwen2": {},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32, "norm_topk_prob": False},
}


def test_each_family_has_its_line():
    assert FAMILIES.keys() == families().keys()


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", FAMILIES)
def test_log_probs_gradients_and_weights_match(family, tied, tmp_path):
    settings = {"model_type": family, "tie_word_embeddings": tied, "num_hidden_layers": 2} | FAMILIES[family]
    make_random_checkpoint("tiny", tmp_path, **settings)
    trainer, config = make_trainer(tmp_path, f"{KL} --no-offload-train --clip-grad 0")
    plain = PlainTrainer(tmp_path, config)

    samples = make_samples(0)
    sequences = Sequences(
        [torch.tensor(sample.tokens) for sample in samples],
        [torch.tensor(sample.loss_mask) for sample in samples],
        [sample.group_index for sample in samples],
    )
    row = pack(sequences, range(len(samples)))
    assert row.key_rows is not None  # prompts are shared
    with torch.no_grad():
        expected = [plain.log_probs(sample) for sample in samples]
        for found, column in zip(trainer.actor.model(row), zip(*expected, strict=True), strict=True):
            torch.testing.assert_close(found, torch.cat(column) * torch.cat(sequences.loss_masks), atol=1e-5, rtol=0)

    train_both(trainer, plain, range(3))
    torch.testing.assert_close(gradients_of(trainer), plain.gradients, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--entropy-coef 0.05 --log-probs-chunk-size 7",
        "--calculate-per-token-loss --max-tokens-per-gpu 1",
        f"{RECOMPUTE} uniform --recompute-num-layers 1 {KL}",
        f"{RECOMPUTE} block --recompute-num-layers 3 --max-tokens-per-gpu 1000",
    ],
)
def test_options_give_the_plain_result(flags, tiny_model):
    trainer, config = make_trainer(tiny_model, flags)
    steps = train_both(trainer, PlainTrainer(tiny_model, config), range(2))
    assert steps[0]["train/grad_norm"] > config.optimizer.clip_grad


def test_rows_in_blocks_give_the_plain_result(tiny_model, monkeypatch):
    monkeypatch.setattr(PolicyModel, "_blocks", lambda _, row: cut_into_blocks(row.query_lengths, row.key_lengths))
    trainer, config = make_trainer(tiny_model, KL)
    with mock.patch.object(attention_kernels, "dense_attention", wraps=attention_kernels.dense_attention) as dense:
        train_both(trainer, PlainTrainer(tiny_model, config), range(1))
    assert dense.called


def test_later_steps_of_a_round_are_clipped_against_the_old_policy(tiny_model):
    trainer, config = make_trainer(tiny_model, "--num-steps-per-rollout 3")
    first, *later = train_both(trainer, PlainTrainer(tiny_model, config), range(1))
    assert first["train/pg_clipfrac"] == first["train/ppo_kl"] == 0
    assert all(step["train/pg_clipfrac"] > 0 for step in later)


def test_state_on_the_host_gives_the_plain_result(tiny_model):
    trainer, config = make_trainer(tiny_model, KL, Placement(True, True, True, recomputed_layers=3))
    train_both(trainer, PlainTrainer(tiny_model, config), range(3))
    assert trainer.actor.model.config.recompute_num_layers == 3
    trainer.sleep()
    assert trainer.movable_bytes == 0
