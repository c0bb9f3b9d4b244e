"""FP8 training with cuBLAS and the Triton kernels, beside its emulation and bfloat16."""

import pytest

from tests.fp8.reference import GPU_SIZED
from tests.fp8.test_training import FP8, cosines, first_gradients, make_with_every_expert_chosen

DEVICE = "cuda:0"


@pytest.mark.parametrize("ends", [None, [0, 140, 140, 150, 300]], ids=["dense", "experts"])
@pytest.mark.parametrize(("rows", "columns"), [(1024, 512), (200, 144)], ids=["whole", "ragged"])
def test_fused_kernels_give_the_emulations_result(rows, columns, ends):
    from tests.fp8.kernels import compare

    compare(300, rows, columns, ends, DEVICE)
    compare(7, rows, columns, ends and [0, 1, 1, 7, 7], DEVICE)


@pytest.mark.parametrize("flags", [FP8, f"{FP8} --no-fp8-forward"])
@pytest.mark.parametrize("preset", GPU_SIZED)
def test_the_gradient_is_near_that_in_bfloat16(preset, flags, tmp_path, process_group):
    make_with_every_expert_chosen(preset, model := tmp_path / "model", **GPU_SIZED[preset])
    found = cosines(first_gradients(model, flags, DEVICE), first_gradients(model, "", DEVICE))
    print(preset, "least cosine", min(found.values()), "median", median := sorted(found.values())[len(found) // 2])
    assert min(found.values()) > 0.95
    assert 0.98 < median < 0.99999
