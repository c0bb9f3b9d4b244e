"""FP8 engines in real SGLang."""

import os

import pytest
import torch

from benchmarks.continuous import FP8
from benchmarks.memory import largest, snapshots
from slime.checkpoint.random_checkpoint import make_random_checkpoint
from slime.core.units import GIB
from tests.fp8.reference import GPU_SIZED, fp8_source, quantize
from tests.hybrid_run import FLAGS
from tests.runs import train

pytestmark = pytest.mark.timeout(900)


def test_a_sync_quantizes_on_a_gpu_as_a_plain_quantization_does():
    weight = torch.randn(1100, 700, generator=torch.Generator().manual_seed(0)).bfloat16()
    source = fp8_source({"model.layers.0.mlp.up_proj.weight": weight.cuda()}, 1 << 22)
    source.refresh()
    source.pack("direct", 0)
    expected = quantize(weight)
    for staged, own in zip(source.staging.views((own.dtype, own.shape) for own in expected), expected, strict=True):
        assert torch.equal(staged.view(torch.uint8).cpu(), own.view(torch.uint8))


@pytest.mark.parametrize(
    ("preset", "flags"),
    [*((preset, "") for preset in GPU_SIZED), ("tiny", f"{FP8} --defer-optimizer-step on")],
    ids=[*GPU_SIZED, "everywhere"],
)
def test_ten_colocated_rounds_keep_the_log_prob_gap_and_their_memory(preset, flags, tmp_path, compiled_kernels):
    make_random_checkpoint(preset, tmp_path / "model", **GPU_SIZED[preset])
    run = train(
        tmp_path / "run",
        f"""{FLAGS} --hf-checkpoint {tmp_path}/model --rollout-fp8 --use-tis --num-rollout 10 --rollout-batch-size 2
        --lr 1e-3 --rollout-max-response-len 32 --max-tokens-per-gpu 2048 --sglang-max-total-tokens 4096
        --check-weight-update-equal {flags} {os.environ.get("SLIME_TEST_FLAGS", "")}""",
        SGLANG_ENABLE_JIT_DEEPGEMM="0",
    )
    print("GPU peaks in GiB", [round(largest(own, "GPU", "peak") / GIB, 2) for own in snapshots(run.folder)])
    gaps, drift = run.series("train/train_rollout_logprob_abs_diff"), (2 * run.series("train/kl_loss")[-1]) ** 0.5
    print(f"log-prob gaps {gaps}, distance from the reference {drift}")
    assert len(gaps) == 10
    assert max(gaps) < min(0.15, drift / 3)  # an engine with stale weights would be as far off as the reference
    assert not run.violations()
    assert "direct loader does not apply" not in run.output
    assert compiled_kernels() >= {"_quantize", "_multiply"}  # slime's linear layer
