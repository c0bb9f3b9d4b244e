"""Training on images, against transformers' whole model in float32."""

import functools
import itertools
from unittest import mock

import peft
import pytest
import torch
import torch.distributed as dist

from slime.checkpoint.sources import find_sources, source_notices
from slime.config import parse_config
from slime.config.layout import data_rank
from slime.core.errors import RunError, UsageError
from slime.core.sample import Sample
from slime.data.image_batches import Image
from slime.data.schedule import split_round
from slime.data.train_data import build_train_data, tensorize
from slime.layers import vision, vision_module
from slime.memory.sizes import Placement, trainer_size
from slime.models import load_spec
from slime.trainer.passes import first_outputs
from slime.trainer.shard import open_shard
from slime.trainer.steps import plan_steps
from slime.transport import BatchReceiver, BatchSender
from tests.images import ids_of, load_whole_model, logits_of, noise, processed, saved_by_transformers
from tests.models.test_conversion import tensors_in, to_hf, to_torch_dist
from tests.training.harness import (
    FLAGS,
    PlainTrainer,
    gradients_of,
    hf_named,
    make_trainer,
    shard_of,
    weights_of,
)
from tests.training.ranks import CP2, PP2, TP2, on_trainers
from tests.training.test_lora import adapters_of

IMAGES = "--multimodal-keys {} --clip-grad 0 --no-offload-train"
KL = "--use-kl-loss --kl-loss-type k3 --kl-loss-coef 0.3"
close = functools.partial(torch.testing.assert_close, atol=2e-5, rtol=0)


class PlainVisionTrainer(PlainTrainer):
    load = staticmethod(load_whole_model)

    def log_probs(self, sample, model=None):
        logits = logits_of(model or self.model, sample.tokens[:-1], sample.multimodal_train_inputs)
        table = (logits[-sample.response_length :] / self.config.rollout.rollout_temperature).log_softmax(-1)
        return table[range(len(table)), sample.tokens[-sample.response_length :]], -(table.exp() * table).sum(-1)

    def weights(self):
        return hf_named({name: item.detach() for name, item in self.model.named_parameters()})

    def _as_stored(self, tensors):
        return hf_named(tensors)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return functools.cache(lambda family: saved_by_transformers(family, tmp_path_factory.mktemp(family)))


def image_samples(folder):
    """Groups with no image, one, and several. One sample has its group's ids and other pixels, one a later image."""
    generator = torch.Generator().manual_seed(0)
    wide, tall, small, twin = noise(0, 40, 16), noise(1, 16, 32), noise(2, 16, 16), noise(3, 40, 16)

    def text(count):
        return torch.randint(480, (count,), generator=generator).tolist()

    samples = []
    for group, prompt in enumerate([[text(7)], [text(2), wide, text(3)], [tall, small, text(2), wide, text(1)]]):
        for member in range(4):
            own = [prompt[0], twin, prompt[2]] if (group, member) == (1, 2) else prompt
            response = [text(3 + member), *([tall, text(2)] if (group, member) == (1, 3) else [])]
            mask = [int(isinstance(piece, list)) for piece in response for _ in ids_of(folder, piece)]
            sample = Sample(group, len(samples), tokens=ids_of(folder, *own, *response), response_length=len(mask))
            sample.loss_mask, sample.reward = mask, float(torch.randn((), generator=generator))
            images = [piece for piece in own + response if not isinstance(piece, list)]
            sample.multimodal_train_inputs = processed(folder, images)
            samples.append(sample)
    return samples


def trained(folder, flags, placement=None):
    trainer, config = make_trainer(folder, f"{IMAGES} {flags}", placement)
    trainer.train(0, shard_of(image_samples(folder), config))
    return trainer, config


@functools.cache
def expected(folder):
    """The log-probs, and the gradients and weights of one step."""
    plain, samples = PlainVisionTrainer(folder, parse_config(FLAGS.split() + IMAGES.split(), 0)), image_samples(folder)
    log_probs = [plain.log_probs(sample)[0].detach() * torch.tensor(sample.loss_mask) for sample in samples]
    plain.train(samples)
    return log_probs, plain.gradients, plain.weights()


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("qwen3_vl", "--max-tokens-per-gpu 999"),
        ("qwen3_vl", "--max-tokens-per-gpu 1 --recompute-granularity full"),
        ("qwen3_5", "--max-tokens-per-gpu 999"),
        pytest.param("qwen3_5_moe", "", marks=pytest.mark.slow),
    ],
)
def test_log_probs_gradients_and_weights_are_those_of_transformers(family, flags, models):
    folder = models(family)
    (trainer, config), (log_probs, gradients, weights) = make_trainer(folder, f"{IMAGES} {flags}"), expected(folder)
    spec, shard = trainer._spec, shard_of(image_samples(folder), config)
    data = open_shard(shard, config, spec)
    found = first_outputs(trainer.actor.policy, plan_steps(data, config, spec), data)
    close(found, [log_probs[position] for position in shard["partition"]])
    trainer.train(0, shard)
    close(gradients_of(trainer), gradients)
    close(weights_of(trainer), weights, atol=1e-4)
    assert all(item.abs().max() > 1e-4 for name, item in gradients.items() if "visual" in name and item.dim() > 1)
    planned = trainer_size(config, spec, trainer.actor.shard).length
    assert 0.95 < sum(flat.numel for flat in trainer.actor.policy.flats) / planned <= 1


