"""MTP layers: their loss against the formula written out, their checkpoints, and their use as an engine's draft."""

import copy
import json
import re
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy, rms_norm

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.commands import plan as plan_command
from slime.core.errors import UsageError
from slime.engines.embedded.kv_cache import KvCache, PromptPass
from slime.engines.embedded.policy import Policy
from slime.engines.spec import EngineSpec, Speculation
from slime.memory.draft_watch import DraftWatch
from slime.memory.sizes import trainer_size
from slime.memory.snapshot import DraftAudit, Snapshot
from slime.models import load_spec
from slime.speculative.mtp import MTPDraft
from slime.weight_sync.source import WeightSource
from tests.engines.harness import is_greedy, load_model, needs_sglang, started
from tests.models.test_conversion import tensors_in
from tests.training.harness import (
    PlainTrainer,
    assembled,
    gradients_of,
    hf_named,
    make_samples,
    make_trainer,
    shard_of,
    weights_of,
)
from tests.training.ranks import CP2, EP2, PP2, TP2, on_trainers
from tests.training.syncing import separate

TRAIN = "--enable-mtp-training --mtp-loss-scaling-factor 0.3"
EAGLE = "--sglang-speculative-algorithm EAGLE --rollout-engine embedded"
# The modules in the files: the layer, the norms of the embedding and the hidden state, the projection, the last norm.
MODULES = {
    "mimo": [
        f"model.mtp_layers.0.{name}"
        for name in ("", "token_layernorm.", "hidden_layernorm.", "input_proj.", "final_layernorm.")
    ],
    "deepseek_v3": [f"model.layers.2.{name}" for name in ("", "enorm.", "hnorm.", "eh_proj.", "shared_head.norm.")],
    "qwen3_next": ["mtp.layers.0.", "mtp.pre_fc_norm_embedding.", "mtp.pre_fc_norm_hidden.", "mtp.fc.", "mtp.norm."],
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mtp")
    for name in MODULES:
        options = {"mtp_num_hidden_layers": 1} if name == "qwen3_next" else {}
        make_random_checkpoint(f"tiny-{name}", folder / name, num_hidden_layers=2, tie_word_embeddings=False, **options)
    return {name: folder / name for name in MODULES}


class PlainMTP:
    """A copy of transformers' last layer with the MTP layer's weights, and the rest in plain torch."""

    def __init__(self, folder, family):
        self.model, self.family = load_model(folder, attn_implementation="eager"), family
        self.layer, (self.prefix, *others) = copy.deepcopy(self.model.model.layers[-1]), MODULES[family]
        stored = tensors_in(folder)
        for name, view in self._by_name(self.layer.state_dict()).items():
            view.copy_(stored[name])
        self.layer.requires_grad_()
        self.own = {f"{name}weight": stored[f"{name}weight"].float().requires_grad_() for name in others}

    def logits(self, tokens):
        """Return, at each position t but the last, the logits of token t + 2."""
        body, (embedding_norm, hidden_norm, projection, final_norm) = self.model.model, self.own.values()

        def norm(inputs, weight):
            return rms_norm(inputs, [64], weight + (self.family == "qwen3_next"), 1e-6)

        hidden = norm(body(tokens[None, :-1]).last_hidden_state, hidden_norm)
        embedded = norm(body.embed_tokens(tokens[None, 1:]), embedding_norm)
        inputs = torch.cat([hidden, embedded] if self.family == "mimo" else [embedded, hidden], 2) @ projection.T
        count = len(tokens) - 1
        mask, positions = torch.full((count, count), -torch.inf).triu(1), torch.arange(count)[None]
        outputs = self.layer(
            inputs, attention_mask=mask[None, None], position_embeddings=body.rotary_emb(inputs, positions)
        )
        return self.model.lm_head(norm(outputs[0], final_norm))

    def loss(self, samples):
        losses = []
        for sample in samples:
            tokens = torch.tensor(sample.tokens)
            mask = torch.tensor([0] * (len(tokens) - sample.response_length) + sample.loss_mask)
            losses.append(cross_entropy(self.logits(tokens)[:-1], tokens[2:], reduction="none")[mask[2:] == 1])
        return torch.cat(losses).mean()

    def gradients(self):
        of_layer = self._by_name({name: weight.grad for name, weight in self.layer.named_parameters()})
        return of_layer | {name: weight.grad for name, weight in self.own.items()}

    def _by_name(self, tensors):
        return hf_named({self.prefix + name: tensor for name, tensor in tensors.items()})


def mtp_of(trainer):
    return assembled({part: view for shard in trainer.draft_shards() for part, view in shard.views.items()})


def trained(model, flags, rollout_id=0):
    trainer, config = make_trainer(model, flags)
    step, _ = trainer.train(rollout_id, shard_of(make_samples(rollout_id), config))
    planned = trainer_size(config, load_spec(model), trainer.actor.shard).length
    assert 0.95 < sum(flat.numel for flat in trainer.actor.policy.flats) / planned <= 1
    return trainer, step


@pytest.mark.parametrize("family", MODULES)
def test_the_loss_follows_its_formula_and_leaves_the_policy_alone(family, models):
    flags = "--clip-grad 0 --no-offload-train --use-kl-loss --kl-loss-coef 0.1 --kl-loss-type k3"
    trainer, step = trained(models[family], f"{TRAIN} {flags}")
    plain, policy = (
        PlainMTP(models[family], family),
        PlainTrainer(models[family], make_trainer(models[family], flags)[1]),
    )
    found = gradients_of(trainer)
    (0.3 * (loss := plain.loss(make_samples(0)))).backward()
    policy.train(make_samples(0))
    assert step["train/mtp_loss"] == step["train/mtp_1_loss"] == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(found, policy.gradients | plain.gradients(), atol=1e-5, rtol=0)


def in_layouts(model, *layouts):
    found = []
    for flags in layouts:
        trainer, step = trained(model, f"{TRAIN} {flags}")
        found.append((weights_of(trainer) | mtp_of(trainer), step["train/mtp_loss"]))
        WeightSource(trainer.draft_shards(), 20_000).sums()  # also on a stage that holds none of it
    return found


@pytest.mark.slow
@pytest.mark.parametrize("family", ["mimo", "deepseek_v3"])
def test_each_layout_trains_it_as_one_rank_does(family, models):
    layouts = [TP2, PP2, f"{CP2} --recompute-granularity full", EP2 if family == "deepseek_v3" else "--balance-data"]
    found = on_trainers(2, in_layouts, models[family], *layouts)
    torch.testing.assert_close(found, in_layouts(models[family], "") * 4, atol=1e-5, rtol=0)


@pytest.mark.parametrize("flags", ["", TRAIN])
def test_the_export_is_whole_and_a_run_resumes_exactly(flags, models, tmp_path):
    model, saving = models["deepseek_v3"], f"--save {tmp_path}/saved --save-hf {tmp_path}/hf{{rollout_id}}"
    trainer, _ = trained(model, f"{flags} {saving}")
    trainer.save(0)
    original, exported = tensors_in(model), tensors_in(tmp_path / "hf0")
    expected = original | weights_of(trainer) | (mtp_of(trainer) if flags else {})
    torch.testing.assert_close(exported, expected, atol=0, rtol=0, check_dtype=False)
    name = "model.layers.2.eh_proj.weight"
    assert torch.equal(exported[name], original[name].float()) == (not flags)
    if not flags:
        with pytest.raises(UsageError, match="no optimizer state for an MTP layer"):
            make_trainer(model, f"{TRAIN} --load {tmp_path}/saved")
        return
    trainer.train(1, shard_of(make_samples(1), trainer._config))
    expected = mtp_of(trainer)
    torch.testing.assert_close(
        mtp_of(trained(model, f"{TRAIN} --load {tmp_path}/saved", 1)[0]), expected, atol=0, rtol=0
    )
    with pytest.raises(UsageError, match="holds a trained MTP layer"):
        make_trainer(model, f"--load {tmp_path}/saved")


def test_a_trained_layer_is_exported_with_the_embedding_and_the_head_that_it_has_learnt_with(models, tmp_path):
    model = shutil.copytree(models["deepseek_v3"], tmp_path / "model")
    tensors, copies = (
        tensors_in(model),
        ["model.layers.2.embed_tokens.weight", "model.layers.2.shared_head.head.weight"],
    )
    save_file(
        tensors | {name: tensors["model.embed_tokens.weight"].clone() for name in copies}, model / "model.safetensors"
    )
    trained(model, f"{TRAIN} --save {tmp_path}/saved --save-hf {tmp_path}/hf")[0].save(0)
    exported = tensors_in(tmp_path / "hf")
    embedding = exported["model.embed_tokens.weight"]
    assert not torch.equal(embedding, tensors["model.embed_tokens.weight"].float())
    expected = [embedding, exported.get("lm_head.weight", embedding)]
    torch.testing.assert_close([exported[name] for name in copies], expected, atol=0, rtol=0)


@pytest.mark.parametrize("family", MODULES)
def test_the_embedded_draft_computes_the_formula(family, models):
    policy, tokens = Policy(models[family], torch.float32, 20), torch.arange(5, 25)
    draft, plain = MTPDraft(models[family], policy.spec, torch.float32, 20), PlainMTP(models[family], family)
    draft.borrow(policy.decoder.embed_tokens, policy.lm_head, policy.decoder.norm)
    step = PromptPass(KvCache([draft.block], 19, torch.float32), [torch.arange(19)])
    hidden = plain.model.model(tokens[None, :-1]).last_hidden_state[0]
    states = draft.follow(tokens[1:], hidden, step.positions, lambda *heads: step.attend(0, *heads))
    torch.testing.assert_close(policy.lm_head(states), plain.logits(tokens), atol=1e-5, rtol=0)


def test_an_engine_drafts_with_it_and_the_guard_lets_only_its_own_sync_change_it(models, tmp_path):
    model, watch = models["deepseek_v3"], DraftWatch(learns=True)
    trainer, _ = trained(model, f"{TRAIN} {EAGLE}")
    with started(EngineSpec("embedded", model, speculation=Speculation(model, is_mtp=True)), tmp_path) as server:
        reply = server.generate(temperature=0, max_new_tokens=12)
        assert is_greedy(load_model(model), reply) and reply["meta_info"]["spec_verify_ct"] > 0

        def violations(phase):
            return watch.check(Snapshot(0, phase, {}, {}, {"engine": DraftAudit(**server.client.audit_draft())}))

        assert not violations("start")
        send = separate(WeightSource(trainer.draft_shards(), 20_000), [server.process.address], role="draft")
        send(1)
        assert not violations("sync_draft")
        trainer.train(1, shard_of(make_samples(1), trainer._config))
        send(2)
        assert "changed in sync" in violations("sync")[0].message


@pytest.mark.slow
@needs_sglang
@pytest.mark.parametrize(
    ("family", "draft_class"),
    [("mimo", "MiMoMTP"), ("deepseek_v3", "DeepseekV3ForCausalLMNextN"), ("glm4_moe", "Glm4MoeForCausalLMNextN")],
)
def test_a_sync_leaves_sglangs_draft_as_its_own_load_would(family, draft_class, tmp_path):
    """SGLang speculates only on a GPU. Here it holds the draft's class as its model, and generates nothing."""
    for seed in 0, 1:
        options = {"architectures": [draft_class], "num_hidden_layers": 2, "tie_word_embeddings": False}
        if family == "glm4_moe":  # as in the releases: SGLang's draft loads only one
            options["n_shared_experts"] = 1
        make_random_checkpoint(f"tiny-{family}", tmp_path / str(seed), seed=seed, **options)
    with started(EngineSpec("sglang", tmp_path / "1"), tmp_path) as server:
        audits = server.client.ask_ranks("audit", [{"borrowed": []}], role="draft")
        for seed in 0, 1:
            source = WeightSource(make_trainer(tmp_path / str(seed), TRAIN)[0].draft_shards(), 20_000)
            separate(source, [server.process.address], role="draft")(seed)
            audits += server.client.ask_ranks("audit", [{"borrowed": []}], role="draft")
    loaded, other, restored = (audit["fingerprints"] for audit in audits)
    assert restored == loaded
    kept = [name for name in loaded if other[name] == loaded[name]]
    assert all(re.search(r"embed_tokens|head\.weight|cos_sin_cache", name) for name in kept), kept


def test_the_plan_counts_it_in_the_trainer_and_the_engine(shared, tmp_path, capsys):
    def owners(flags):
        words = f"--hf-checkpoint {tmp_path} --colocate --rollout-batch-size 2 --rollout-max-response-len 8"
        plan_command.main(f"{words} --max-gpu-memory-gib 400 --json {flags}".split())
        phases = json.loads(capsys.readouterr().out)["phases"]
        return {name: size for phase in phases for name, size in phase["owners"]["card"].items()}

    shutil.copy(shared / "data/configs/MiMo-7B-Base.json", tmp_path / "config.json")
    plain, both = owners(""), owners(f"{TRAIN} --sglang-speculative-algorithm EAGLE")
    layer, embedding = 4096 * (2 * 4096 + 2 * 4096 + 2 * 1024 + 3 * 11008), 151680 * 4096
    assert both["trainer: gradients"] - plain["trainer: gradients"] == pytest.approx(4 * layer / 2**30, abs=0.02)
    assert both["engine: draft"] == pytest.approx(2 * (layer + 2 * embedding) / 2**30, abs=0.01)


def test_what_cannot_work_is_refused_by_name(models, tiny_model, tmp_path):
    lacking = shutil.copytree(models["mimo"], tmp_path / "lacking", ignore=shutil.ignore_patterns("model*"))
    save_file(
        {n: item for n, item in tensors_in(models["mimo"]).items() if "mtp" not in n}, lacking / "model.safetensors"
    )
    for model, flags, cause in [
        (tiny_model, TRAIN, "needs a model with an MTP layer"),
        (tiny_model, EAGLE, "needs a model with an MTP layer"),
        (models["mimo"], "--mtp-num-layers 2", "the flags say 2, config.json says 1"),
        (models["mimo"], "--mtp-loss-scaling-factor 1", "needs --enable-mtp-training"),
        (models["mimo"], f"{EAGLE} --train-draft", "Use EAGLE3"),
        (lacking, TRAIN, "mtp_layers.0.* lacks it"),
        (lacking, EAGLE, "mtp_layers.0.* lacks it"),
    ]:
        with pytest.raises(UsageError, match=cause):
            make_trainer(model, flags)
