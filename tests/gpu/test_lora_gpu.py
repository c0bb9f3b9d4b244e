"""LoRA's GEMMs in bfloat16, and a base that lies on the host."""

import pytest
import torch

from slime.layers.kernels.lora import merge_into
from slime.memory.sizes import Placement
from tests.training.harness import (
    PlainTrainer,
    gradients_of,
    make_samples,
    make_trainer,
    shard_of,
    weights_of,
)

pytestmark = pytest.mark.usefixtures("process_group")
DEVICE = "cuda:0"


def test_the_forward_pass_merges_as_the_sync_does():
    from slime.layers.kernels.fused import FusedKernels

    weight, b, a = (0.02 * torch.randn(size, device=DEVICE).bfloat16() for size in ((999, 4096), (999, 32), (32, 4096)))
    synced = merge_into(weight.clone(), b, a, 0.5)
    assert (synced != weight).float().mean() > 0.5
    assert (FusedKernels().merged(weight, b, a, 0.5) != synced).float().mean() < 1e-3


@pytest.mark.parametrize("preset", ["tiny", "tiny-moe"])
def test_adapters_get_the_gradient_with_idle_experts_too(preset, presets):
    replay = "--use-rollout-routing-replay" if preset == "tiny-moe" else ""
    flags = f"--lora-rank 4 --lora-alpha 4 --no-offload-train --clip-grad 0 --lr 0 {replay}"
    trainer, config = make_trainer(presets[preset], flags, Placement(True, True, True), DEVICE)
    model, plain, samples = trainer.actor.model, PlainTrainer(presets[preset], config), make_samples(0)
    factors, base = {}, weights_of(trainer)
    for weight in model.adapters.weights:
        views = weight.hf_views(model.tensors[weight].data.normal_(0, 0.01))
        factors |= {hf.name: view.float().cpu() for hf, view in views.items()}
    chosen = torch.rand(40, 7, 3, generator=torch.Generator().manual_seed(0)).topk(2).indices
    for sample in samples if replay else []:
        sample.rollout_routed_experts = torch.tensor([0, 2, 3])[chosen[: len(sample.tokens) - 1]]
    trainer.train(0, shard_of(samples, config, DEVICE))
    plain.train(samples)  # on the base, from which such small adapters hardly move the gradient
    found, merged = gradients_of(trainer), weights_of(trainer)
    for module in {name.partition(".lora_")[0] for name in factors}:
        a, b, whole = f"{module}.lora_A.weight", f"{module}.lora_B.weight", f"{module}.weight"
        for name, expected in (a, factors[b].T @ plain.gradients[whole]), (b, plain.gradients[whole] @ factors[a].T):
            assert (found[name] - expected).norm() <= 0.2 * expected.norm(), name
        torch.testing.assert_close(merged[whole], base[whole] + factors[b] @ factors[a], atol=1e-6, rtol=2**-7)