def test_a_reference_and_recomputed_tower_blocks_give_the_plain_result(models, monkeypatch):
    for module in vision, vision_module:
        monkeypatch.setattr(module, "PASS_PATCHES", 20)
    folder = models("qwen3_vl")
    trainer, config = make_trainer(folder, f"{IMAGES} {KL}", Placement(True, True, True, recomputed_layers=1))
    plain, samples = PlainVisionTrainer(folder, config), image_samples(folder)
    for rollout_id in range(2):
        trainer.wake(for_training=True)
        step, _ = trainer.train(rollout_id, shard_of(samples, config))
        trainer.sleep()
        close((step["train/loss"], step["train/grad_norm"]), plain.train(samples)[0], atol=1e-4)


def test_a_critic_reads_the_images_with_a_tower_of_its_own(models):
    folder = models("qwen3_vl")
    (trainer, config), samples = make_trainer(folder, f"{IMAGES} --advantage-estimator ppo"), image_samples(folder)
    critic, plain = trainer.critic.model, load_whole_model(folder).requires_grad_(False)
    plain.lm_head = torch.nn.Identity()
    head = critic.output_layer.weight.data.normal_(generator=torch.Generator().manual_seed(0))[0].clone()
    data = open_shard(shard := shard_of(samples, config), config, trainer._spec)
    values = first_outputs(trainer.critic.policy, plan_steps(data, config, trainer._spec), data)
    for found, sample in zip(values, (samples[position] for position in shard["partition"]), strict=True):
        hidden = logits_of(plain, sample.tokens[:-1], sample.multimodal_train_inputs)[-sample.response_length :]
        close(found * torch.tensor(sample.loss_mask), hidden @ head * torch.tensor(sample.loss_mask), atol=1e-4)
    trainer.train(0, shard_of(samples, config))
    towers = [model.visual.patch_embed.proj.weight for model in (critic, trainer.actor.model, plain.model)]
    assert not any(first.equal(second) for first, second in itertools.combinations(towers, 2))


def in_layouts(folder, layouts):
    return [weights_of(trained(folder, flags)[0]) for flags in layouts]


@pytest.mark.parametrize("family", ["qwen3_vl", pytest.param("qwen3_5", marks=pytest.mark.slow)])
def test_each_layout_trains_as_transformers_does(family, models):
    layouts = [TP2, f"{TP2} --sequence-parallel", PP2, f"{CP2} --recompute-granularity full", "--balance-data"]
    for weights in on_trainers(2, in_layouts, models(family), layouts):
        close(weights, expected(models(family))[2], atol=1e-4)


@pytest.mark.parametrize("transport", ["object-store", "nixl"])
def test_each_transport_sends_an_image_once_and_gives_the_gradient(transport, models, ray_address):
    folder = models("qwen3_vl")
    (trainer, config), samples = make_trainer(folder, IMAGES), image_samples(folder)
    rewards = [sample.reward for sample in samples]
    data = build_train_data(samples, list(map(tensorize, samples)), rewards, rewards)
    sender = BatchSender(transport)
    ticket = sender.send(0, split_round(data, config, lambda length: length))[data_rank(config, dist.get_rank())]
    distinct_pixels = 2 * 40 * 16 + 16 * 32 + 16 * 16
    assert 0 < ticket.nbytes - distinct_pixels * 3 * 2 * 4 < 6000  # the smallest image takes 6,144
    receiver = BatchReceiver(transport, "cpu")
    trainer.train(0, receiver.receive(ticket))
    close(gradients_of(trainer), expected(folder)[1])


