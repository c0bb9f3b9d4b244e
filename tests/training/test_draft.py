"""Training the draft, against a plain Eagle3 of transformers' parts and against the embedded engine's own."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

from slime.core.errors import UsageError
from slime.engines.embedded.kv_cache import KvCache, PromptPass
from slime.engines.embedded.policy import Policy
from slime.engines.embedded.speculator import Speculator
from slime.memory.sizes import Placement
from slime.models import load_spec
from slime.models.eagle3 import draft_weight_name
from slime.speculative.eagle3 import Eagle3Draft
from slime.speculative.training import add_gradients, unrolled
from slime.trainer.draft_learner import capture_draft_batches
from slime.trainer.shard import open_shard
from slime.trainer.steps import plan_steps
from tests.engines.drafts import PlainDraft
from tests.engines.harness import load_model
from tests.training.harness import gradients_of, make_samples, make_trainer, shard_of, untimed, weights_of
from tests.training.ranks import CP2, EP2, PP2, TP2, on_trainers

DEPTH, TEMPERATURE = 3, 0.7
ONE_ROW = "--max-tokens-per-gpu 1000"


def named(draft):
    return f"--train-draft --sglang-speculative-draft-model-path {draft}"


def state_of(trainer):
    moments = trainer.draft.optimizer.adam.adam_state.flat
    return {name: tensor.detach().clone() for name, tensor in (trainer.draft.model.weights | moments).items()}


@pytest.fixture(scope="module")
def draft_batch(tiny_model, tiny_draft):
    """A draft batch with shared prompts, the sample and position of each chain's start, the model and the draft."""
    trainer, config = make_trainer(tiny_model, f"{named(tiny_draft)} {ONE_ROW}")
    samples, model, spec = make_samples(0), trainer.actor.model, load_spec(tiny_model)
    shard = shard_of(samples, config)
    [[packed]] = (step.micro_batches for step in plan_steps(open_shard(shard, config, spec), config, spec))
    with capture_draft_batches(model, trainer.draft.model.aux_layers, [packed]) as draft_batches, torch.no_grad():
        model(packed)
    places = [
        (sample, len(sample.tokens) - sample.response_length - 1 + offset)
        for sample in (samples[shard["partition"][index]] for index in packed.samples)
        for offset in range(sample.response_length)
        if sample.loss_mask[offset]
    ]
    assert packed.key_rows is not None
    return draft_batches[0], [place for place in places if place[1] > 0], model, trainer.draft.model


def labelled(sample, position):
    """The depths of the chain from there whose next token is trained."""
    first = position + 1 - (len(sample.tokens) - sample.response_length)
    return [ahead for ahead, mask in enumerate(sample.loss_mask[first : first + DEPTH]) if mask]


@torch.no_grad()
def test_logits_are_those_of_the_engine(draft_batch, tiny_model, tiny_draft):
    draft_batch, places, model, draft = draft_batch
    chains = list(
        unrolled(draft, draft_batch, model.embeddings(draft_batch.tokens), draft_batch.start_positions, DEPTH)
    )
    policy = Policy(tiny_model, torch.float32, 64)
    served = Eagle3Draft(tiny_draft, policy.spec, torch.float32, 64)
    served.borrow(policy.model.embed_tokens, policy.lm_head)
    speculator, table = Speculator(served, DEPTH, 64), torch.arange(64)
    assert len(places) == len(draft_batch.start_positions) > 40
    for index, (sample, position) in enumerate(places):
        tokens, step = (
            torch.tensor(sample.tokens),
            PromptPass(KvCache(policy.spec.layers, 64, torch.float32), [table[:position]]),
        )
        _, features, _ = policy(tokens[:position], step, served.aux_layers)
        speculator.read_prompt(sample.tokens[:position], features, table[:position])
        state = speculator.follow(tokens[None, position : position + 1], features[-1:], [table], [position])[0]
        assert [ahead for ahead, chain in enumerate(chains) if chain[1][index]] == labelled(sample, position)
        for ahead in range(max(labelled(sample, position)) + 1):
            if ahead:
                state = speculator._advance(tokens[None, position + ahead, None], state, [table], [position + ahead])
            expected = served.lm_head(served.norm(state))[0]
            torch.testing.assert_close(draft.lm_head(chains[ahead][2])[index], expected, atol=1e-4, rtol=0)


