"""LoRA against PEFT on transformers, in every layout, and through checkpoints, exports and syncs."""

import functools
import json
import shutil

import peft
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

from slime.checkpoint.export_folder import remove_export
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.checkpoint.sources import find_sources
from slime.checkpoint.torch_dist_index import TorchDistIndex
from slime.config import parse_config
from slime.core.errors import UsageError
from slime.layers.kernels.lora import lora_linear, merge_into
from slime.memory.fingerprint import word_sums
from slime.memory.sizes import Placement, trainer_size
from slime.models import model_families
from slime.weight_sync.source import WeightSource
from tests.models.test_conversion import tensors_in, to_hf, to_torch_dist
from tests.training.harness import (
    FLAGS,
    PlainTrainer,
    assembled,
    gradients_of,
    make_samples,
    make_trainer,
    shard_of,
    train_both,
    untimed,
    weights_of,
)
from tests.training.ranks import CP2, EP2, PP2, TP2, on_trainers

LORA = "--lora-rank 4 --lora-alpha 8 --lr 1e-2"
KL = "--use-kl-loss --kl-loss-type k3 --kl-loss-coef 0.3"
ON_HOST = Placement(True, True, True, recomputed_layers=1)
CLOSE, EXACT = {"atol": 1e-5, "rtol": 0}, {"atol": 0, "rtol": 0}


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @functools.cache
    def model_of(family, tied=False, seed=0):
        folder = tmp_path_factory.mktemp(family)
        make_random_checkpoint(f"tiny-{family}", folder, seed=seed, tie_word_embeddings=tied, num_hidden_layers=2)
        return folder

    return model_of


@pytest.fixture(scope="module")
def saved(model_of, tmp_path_factory):
    """Two rounds of LoRA, with a checkpoint and an export after the first. Also the second's metrics and weights."""
    root = tmp_path_factory.mktemp("saved")
    trainer, config = make_trainer(model_of("qwen3"), f"{LORA} {KL} --save {root}/save --save-hf {root}/hf", ON_HOST)
    train(trainer, config, 0)
    first = weights_of(trainer)
    trainer.sleep()
    trainer.save(0)
    return root, first, (train(trainer, config, 1), weights_of(trainer))


def train(trainer, config, rollout_id):
    trainer.sleep()
    trainer.wake(for_training=True)
    return untimed(trainer.train(rollout_id, shard_of(make_samples(rollout_id), config)))


def adapters_of(trainer):
    model = trainer.actor.model
    views = (weight.hf_views(model.tensors[weight].data) for weight in model.adapters.weights)
    return assembled({part: view for own in views for part, view in own.items()})


def sources_of(model, flags):
    return find_sources(parse_config(f"{FLAGS} --hf-checkpoint {model} {flags}".split(), gpu_count=0))


class PeftTrainer(PlainTrainer):
    def __init__(self, folder, config, lora):
        super().__init__(folder, config)
        torch.manual_seed(0)
        self.wrapped = peft.get_peft_model(self.model, lora)
        options, trained = config.optimizer, [item for item in self.model.parameters() if item.requires_grad]
        for parameter in trained:
            parameter.data.normal_(0, 0.05)
        self.adam = torch.optim.AdamW(trained, options.lr, eps=options.adam_eps, weight_decay=options.weight_decay)

    def as_ours(self, tensors):
        return {name.replace(".default", ""): item for name, item in tensors.items() if ".lora_" in name}


@pytest.mark.parametrize(
    ("family", "flags", "options"),
    [
        ("qwen3", "--log-probs-chunk-size 7", {"target_modules": "all-linear"}),
        ("qwen3_5", "", {"target_modules": "all-linear"}),
        ("qwen2", "--entropy-coef 1", {"target_modules": ["q_proj", "v_proj", "up_proj"], "use_rslora": True, "r": 3}),
    ],
)
def test_loss_gradients_and_steps_equal_those_of_peft(family, flags, options, model_of, tmp_path):
    model, flags = model_of(family), f"{KL} {flags} --no-offload-train --clip-grad 0"
    config = parse_config(f"{FLAGS} {flags}".split(), gpu_count=0)
    plain = PeftTrainer(model, config, peft.LoraConfig(**{"r": 4, "lora_alpha": 6} | options))
    plain.wrapped.save_pretrained(tmp_path)
    trainer, config = make_trainer(model, f"{flags} --lora-adapter-path {tmp_path}")
    for rollout_id in range(2):
        [step, _], [expected] = train(trainer, config, rollout_id), plain.train(make_samples(rollout_id))
        torch.testing.assert_close((step["train/loss"], step["train/grad_norm"]), expected, atol=1e-5, rtol=1e-5)
        assert step["train/kl_loss"] > 1e-4
        torch.testing.assert_close(gradients_of(trainer), plain.as_ours(plain.gradients), **CLOSE)
    torch.testing.assert_close(adapters_of(trainer), plain.as_ours(plain.weights()), **CLOSE)