def test_the_tower_reads_an_image_once_in_each_direction_however_its_group_is_split(models):
    folder, reads = models("qwen3_vl"), []
    trainer, config = make_trainer(folder, f"{IMAGES} --max-tokens-per-gpu 1")
    trainer.actor.model.visual.register_forward_pre_hook(lambda _, inputs: reads.append(len(inputs[0])))
    trainer.train(0, shard_of(image_samples(folder), config))
    assert sum(reads) == 2 * (2 * 40 + 32 + 16)


def test_features_that_wait_too_long_are_dropped_and_the_gradient_stays(models):
    folder = models("qwen3_vl")
    trainer, config = make_trainer(folder, f"{IMAGES} --max-tokens-per-gpu 1")
    features, held = trainer.actor.model.image_features, []

    def begin(micro_batches, real=features.begin):
        real(micro_batches)
        features._idle_tokens = 0

    trainer.actor.model.decoder.register_forward_pre_hook(lambda *_: held.append(len(features._held)))
    with mock.patch.object(features, "begin", begin):
        trainer.train(0, shard_of(image_samples(folder), config))
    assert held == [0, 0, 0, 0, 1, 1, 1, 2, 3, 3, 3, 3]  # each sample's own images, and no other
    close(gradients_of(trainer), expected(folder)[1])


