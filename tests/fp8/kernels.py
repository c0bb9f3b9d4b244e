"""Sets the fused FP8 kernels beside the emulation. As a program, it does so in Triton's interpreter."""

import torch

from slime.layers.kernels import cublas
from slime.layers.kernels.fp8 import dequantize_blocks, dequantize_rows
from slime.layers.kernels.fp8_fused import FusedFp8Kernels
from slime.layers.kernels.fp8_gemms import Fp8Kernels


def by_blocks(operand):
    return dequantize_blocks(operand.values, operand.scales[:, : operand.values.shape[1] // 128])


def results_of(kernels, tokens, rows, columns, ends, device):
    """Yield each result by name, with the largest error that it may have."""
    generator, experts = torch.Generator().manual_seed(0), () if ends is None else (len(ends),)
    ends = None if ends is None else torch.tensor(ends, dtype=torch.int32, device=device)

    def random(*size):  # each row and column has a size of its own, so that a misplaced scale shows
        sizes = 0.1 + torch.rand(size[-2], 1, generator=generator), 0.1 + torch.rand(size[-1], generator=generator)
        return (torch.randn(size, generator=generator) * sizes[0] * sizes[1]).to(device, torch.bfloat16)

    def numbers(name, operand, size, error):
        own, transposed = operand
        yield name, dequantize_rows(own.values, own.scales.T)[: size[0], : size[1]], error
        plain = dequantize_rows(transposed.values, transposed.scales.T) if "gradient" in name else by_blocks(transposed)
        yield name, plain[: size[1], : size[0]], error

    inputs, gradient = (
        kernels.quantize(random(tokens, columns), True),
        kernels.quantize(random(tokens, rows), True, True),
    )
    yield from numbers("inputs", inputs, (tokens, columns), 0)
    yield from numbers("gradient", gradient, (tokens, rows), 0)
    weight = kernels.quantize_weight(random(*experts, rows, columns), True)
    for own, width in zip(weight, (columns, rows), strict=True):
        yield "weight", dequantize_blocks(own.values.flatten(0, -2), own.scales.flatten(0, -2))[:, :width], 0
    both, by_product = random(tokens, 512), random(tokens, 256)
    yield from numbers("swiglu", kernels.quantize_swiglu(both, True), (tokens, 256), 0.01)
    yield from numbers("its gradient", kernels.quantize_swiglu_gradient(both, by_product, True), (tokens, 512), 0.01)
    product, transposed = kernels.swiglu(both, True)
    yield "plain swiglu", product.float(), 0.01
    yield "its transpose", by_blocks(transposed), 0.01
    yield "transpose alone", by_blocks(kernels.quantize_transpose(random(tokens, columns))), 0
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
    assert right_scales.T.is_contiguous() and len(right_scales) % 4 == 0
    return (dequantize_rows(left, left_scales) @ dequantize_blocks(right.T, right_scales.T).T).to(out_dtype)


def add_product_as_on_a_gpu(total, left, right):
    assert all(tensor.is_contiguous() for tensor in (total, *left, *right)) and right.scales.shape[1] % 4 == 0
    total.addmm_(dequantize_rows(left.values, left.scales.T), by_blocks(right).T)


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
    torch._scaled_mm, cublas.add_product = scaled_mm_as_on_a_gpu, add_product_as_on_a_gpu
    round_as_a_gpu()
    compare(130, 200, 144, None, "cpu")
    compare(300, 200, 144, [0, 140, 140, 150, 300], "cpu")
