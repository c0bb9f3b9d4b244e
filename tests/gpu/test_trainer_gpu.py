from unittest import mock

import pytest
import torch

from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.units import MIB
from slime.layers.kernels import attention as attention_kernels
from slime.layers.megatron import attention
from slime.layers.megatron.mlp import MoEModule
from slime.memory.sizes import Placement
from slime.models import model_families
from slime.models.presets import presets
from slime.models.registry import spec_of
from slime.trainer.offload import H2DStream, ReleasableBuffers
from tests.training.harness import (
    PlainTrainer,
    gradients_of,
    make_samples,
    make_trainer,
    shard_of,
    train_both,
    weights_of,
)

FLAGS = "--use-kl-loss --kl-loss-type k3 --kl-loss-coef 0.3 --recompute-granularity full"
pytestmark = pytest.mark.usefixtures("process_group")
DEVICE = "cuda:0"
# In bfloat16 a router picks other experts than in float32; test_layouts_gpu.py covers those.
# With fla installed, transformers cannot run linear attention on the CPU; test_hybrid_gpu.py covers that.
SPECS = {name: spec_of(presets()[f"tiny-{name}"], name) for name in model_families()}
DENSE_FAMILIES = [name for name, spec in SPECS.items() if not spec.num_experts and not spec.is_recurrent]


@pytest.mark.parametrize("placement", [Placement(), Placement(True, True, True)], ids=["gpu", "host"])
def test_float32_matches_transformers(placement, tiny_model, monkeypatch):
    send = H2DStream.send

    def send_slowly(h2d_stream, copies):
        with h2d_stream.stream:
            torch.cuda._sleep(50_000_000)  # a pass that did not wait would overtake it
        return send(h2d_stream, copies)

    monkeypatch.setattr(H2DStream, "send", send_slowly)
    trainer, config = make_trainer(tiny_model, f"{FLAGS} --fp32", placement, DEVICE)
    train_both(trainer, PlainTrainer(tiny_model, config), range(3), device=DEVICE)


@pytest.mark.parametrize("kernels", ["", "--no-fused-kernels"])
@pytest.mark.parametrize("family", DENSE_FAMILIES)
def test_flash_attention_over_shared_prompts_gives_the_gradient(family, kernels, tmp_path):
    make_random_checkpoint(f"tiny-{family}", tmp_path)
    flags = f"--debug-train-only --clip-grad 0 --max-tokens-per-gpu 999 {kernels}"
    trainer, config = make_trainer(tmp_path, flags, device=DEVICE)
    plain, samples = PlainTrainer(tmp_path, config), make_samples(0)
    trainer.train(0, shard_of(samples, config, DEVICE))
    plain.train(samples)
    for name, gradient in gradients_of(trainer).items():
        assert (gradient - plain.gradients[name]).norm() < 0.1 * plain.gradients[name].norm(), name


def test_long_samples_take_cudnn_and_give_the_gradient(tiny_model, monkeypatch):
    flags = "--no-offload-train --clip-grad 0 --max-tokens-per-gpu 9999 --rollout-batch-size 1 --n-samples-per-prompt 2"
    trainer, config = make_trainer(tiny_model, flags, device=DEVICE)
    plain, samples = PlainTrainer(tiny_model, config), make_samples(0)[-2:]
    prompt = torch.randint(500, (1100,), generator=torch.Generator().manual_seed(0)).tolist()
    for sample in samples:
        sample.tokens = prompt + sample.tokens
    monkeypatch.setattr(attention, "are_faster", lambda *_: True)  # a model this narrow would never gain
    with mock.patch.object(attention_kernels, "dense_attention", wraps=attention_kernels.dense_attention) as dense:
        trainer.train(0, shard_of(samples, config, DEVICE))
    assert dense.called
    plain.train(samples)
    for name, gradient in gradients_of(trainer).items():
        assert (gradient - plain.gradients[name]).norm() < 0.1 * plain.gradients[name].norm(), name


def test_a_streamed_step_equals_a_resident_one(tiny_model):
    results = []
    for placement in Placement(), Placement(True, True, True):
        trainer, config = make_trainer(tiny_model, FLAGS, placement, DEVICE)
        for rollout_id in range(3):
            trainer.sleep()
            trainer.wake()
            trainer.train(rollout_id, shard_of(make_samples(rollout_id), config, DEVICE))
        state = {kind: flat.cpu() for kind, flat in trainer.actor.optimizer.adam.adam_state.flat.items()}
        results.append(weights_of(trainer) | state)
    torch.testing.assert_close(*results, atol=0, rtol=0)


def test_a_small_tensor_does_not_keep_a_dropped_buffer_on_the_gpu():
    buffer = ReleasableBuffers([torch.empty(512 * MIB + 512, dtype=torch.uint8, device=DEVICE)])
    buffer.release()
    before = torch.cuda.memory_reserved()
    buffer.allocate()
    lodgers = [torch.empty(MIB + 512, dtype=torch.uint8, device=DEVICE) for _ in range(100)]  # more than any gap holds
    buffer.release()
    assert torch.cuda.memory_reserved() - before < 2 * MIB * len(lodgers)


def test_a_layer_with_experts_never_waits_for_the_gpu(presets):
    trainer, _ = make_trainer(presets["tiny-moe"], "--no-offload-train", device=DEVICE)
    experts = next(module for module in trainer.actor.model.modules() if isinstance(module, MoEModule))
    hidden = torch.randn(50, 1, experts.router.weight.shape[1], dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        experts(hidden)[0].sum().backward()
        with pytest.raises(RuntimeError, match="synchronizing"):
            hidden.sum().item()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert experts.experts["linear_fc1"].weight.main_grad.any()


def test_grouped_gemms_give_the_gradient_with_idle_experts_too(presets):
    flags = "--no-offload-train --clip-grad 0 --use-rollout-routing-replay"
    trainer, config = make_trainer(presets["tiny-moe"], flags, device=DEVICE)
    plain, samples = PlainTrainer(presets["tiny-moe"], config), make_samples(0)
    chosen = torch.rand(40, 7, 3, generator=torch.Generator().manual_seed(0)).topk(2).indices
    for sample in samples:
        sample.rollout_routed_experts = torch.tensor([0, 2, 3])[chosen[: len(sample.tokens) - 1]]
    trainer.train(0, shard_of(samples, config, DEVICE))
    plain.train(samples)
    for name, gradient in gradients_of(trainer).items():
        assert (gradient - plain.gradients[name]).norm() <= 0.1 * plain.gradients[name].norm(), name