QUICK_FAMILIES = "qwen3_next", "deepseek_v3", "glm4"


@pytest.mark.parametrize(
    "family",
    [name if name in QUICK_FAMILIES else pytest.param(name, marks=pytest.mark.slow) for name in model_families()],
)
def test_each_family_has_the_gradients_of_its_merged_export(family, model_of, tmp_path):
    """By the chain rule from transformers' gradients, since PEFT has no adapter for a single expert."""
    flags = f"{LORA} --no-offload-train --clip-grad 0 --save {tmp_path}/save --save-hf {tmp_path}/hf"
    trainer, config = make_trainer(model_of(family), flags)
    train(trainer, config, 0)
    trainer.save(0)
    exported, factors = tensors_in(tmp_path / "hf"), adapters_of(trainer)
    torch.testing.assert_close({name: exported[name] for name in weights_of(trainer)}, weights_of(trainer), **CLOSE)
    plain = PlainTrainer(tmp_path / "hf", config)
    [step, _], [(loss, _)] = train(trainer, config, 1), plain.train(make_samples(1))
    assert step["train/loss"] == pytest.approx(loss, abs=1e-5)
    expected = {}
    for module in {name.partition(".lora_")[0] for name in factors}:
        a, b, whole = f"{module}.lora_A.weight", f"{module}.lora_B.weight", plain.gradients[f"{module}.weight"]
        expected |= {a: 2 * factors[b].T @ whole, b: 2 * whole @ factors[a].T}
    torch.testing.assert_close(gradients_of(trainer), expected, **CLOSE)
    matrices = {name for name, tensor in plain.gradients.items() if tensor.dim() == 2}
    left_out = {name.split(".")[-2] for name in matrices if name.replace("weight", "lora_A.weight") not in factors}
    assert left_out <= {"embed_tokens", "lm_head", "gate", "shared_expert_gate"}


def two_rounds(model, flags, placement=None):
    trainer, config = make_trainer(model, f"{KL} --num-steps-per-rollout 2 {flags}", placement)
    planned = trainer_size(config, find_sources(config).spec, trainer.actor.shard)
    assert 0 <= planned.length - sum(flat.numel for flat in trainer.actor.policy.flats) < 512
    records = [train(trainer, config, rollout_id) for rollout_id in range(2)]
    if config.checkpoint.save:
        trainer.save(1)
    return records, weights_of(trainer)


def each_layout(cases, folder):
    return [
        two_rounds(model, f"{flags} --save {folder}/{index}", ON_HOST) for index, (model, flags) in enumerate(cases)
    ]


SOME_FROZEN = r"--freeze-params-name-list embedding layers\.1\.self_attention.*weight experts.linear_fc2"
# The number of ranks, and for each case the family, what is trained, and the layout.
LAYOUTS = {
    "two ranks": (
        2,
        [
            ("qwen2", LORA, TP2),
            ("qwen3_next", LORA, TP2),
            ("qwen2", LORA, f"{PP2} --ref-update-interval 9"),
            ("qwen2", SOME_FROZEN.rpartition(" ")[0], PP2),
        ],
    ),
    "four ranks": (
        4,
        [
            ("deepseek_v3", LORA, f"{TP2} {EP2}"),
            ("deepseek_v3", LORA, f"{PP2} {EP2}"),
            ("qwen3_next", LORA, f"{CP2} {EP2}"),
            ("qwen3_5", LORA, f"{TP2} {CP2} --sequence-parallel"),
            ("glm4", LORA, f"{TP2} {PP2} --sequence-parallel --recompute-granularity full"),
            ("qwen3_moe", SOME_FROZEN, f"{TP2} {EP2} --expert-tensor-parallel-size 1"),
            ("qwen3_moe", "--only-train-params-name-list experts", EP2),
        ],
    ),
}