@pytest.mark.parametrize("side", [32, 96])
def test_the_plan_counts_what_the_tower_keeps(side, models):
    tower, kept = load_spec(models("qwen3_vl")).vision, {}
    module = tower.build(torch.device("cpu"))
    for parameter in module.parameters():
        parameter.data = torch.zeros(parameter.shape)
    own = {parameter.data_ptr() for parameter in module.parameters()}

    def note(tensor):
        if (storage := tensor.untyped_storage()).data_ptr() not in own:
            kept[storage.data_ptr()] = storage
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        module.features([Image(torch.zeros(side**2, tower.patch_values), (side, side), side**2 // 4)])
    measured = sum(storage.nbytes() for storage in kept.values()) / 4
    if side**2 > vision.PASS_PATCHES:  # one block at a time is recomputed
        measured += side**2 * (10 * tower.hidden_size + 2 * tower.ffn_size)
    assert tower.saved_activations(side**2) == pytest.approx(measured, rel=0.1)


def test_the_tower_is_saved_resumed_and_exported_and_a_text_run_cannot_drop_it(models, tmp_path):
    folder, save = models("qwen3_vl"), tmp_path / "save"
    released = to_torch_dist(folder, tmp_path / "released")  # which has no tower
    trainer, config = trained(folder, f"--ref-load {released} --save {save} --save-hf {tmp_path}/hf")
    assert "holds no vision tower" in next(source_notices(config, find_sources(config)))
    close(weights_of(trainer), expected(folder)[2], atol=1e-4)
    trainer.save(0)
    for export in tmp_path / "hf", to_hf(save, tmp_path / "converted", folder):
        close(tensors_in(export), weights_of(trainer), atol=0)
    resumed, _ = make_trainer(folder, f"{IMAGES} --load {save}")
    for each in trainer, resumed:
        each.train(1, shard_of(image_samples(folder), config))
    close(weights_of(resumed), weights_of(trainer), atol=0)
    with pytest.raises(UsageError, match="was trained on images"):
        make_trainer(folder, f"--load {save}")


def test_a_frozen_tower_stays_and_runs_only_forward(models):
    folder, reads = models("qwen3_vl"), []
    trainer, config = make_trainer(folder, f"{IMAGES} --freeze-params-name-list visual")
    trainer.actor.model.visual.register_forward_pre_hook(lambda _, inputs: reads.append(len(inputs[0])))
    trainer.train(0, shard_of(image_samples(folder), config))
    close(gradients_of(trainer), {name: item for name, item in expected(folder)[1].items() if "visual" not in name})
    assert sum(reads) == 2 * 40 + 32 + 16
    before, after = tensors_in(folder), weights_of(trainer)
    assert {name for name in before if before[name].equal(after[name])} == {name for name in before if "visual" in name}


def with_adapters(folder, flags):
    trainer, config = trained(folder, f"--lora-rank 4 --lora-alpha 8 --lr 1e-2 {KL} {flags}")
    if config.checkpoint.save:
        trainer.save(0)
    merged, factors = weights_of(trainer), adapters_of(trainer)
    trainer.train(1, shard_of(image_samples(folder), config))
    return merged, factors, gradients_of(trainer)


def test_adapters_in_the_tower_have_the_gradients_of_their_merged_export(models, tmp_path):
    folder = models("qwen3_vl")
    base, save = to_torch_dist(folder, tmp_path / "base"), tmp_path / "save"  # the base has no tower
    flags = f"--kl-loss-coef 0 --ref-load {base} --save {save} --save-hf {tmp_path}/hf"
    merged, factors, gradients = with_adapters(folder, flags)
    for export in tmp_path / "hf", to_hf(save, tmp_path / "converted", folder):
        close(tensors_in(export), merged)
    plain = PlainVisionTrainer(tmp_path / "hf", parse_config(FLAGS.split() + IMAGES.split(), 0))
    plain.train(image_samples(folder))
    assert sum("visual" in name for name in factors) == 2 * (3 * 4 + 3 * 2)
    for module in {name.partition(".lora_")[0] for name in factors}:
        a, b, whole = f"{module}.lora_A.weight", f"{module}.lora_B.weight", plain.gradients[f"{module}.weight"]
        close((gradients[a], gradients[b]), (2 * factors[b].T @ whole, 2 * whole @ factors[a].T))
    by_peft = peft.PeftModel.from_pretrained(load_whole_model(folder), tmp_path / "hf/adapter").merge_and_unload()
    close(by_peft.state_dict(), plain.reference.state_dict())
    for flag in (
        f"--lora-adapter-path {tmp_path}/hf/adapter",
        f"--lora-rank 4 --lora-alpha 8 --ref-load {base} --load {save}",
    ):
        close(weights_of(make_trainer(folder, f"{IMAGES} {flag}")[0]), merged)


@pytest.mark.slow
def test_adapters_in_the_tower_train_alike_under_tensor_parallelism(models):
    folder = models("qwen3_vl")
    close(on_trainers(2, with_adapters, folder, f"{TP2} --sequence-parallel"), with_adapters(folder, ""), atol=1e-4)


def test_a_text_run_keeps_the_tower_out_and_can_go_on_with_images(models, tmp_path):
    folder = models("qwen3_vl")
    trainer, config = make_trainer(folder, f"--save {tmp_path} --no-offload-train")
    assert not [name for name, _ in trainer.actor.model.named_parameters() if "visual" in name]
    with pytest.raises(RunError, match="without --multimodal-keys"):
        trainer.train(0, shard_of(image_samples(folder), config))
    trainer.train(0, shard_of(image_samples(folder)[:4] * 3, config))
    trainer.save(0)
    with pytest.raises(UsageError, match=r"trained without images\. Add --no-load-optim"):
        make_trainer(folder, f"{IMAGES} --load {tmp_path}")
    close(
        weights_of(make_trainer(folder, f"{IMAGES} --load {tmp_path} --no-load-optim")[0]), weights_of(trainer), atol=0
    )


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda inputs: None, "In sample 5, the count of images, 0, is not that of their placeholders, 1"),
        (lambda inputs: inputs | {"image_grid_thw": torch.tensor([[1, 4, 4]])}, "for 16 patches"),
        (lambda inputs: {"pixel_values": inputs["pixel_values"]}, "no image_grid_thw"),
        (lambda inputs: inputs | {"pixel_values": inputs["pixel_values"][:, :9]}, "patches of 9 values"),
        (lambda inputs: inputs | {"pixel_values_videos": torch.ones(1)}, "pixel_values_videos.*no video"),
        (
            lambda inputs: {"pixel_values": inputs["pixel_values"][:16], "image_grid_thw": [[1, 4, 4]]},
            "In sample 5, image 1 takes 4 tokens, and its placeholder has 10",
        ),
    ],
)
def test_inputs_that_do_not_match_the_tokens_are_refused(change, named, models):
    folder = models("qwen3_vl")
    (trainer, config), samples = make_trainer(folder, IMAGES), image_samples(folder)
    samples[5].multimodal_train_inputs = change(samples[5].multimodal_train_inputs)
    with pytest.raises(RunError, match=named):
        trainer.train(0, shard_of(samples, config))


@pytest.mark.parametrize(
    ("family", "flags", "gpus", "named"),
    [
        ("qwen3_vl", f"{PP2} --actor-num-gpus-per-node 2 --decoder-first-pipeline-num-layers 1", 0, "first 2 layers"),
        ("qwen3_vl", "--rollout-engine sglang", 0, "vision-language model on a CPU"),
        ("qwen3_5", "", 1, "mrope_section"),
        (None, "", 0, "needs a model with a vision tower"),
    ],
)
def test_what_cannot_read_images_is_refused_before_the_launch(family, flags, gpus, named, models, tiny_model):
    words = f"{FLAGS} {IMAGES} --hf-checkpoint {models(family) if family else tiny_model} {flags}".split()
    with pytest.raises(UsageError, match=named):
        find_sources(parse_config(words, gpu_count=gpus))