def test_loss_and_gradients_are_those_of_a_plain_loop(draft_batch, tiny_model, tiny_draft):
    draft_batch, places, model, draft = draft_batch
    head, embeddings = draft.rows_of(model.whole_head()), model.embeddings(draft_batch.tokens)
    loss, _, count = add_gradients(
        draft, draft_batch, embeddings, head, draft_batch.start_positions, DEPTH, TEMPERATURE
    )

    target, stored = load_model(tiny_model), load_file(tiny_draft / "model.safetensors")
    plain, expected = PlainDraft(tiny_draft, target), 0
    plain.load_state_dict({name: tensor for name, tensor in stored.items() if name != "t2d"})
    for sample, position in places:
        tokens = torch.tensor([sample.tokens])
        wanted = (target(tokens).logits[0][:, stored["t2d"]] / TEMPERATURE).log_softmax(-1)
        states = plain.fc(plain.features(tokens))[:, :position]
        for ahead in range(max(labelled(sample, position)) + 1):
            states = torch.cat([states, plain(tokens[:, 1 : position + ahead + 1], states)[:, -1:]], 1)
            found, goal = plain.lm_head(plain.norm(states[0, -1])).log_softmax(-1), wanted[position + ahead]
            expected += (ahead in labelled(sample, position)) * 0.8**ahead / 2.44 * (goal.exp() * (goal - found)).sum()
    expected.backward()
    assert (loss, count) == (pytest.approx(expected.item(), rel=1e-5), len(places))
    for name, weight in plain.named_parameters():
        torch.testing.assert_close(draft.weights[draft_weight_name(name)].grad, weight.grad, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("flags", ["", "--recompute-granularity full --num-steps-per-rollout 2 --bf16"])
def test_the_policy_trains_as_without_a_draft_and_the_draft_learns(flags, tiny_model):
    results = []
    for draft in "", "--train-draft --draft-train-interval 2":
        trainer, config = make_trainer(tiny_model, f"--no-offload-train --lr 1e-4 {flags} {draft}", rounds=5)
        samples = make_samples(0)
        samples[1].reward = 1.0  # a sample without a gradient would stay for the draft, and change the order of sums
        records = [trainer.train(index, shard_of(samples, config))[-2] for index in range(5)]
        results.append((gradients_of(trainer), weights_of(trainer)))
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert ["train/draft_loss" in record for record in records] == [True, False, True, False, True]
    assert records[4]["train/draft_loss"] < 0.9 * records[0]["train/draft_loss"]


def test_a_draft_whose_state_is_on_the_host_learns_the_same(tiny_model, monkeypatch):
    states = []
    for placement in Placement(), Placement(optimizer_on_host=True):
        trainer, config = make_trainer(tiny_model, "--train-draft --draft-steps 2", placement)
        monkeypatch.setattr(trainer.draft.optimizer.adam.adam_state, "_streamed", None)  # it comes once, not by steps
        for rollout_id in range(2):
            trainer.train(rollout_id, shard_of(make_samples(rollout_id), config))
        states.append(state_of(trainer))
    assert states[1]["exp_avg"].any()
    torch.testing.assert_close(*states, atol=0, rtol=0)


def test_samples_without_an_advantage_stay_for_the_draft(tiny_model):
    samples = make_samples(0)
    for sample in samples:
        sample.reward = 0.0
    trainer, config = make_trainer(tiny_model, "--train-draft --no-offload-train")
    trainer.train(0, shard_of(samples, config))
    assert trainer.draft.optimizer.adam.steps == config.draft.draft_steps
    assert not any(gradient.any() for gradient in gradients_of(trainer).values())
    spec = load_spec(tiny_model)
    data = open_shard(shard_of(samples, config), config, spec)
    [step] = plan_steps(data, config.updated(draft_steps=1, draft_batch_tokens=20), spec, for_draft=True)
    assert 20 <= sum(packed.response_tokens for packed in step.micro_batches) < 20 + 13


def test_small_micro_batches_teach_as_much_as_one_large_one(tiny_model):
    results = []
    for tokens in 1, 1000:
        trainer, config = make_trainer(tiny_model, f"--train-draft --draft-steps 1 --max-tokens-per-gpu {tokens}")
        trainer.train(0, shard_of(make_samples(0), config))
        results.append(state_of(trainer)["exp_avg"])
    assert (results[0] - results[1]).norm() < 1e-3 * results[1].norm()


@pytest.mark.parametrize("flags", ["", "--bf16 --optimizer-cpu-offload --draft-vocab-size 300"])
def test_a_resumed_draft_goes_on_as_if_the_run_had(flags, tiny_model, tmp_path):
    flags += f" --train-draft --load {tmp_path}/saved --save {tmp_path}/saved --save-hf {tmp_path}/hf"
    trainer, config = make_trainer(tiny_model, flags)
    trainer.train(0, shard_of(make_samples(0), config))
    trainer.save(0)
    saved = state_of(trainer)
    expected = untimed(trainer.train(1, shard_of(make_samples(1), config))), state_of(trainer)
    trainer, config = make_trainer(tiny_model, flags)
    torch.testing.assert_close(state_of(trainer), saved, atol=0, rtol=0)
    found = untimed(trainer.train(1, shard_of(make_samples(1), config))), state_of(trainer)
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    exported = Eagle3Draft(tmp_path / "hf/draft", load_spec(tiny_model), saved["fc.weight"].dtype, 8)
    assert all(torch.equal(weight, saved[name]) for name, weight in exported.weights.items())
    with pytest.raises(UsageError, match="--draft-vocab-size cannot change that"):
        make_trainer(tiny_model, f"{flags} --draft-vocab-size 100")


def one_step(model, flags, folder):
    trainer, config = make_trainer(model, f"--train-draft --draft-steps 1 {ONE_ROW} {flags} --save {folder}")
    metrics = trainer.train(0, shard_of(make_samples(0), config))[0]
    trainer.save(0)
    copies = [None] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(
        copies, {name: weight.data for name, weight in trainer.draft.model.weights.items()}
    )
    torch.testing.assert_close(copies[0], copies[-1], atol=0, rtol=0)
    return metrics["train/draft_loss"]


@pytest.mark.parametrize(
    ("preset", "layout"),
    [
        ("tiny", "--balance-data"),
        ("tiny", f"{TP2} --sequence-parallel --draft-vocab-size 300"),
        pytest.param("tiny", TP2, marks=pytest.mark.slow),
        pytest.param("tiny-moe", EP2, marks=pytest.mark.slow),
    ],
)
def test_two_ranks_give_the_gradient_of_one(preset, layout, presets, tmp_path):
    """The first moment after one step is the gradient. One process reads it from each checkpoint."""
    model, vocabulary = presets[preset], "--draft-vocab-size 300" * ("vocab" in layout)
    loss = on_trainers(2, one_step, model, layout, tmp_path / "two")
    assert loss == pytest.approx(one_step(model, vocabulary, tmp_path / "one"), rel=1e-4)
    one, two = (state_of(make_trainer(model, f"--train-draft --load {tmp_path / name}")[0]) for name in ("one", "two"))
    assert (two["exp_avg"] - one["exp_avg"]).norm() < 1e-3 * one["exp_avg"].norm()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{PP2} --actor-num-gpus-per-node 2", "does not work with --pipeline-model-parallel-size"),
        (f"{CP2} --actor-num-gpus-per-node 2", "does not work with --context-parallel-size"),
        ("--debug-rollout-only", "needs trainers"),
        ("--draft-vocab-size 500", "must be below the model's 500"),
        ("--draft-vocab-size 9 --sglang-speculative-draft-model-path DRAFT", "is for a new draft"),
        ("--sglang-speculative-draft-model-path DRAFT", "has fc_norm, which --train-draft does not support"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, cause, tiny_model, tiny_draft, tmp_path):
    config = shutil.copytree(tiny_draft, tmp_path / "draft") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"fc_norm": True}))
    with pytest.raises(UsageError, match=cause):
        make_trainer(tiny_model, f"--train-draft {flags.replace('DRAFT', str(config.parent))}")