@pytest.mark.parametrize("name", ["two ranks", pytest.param("four ranks", marks=pytest.mark.slow)])
def test_layouts_agree_and_one_process_resumes_from_each(name, model_of, tmp_path):
    count, cases = LAYOUTS[name]
    runs = [(model_of(family, tied=family == "qwen2"), trained, layout) for family, trained, layout in cases]
    results = on_trainers(count, each_layout, [(model, " ".join(flags)) for model, *flags in runs], tmp_path)
    for index, ((model, trained, layout), result) in enumerate(zip(runs, results, strict=True)):
        torch.testing.assert_close(
            result, two_rounds(model, trained), atol=2e-5, rtol=1e-5, msg=f"{layout}: {{}}".format
        )
        resumed, _ = make_trainer(model, f"{trained} --load {tmp_path}/{index}")
        torch.testing.assert_close(weights_of(resumed), result[1], atol=1e-7, rtol=0)


def test_a_resume_is_exact_also_from_a_moved_base(saved, model_of, tmp_path):
    root, first, second = saved
    trainer, config = make_trainer(
        shutil.copytree(model_of("qwen3"), tmp_path / "moved"), f"{LORA} {KL} --load {root}/save"
    )
    torch.testing.assert_close(weights_of(trainer), first, **EXACT)
    torch.testing.assert_close((train(trainer, config, 1), weights_of(trainer)), second, **EXACT)


def test_a_checkpoint_holds_only_adapters_and_their_state(saved, model_of):
    folder = saved[0] / "save/iter_0000000"
    keys = TorchDistIndex(folder).tensors
    assert len(keys) == 3 * 2 * 7 * 2
    assert all(".lora_" in key for key in keys)
    assert json.loads((folder / "lora.json").read_text())["base"] == str(model_of("qwen3"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (f"{LORA} --load SAVE --ref-load OTHER", "were trained on .* holds other weights"),
        ("--lora-rank 8 --load SAVE", "has rank 4, and this run --lora-rank 8"),
        ("--lora-rank 4 --load SAVE", "has alpha 8"),
        (f"{LORA} --exclude-modules mlp --load SAVE", "has an adapter for model.layers.0.mlp.down_proj"),
        ("--load SAVE", "holds only LoRA adapters"),
        (f"{LORA} --ref-load SAVE", "holds only LoRA adapters"),
        (f"{LORA} --load OTHER", "holds no adapters.*--ref-load"),
        ("--lora-adapter-path ADAPTER --lora-rank 2", "has rank 4"),
        ("--lora-adapter-path ADAPTER --target-modules q_proj", "unlike this run's --target-modules"),
        ("--lora-adapter-path OTHER", "has no adapter_config.json"),
    ],
)
def test_another_base_or_other_adapters_are_refused(flags, cause, saved, model_of):
    for word, path in (
        ("SAVE", saved[0] / "save"),
        ("ADAPTER", saved[0] / "hf/adapter"),
        ("OTHER", model_of("qwen3", seed=1)),
    ):
        flags = flags.replace(word, str(path))
    with pytest.raises(UsageError, match=cause):
        sources_of(model_of("qwen3"), flags)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora true"),
        ({"rank_pattern": {"q_proj": 2}}, "rank_pattern"),
        ({"modules_to_save": ["lm_head"]}, "holds base_model.model.lm_head"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* no LoRA factor"),
    ],
)
def test_an_adapter_that_is_no_plain_lora_is_refused(options, cause, model_of, tmp_path):
    model = AutoModelForCausalLM.from_pretrained(model_of("qwen3"))
    peft.get_peft_model(model, peft.LoraConfig(**{"target_modules": ["q_proj"]} | options)).save_pretrained(tmp_path)
    with pytest.raises(UsageError, match=cause):
        sources_of(model_of("qwen3"), f"--lora-adapter-path {tmp_path}")


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3", "--exclude-modules layers.0.self_attn,up_proj"), ("qwen3_5", ""), ("qwen3_moe", "")],
)
def test_peft_loads_the_exported_adapter_and_gives_the_merged_logits(family, flags, model_of, tmp_path):
    base = model_of(family)
    trainer, config = make_trainer(base, f"{LORA} {flags} --save {tmp_path}/save --save-hf {tmp_path}/hf")
    for rollout_id in range(2):
        train(trainer, config, rollout_id)
    trainer.save(1)
    auto = AutoModelForImageTextToText if family == "qwen3_5" else AutoModelForCausalLM
    merged, model = (auto.from_pretrained(folder, dtype=torch.float32) for folder in (tmp_path / "hf", base))
    tokens = torch.arange(30)[None]
    expected, untrained = merged(tokens).logits, model(tokens).logits
    assert (expected - untrained).abs().max() > 0.01
    torch.testing.assert_close(
        peft.PeftModel.from_pretrained(model, tmp_path / "hf/adapter")(tokens).logits, expected, **CLOSE
    )
    again, _ = make_trainer(base, f"--lora-adapter-path {tmp_path}/hf/adapter")
    torch.testing.assert_close(weights_of(again), weights_of(trainer), **EXACT)
    remove_export(tmp_path / "hf", base)
    assert not (tmp_path / "hf").exists()


