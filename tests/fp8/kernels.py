"""Sets the fused FP8 kernels beside the emulation. As a program, it does so in Triton's interpreter."""

import torch

from slime.layers.kernels.fp8 import dequantize_blocks, dequantize_rows
from slime.layers.kernels.fp8_fused import FusedFp8Kernels
from slime.layers.kernels.fp8_gemms import Fp8Kernels


def results_of(kernels, tokens, rows, columns, ends, device):
    """Yield each result by name, with the largest error that it may have."""
    generator, experts = torch.Generator().manual_seed(0), () if ends is None else (len(ends),)
    ends = None if ends is None else torch.tensor(ends, dtype=torch.int32, device=device)

    def random(*size):  # each row and column has a size of its own, so that a misplaced scale shows
        sizes = 0.1 + torch.rand(size[-2], 1, generator=generator), 0.1 + torch.rand(size[-1], generator=generator)
        return (torch.randn(size, generator=generator) * sizes[0] * sizes[1]).to(device, torch.bfloat16)

    def numbers(name, operand, size, error):
        for own, (height, width) in zip(operand, (size, size[::-1]), strict=True):
            yield name, dequantize_rows(own.values, own.scales.T)[:height, :width], error

    inputs, gradient = kernels.quantize(random(tokens, columns), True), kernels.quantize(random(tokens, rows), True)
    yield from numbers("inputs", inputs, (tokens, columns), 0)
    weight = kernels.quantize_weight(random(*experts, rows, columns), True)
    for own, width in zip(weight, (columns, rows), strict=True):
        yield "weight", dequantize_blocks(own.values.flatten(0, -2), own.scales.flatten(0, -2))[:, :width], 0
    both, by_product = random(tokens, 512), random(tokens, 256)
    yield from numbers("swiglu", kernels.quantize_swiglu(both, True), (tokens, 256), 0.01)
    yield from numbers("its gradient", kernels.quantize_swiglu_gradient(both, by_product, True), (tokens, 512), 0.01)
    yield "forward", kernels.multiply(inputs[0], weight[0], ends, torch.bfloat16)[:tokens].float(), 0.01
    yield "backward", kernels.multiply(gradient[0], weight[1], ends, torch.bfloat16)[:tokens].float(), 0.01
    total = random(*experts, rows, columns).float()
    kernels.accumulate(total, gradient[1], inputs[1], ends)
    yield "weight gradient", total, 0.01


def compare(tokens, rows, columns, ends, device):
    both = (results_of(own, tokens, rows, columns, ends, device) for own in (FusedFp8Kernels(), Fp8Kernels()))
    errors = [
        (name, float((ours - plain).norm() / plain.norm()), most)
        for (name, ours, most), (_, plain, _) in zip(*both, strict=True)
    ]
    print((tokens, rows, columns, ends), *(f"{name} {error:.1e}" for name, error, _ in errors), sep=", ", flush=True)
    assert not [(name, error) for name, error, most in errors if not error <= most]


def scaled_mm_as_on_a_gpu(left, right, left_scales, right_scales, out_dtype):
    """Torch has no block-wise GEMM for a CPU. This one takes only the layouts that cuBLAS does."""
    assert left.is_contiguous() and right.T.is_contiguous() and left_scales.T.is_contiguous()
    assert left_scales.shape == (len(left), left.shape[1] // 128) and len(right_scales) == len(right) // 128
    if right_scales.shape[1] == right.shape[1]:
        assert right_scales.is_contiguous()
        plain = dequantize_rows(right.T, right_scales.T)
    else:
        assert right_scales.T.is_contiguous() and len(right_scales) % 4 == 0
        plain = dequantize_blocks(right.T, right_scales.T)
    return (dequantize_rows(left, left_scales) @ plain.T).to(out_dtype)


def round_as_a_gpu():
    """The interpreter's own conversions to narrower floats do not round to the nearest even."""
    import numpy as np
    import triton.language as tl
    from triton.runtime import interpreter

    def converted(values, source, target, *rest):
        if source != tl.float32 or target not in (tl.float8e4nv, tl.bfloat16):
            return convert(values, source, target, *rest)
        narrow, bits = (torch.bfloat16, torch.uint16) if target == tl.bfloat16 else (torch.float8_e4m3fn, torch.uint8)
        return torch.from_numpy(np.array(values)).to(narrow).view(bits).numpy()

    convert, interpreter._convert_float = interpreter._convert_float, converted


if __name__ == "__main__":
    torch._scaled_mm = scaled_mm_as_on_a_gpu
    round_as_a_gpu()
    compare(130, 200, 144, None, "cpu")
    compare(300, 200, 144, [0, 140, 140, 150, 300], "cpu")
