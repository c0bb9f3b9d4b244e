import pytest
import torch

from slime.layers.kernels.tiled_attention import TiledAttention, cut_into_tiles
from tests.training.attending import ROWS, errors_of


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_fused_kernels_give_the_plain_result_and_compile_once(dtype, monkeypatch):
    import triton

    from tests.algorithms.fused import compare

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **found: compiled.append(found["repr"]))
    compare(7, dtype, "cuda")
    assert compiled
    compiled.clear()
    for tokens in 1, 16, 1000:
        compare(tokens, dtype, "cuda")
    assert not compiled


@pytest.mark.parametrize("lengths", ROWS.values(), ids=ROWS)
def test_cudnn_in_blocks_gives_the_plain_result(lengths):
    blocks = cut_into_tiles(*lengths)
    errors = errors_of(lambda *inputs: TiledAttention.apply(*inputs, blocks), lengths, torch.bfloat16, "cuda", 128)
    assert errors.max() < 0.01


@pytest.mark.parametrize("cache_dtype", [torch.bfloat16, torch.float8_e4m3fn])
@pytest.mark.parametrize(("group", "width"), [(4, 128), (1, 64), (8, 256)])
def test_split_attention_gives_the_formula(cache_dtype, group, width):
    from tests.engines.paged import compare

    compare(9000, torch.bfloat16, cache_dtype, "cuda", group=group, width=width)


def test_sampling_gives_the_distribution_and_its_log_probs():
    from tests.engines.decoding import check_sampling

    check_sampling("cuda", 20_000, 7000, 2048)


@pytest.mark.parametrize("rows", [1, 30, 64, 100, 250, 3001])
@pytest.mark.parametrize(("width", "depth", "swiglu"), [(2560, 4096, True), (6144, 2560, False), (384, 640, False)])
def test_an_engines_fp8_linear_layer_gives_the_formula(rows, width, depth, swiglu):
    from tests.engines.decoding import check_linear

    check_linear("cuda", rows, width, depth, swiglu)


@pytest.mark.parametrize("shape", [(32, 8, 128), (5, 1, 64)])
def test_qk_norm_rope_and_the_cache_write_give_the_formula(shape):
    from tests.engines.decoding import check_attention_inputs

    check_attention_inputs("cuda", torch.bfloat16, torch.float8_e4m3fn, *shape)