def test_the_converter_merges_into_a_base_in_torch_dist(model_of, tmp_path):
    model = model_of("qwen3")
    base = to_torch_dist(model, tmp_path / "base")
    trainer, config = make_trainer(model, f"{LORA} --bf16 --ref-load {base} --save {tmp_path}/save")
    train(trainer, config, 0)
    trainer.save(0)
    moved = base.rename(tmp_path / "moved")
    with pytest.raises(UsageError, match=r"which is gone\. Name it with --base-dir"):
        to_hf(tmp_path / "save", tmp_path / "hf", model)
    exported = tensors_in(to_hf(tmp_path / "save", tmp_path / "hf", model, "--base-dir", moved))
    torch.testing.assert_close({name: item.float() for name, item in exported.items()}, weights_of(trainer), **EXACT)
    assert load_file(tmp_path / "hf/adapter/adapter_model.safetensors").popitem()[1].dtype == torch.bfloat16


@pytest.mark.parametrize("size", [1e-3, 1e-2, 1e-1])
def test_the_trainer_computes_with_the_rounded_matrix_that_engines_get(size, model_of, tmp_path):
    """So in bfloat16 its log-probs equal those of a plain run on the export, however large the adapter is."""
    trainer, config = make_trainer(model_of("qwen3"), f"{LORA} {KL} --bf16 --save {tmp_path}/s --save-hf {tmp_path}/hf")
    for weight in trainer.actor.model.adapters.weights[1::2]:
        trainer.actor.model.tensors[weight].data.normal_(0, size, generator=torch.Generator().manual_seed(0))
    trainer.save(0)
    merged, _ = make_trainer(model_of("qwen3"), f"{KL} --bf16 --load {tmp_path}/hf")
    ours, theirs = (train(each, config, 0)[0] for each in (trainer, merged))
    assert ours["train/kl_loss"] == theirs["train/kl_loss"] > 0
    assert ours["train/entropy_loss"] == theirs["train/entropy_loss"]


@pytest.mark.parametrize("experts", [(), (3,)])
def test_a_merge_in_bfloat16_rounds_once(experts, monkeypatch):
    monkeypatch.setattr("slime.layers.kernels.lora.MERGED_AT_ONCE", 5000)
    generator, sizes = torch.Generator().manual_seed(0), ((99, 256), (99, 32), (32, 256))
    weight, b, a = (0.02 * torch.randn(*experts, *size, generator=generator).bfloat16() for size in sizes)
    update = 0.5 * b.double() @ a.double()
    once, twice = (weight + update).bfloat16(), weight + update.bfloat16()
    assert (merge_into(weight, b, a, 0.5) != once).float().mean() < 1e-3 < 0.05 < (twice != once).float().mean()


def test_no_merged_matrix_is_kept_for_the_backward_pass():
    weight, b, a = torch.randn(32, 16), torch.randn(32, 8, requires_grad=True), torch.randn(8, 16, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor) or tensor, lambda tensor: tensor):
        lora_linear(torch.randn(5, 16), (weight + b @ a).detach(), weight, b, a, 1.0)
    assert [tensor.data_ptr() for tensor in kept if tensor.shape == weight.shape] == [weight.data_ptr()]


@pytest.mark.parametrize("bucket_bytes", [3000, 1 << 30])
def test_a_sync_streams_the_merged_weights_while_the_base_is_off_the_device(bucket_bytes, model_of):
    trainer, config = make_trainer(model_of("qwen3"), f"{LORA} {KL}", ON_HOST)
    source, base = WeightSource(trainer.weight_shards(), bucket_bytes), tensors_in(model_of("qwen3"))
    for rollout_id in range(2):
        train(trainer, config, rollout_id)
        assert not trainer.actor.model.output_layer.weight.untyped_storage().nbytes()
        factors, sums = adapters_of(trainer), {}
        for index, bucket in enumerate(source.buckets["direct"]):
            source.pack("direct", index)
            parts = [source.shards[number].hf_slice for number in bucket.shards]
            staged = source.staging.views((torch.float32, part.shape) for part in parts)
            sums |= zip(bucket.shards, word_sums(staged), strict=True)
            for part, found in zip(parts, staged, strict=True):
                a, b = (factors.get(part.name.replace("weight", f"lora_{kind}.weight")) for kind in "AB")
                expected = base[part.name].float() + (0 if a is None else 2 * b @ a)
                torch.testing.assert_close(found, expected[part.slices], atol=1e-7, rtol=0)
        for _ in range(2):  # the second time, as on a rank that has packed nothing
            assert {number: total for number, _, total in source.sums()} == sums


