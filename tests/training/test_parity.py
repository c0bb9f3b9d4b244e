"""The rank against transformers with torch's AdamW, in float32."""

from unittest import mock

import pytest
import torch

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.data.packing import Sequences, pack
from slime.engines.embedded.kv_cache import KvCache, PromptPass
from slime.engines.embedded.policy import Policy
from slime.layers.kernels import attention as attention_kernels
from slime.layers.kernels.plain import Kernels
from slime.layers.kernels.tiled_attention import cut_into_tiles
from slime.layers.megatron.attention import CoreAttention
from slime.memory.sizes import Placement
from slime.models import model_families
from tests.training.harness import PlainTrainer, gradients_of, make_samples, make_trainer, train_both

KL = "--use-kl-loss --kl-loss-type k3 --kl-loss-coef 0.3"
RECOMPUTE = "--recompute-granularity full --recompute-method"


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", model_families())
def test_log_probs_gradients_and_weights_match(family, tied, tmp_path):
    make_random_checkpoint(f"tiny-{family}", tmp_path, tie_word_embeddings=tied, num_hidden_layers=2)
    trainer, config = make_trainer(tmp_path, f"{KL} --no-offload-train --clip-grad 0")
    plain = PlainTrainer(tmp_path, config)

    samples = make_samples(0)
    sequences = Sequences(
        [torch.tensor(sample.tokens) for sample in samples],
        [torch.tensor(sample.loss_mask) for sample in samples],
        [sample.group_index for sample in samples],
    )
    packed = pack(sequences, range(len(samples)))
    assert packed.key_rows is not None  # prompts are shared
    with torch.no_grad():
        expected = [plain.log_probs(sample) for sample in samples]
        for found, column in zip(trainer.actor.model(packed), zip(*expected, strict=True), strict=True):
            torch.testing.assert_close(found, torch.cat(column) * torch.cat(sequences.loss_masks), atol=1e-5, rtol=0)

    train_both(trainer, plain, range(3))
    torch.testing.assert_close(gradients_of(trainer), plain.gradients, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        ("glm4", {"beta_fast": 4, "beta_slow": 2, "mscale": 0.7, "mscale_all_dim": 1.2}),  # on half of each head
        ("qwen2", {"beta_fast": 1, "beta_slow": 1, "original_max_position_embeddings": 6}),  # a ramp of no width
    ],
)
def test_yarn_matches_in_the_trainer_and_the_engine(family, options, tmp_path):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256} | options
    make_random_checkpoint(f"tiny-{family}", tmp_path, rope_scaling=yarn, num_hidden_layers=2)
    trainer, config = make_trainer(tmp_path)
    plain, policy, tokens = PlainTrainer(tmp_path, config), Policy(tmp_path, torch.float32, 30), torch.arange(30)
    hidden, *_ = policy(tokens, PromptPass(KvCache(policy.spec.layers, 30, torch.float32), [tokens]), ())
    torch.testing.assert_close(policy.logits(hidden), plain.model(tokens[None]).logits[0], atol=1e-5, rtol=0)
    train_both(trainer, plain, range(1))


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


def test_tiled_attention_gives_the_plain_result(tiny_model, monkeypatch):
    monkeypatch.setattr(
        CoreAttention, "_tiles", lambda _, packed: cut_into_tiles(packed.query_lengths, packed.key_lengths)
    )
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


def test_a_plugins_hook_on_a_layers_norm_is_called(tiny_model):
    trainer, config = make_trainer(tiny_model)
    norm, calls = trainer.actor.model.decoder.layers[0].pre_mlp_layernorm, []
    norm.register_forward_hook(lambda *_: calls.append(1))
    train_both(trainer, PlainTrainer(tiny_model, config), range(1))
    assert calls


def test_kept_logits_are_not_computed_again(tiny_model):
    again = {}
    for keeps in False, True:
        trainer, config = make_trainer(tiny_model, "--log-probs-chunk-size 5", Placement(keeps_logits=keeps))
        with mock.patch.object(
            Kernels, "softmax_gradient", autospec=True, side_effect=Kernels.softmax_gradient
        ) as calls:
            train_both(trainer, PlainTrainer(tiny_model, config), range(1))
        again[keeps] = {call.args[-1] is None for call in calls.call_args_list}
    assert again == {False: {False, True}, True: {False}}