def test_the_reference_follows_the_adapters_when_asked(model_of):
    trainer, config = make_trainer(model_of("qwen3"), f"{LORA} {KL} --ref-update-interval 2")
    assert not trainer.frozen
    assert [train(trainer, config, index)[0]["train/kl_loss"] > 1e-7 for index in range(4)] == [False, True] * 2


def test_a_teacher_runs_without_the_adapters(model_of):
    flags = f"--use-opd --opd-type megatron --opd-teacher-load {model_of('qwen3', seed=1)}"
    lora, config = make_trainer(model_of("qwen3"), f"{LORA} {flags}", ON_HOST)
    train(lora, config, 0)
    ours, full = (train(each, config, 1)[-1] for each in (lora, make_trainer(model_of("qwen3"), flags)[0]))
    assert ours["rollout/teacher_log_probs"] == pytest.approx(full["rollout/teacher_log_probs"], abs=1e-6)


def test_a_critic_has_its_own_adapters_on_the_same_base_and_resumes(model_of, tmp_path):
    model, flags = model_of("qwen3"), f"{LORA} --advantage-estimator ppo --kl-coef 0.1 --save {tmp_path}"
    trainer, config = make_trainer(model, flags, ON_HOST)
    critic, actor = trainer.critic.model, trainer.actor.model
    assert critic.embedding.word_embeddings.weight.untyped_storage() is actor.output_layer.weight.untyped_storage()
    for rollout_id in range(2):
        train(trainer, config, rollout_id)
    trainer.save(1)
    assert all(critic.tensors[weight].any() for weight in critic.adapters.weights)
    resumed, _ = make_trainer(model, f"{flags} --load {tmp_path}")
    assert train(resumed, config, 2) == train(trainer, config, 2)


@pytest.mark.parametrize(
    ("family", "flags"),
    [("qwen3", "--train-draft"), ("mimo", "--enable-mtp-training"), ("qwen3", "--loss-type sft_loss")],
)
def test_drafts_and_sft_start_as_in_full_training_and_resume(family, flags, tmp_path):
    make_random_checkpoint(f"tiny-{family}", model := tmp_path / "model")
    flags = f"{flags} --lr 0"
    trainer, config = make_trainer(model, f"{LORA} {flags} --save {tmp_path}/s --save-hf {tmp_path}/hf", ON_HOST)
    ours, full = (train(each, config, 0)[0] for each in (trainer, make_trainer(model, flags)[0]))
    assert ours.pop("train/grad_norm") < full.pop("train/grad_norm")
    assert ours == pytest.approx(full, abs=1e-5)
    trainer.save(0)
    resumed, _ = make_trainer(model, f"{LORA} {flags} --load {tmp_path}/s")
    assert train(resumed, config, 1) == train(trainer, config, 1)
    assert tensors_in(tmp_path / "hf").keys() == tensors_in(model).keys()


@pytest.mark.parametrize(
    ("flags", "is_trained"),
    [
        (r"--only-train-params-name-list bias layers\.1\.mlp", lambda name: "bias" in name or "1.mlp" in name),
        (
            "--freeze-params-name-list linear_fc1 embedding",
            lambda name: not any(map(name.count, ("gate", "up", "embed"))),
        ),
    ],
)
def test_frozen_parameters_equal_those_of_torch_and_are_saved(flags, is_trained, model_of, tmp_path):
    model = model_of("qwen2", tied=True)
    trainer, config = make_trainer(model, f"{KL} {flags} --save {tmp_path}/save --save-hf {tmp_path}/hf", ON_HOST)
    plain = PlainTrainer(model, config)
    trained = sum(
        item.requires_grad_(is_trained(name)).numel() * is_trained(name)
        for name, item in plain.model.named_parameters()
    )
    train_both(trainer, plain, range(2))
    assert sum(len(piece.values) for piece in trainer.actor.optimizer.adam.pieces) == trained
    trainer.save(1)
    torch.testing.assert_close(tensors_in(tmp_path / "hf"), weights_of(trainer), **EXACT)
    resumed, _ = make_trainer(model, f"{KL} {flags} --load {tmp_path}/save")
    assert train(resumed, config, 2) == train(trainer, config, 2)
    with pytest.raises(UsageError, match=r"no optimizer state for .* frozen then"):
        sources_of(model, f"--load {tmp_path}/save")
