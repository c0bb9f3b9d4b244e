"""An engine's other kernels beside their formulas. Run as a script, it does so under Triton's interpreter."""

import torch

from slime.engines.sglang import fp8_linear
from slime.engines.sglang.attention_inputs import norm_and_rotate, store
from slime.engines.sglang.sampling import sample
from slime.layers.kernels.fp8 import dequantize_blocks, quantize_weight
from tests.fp8.reference import rounded_rows


def relative_error(found, expected):
    return ((found.float() - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()


def check_sampling(device, draws, size, run):
    """Six tokens have all the probability. They lie in three runs, of which the last is partial."""
    torch.manual_seed(0)
    possible = torch.tensor([0, 1, run - 1, 2 * run + 1, size - 2, size - 1], device=device)
    logits = torch.full((2, size), -torch.inf, device=device)
    logits[:, possible] = torch.tensor([1.0, 0, 0.5, 1.5, -1, 0.7], device=device) + 90  # exp would overflow
    temperatures = torch.tensor([[0.5], [2.0]], device=device)
    tokens, log_probs = sample(logits.repeat(draws, 1), temperatures.repeat(draws, 1), run)
    for row, expected in enumerate((logits.double() / temperatures).log_softmax(1)):
        assert (log_probs[row::2] - expected[tokens[row::2]]).abs().max() < 1e-4
        counts, means = tokens[row::2].bincount(minlength=size)[possible], draws * expected[possible].exp()
        assert counts.sum() == draws
        assert ((counts - means) ** 2 / means).sum() < 20.5  # chi-squared with 5 degrees of freedom, p = 0.001


def check_linear(device, rows, width, depth, swiglu=False):
    """On a CPU the reference starts from the kernel's activations, since the interpreter does not round FP8 to even."""
    torch.manual_seed(0)
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    inputs = (torch.randn(rows, depth * (1 + swiglu), device=device) * torch.rand(rows, 1, device=device)).to(dtype)
    sizes = torch.kron(torch.rand(width // 128, depth // 128), torch.ones(128, 128))
    weight = quantize_weight((torch.randn(width, depth) * sizes).to(device))
    gate, up = inputs.float().chunk(2, 1)
    given = (torch.nn.functional.silu(gate) * up).to(dtype) if swiglu else inputs
    expected = rounded_rows(given.cpu()).to(device)  # a GPU would turn its division into a product
    values, scales = fp8_linear.quantize(inputs, swiglu)
    rounded = (values.float() * scales.T.repeat_interleave(128, 1))[:rows]
    if device == "cuda":
        assert (rounded != expected).float().mean() <= (0.01 if swiglu else 0)
    else:
        assert relative_error(rounded, expected) < 0.2
    found = fp8_linear.linear(inputs, *weight, swiglu)
    assert relative_error(found, rounded @ dequantize_blocks(*weight).T) < 0.004


def check_attention_inputs(device, dtype, cache_dtype, heads, kv_heads, width):
    torch.manual_seed(0)
    mixed = torch.randn(3, heads + 2 * kv_heads, width, device=device).to(dtype)
    norms, angles = torch.randn(2, width, device=device).to(dtype), torch.randn(9, width // 2, device=device)
    positions, cos_sin = torch.tensor([8, 0, 3], device=device), torch.cat([angles.cos(), angles.sin()], 1)
    query, key, value = norm_and_rotate(mixed.flatten(1), kv_heads, tuple(norms), 0.1, cos_sin, positions)
    *given, given_value = mixed.split([heads, kv_heads, kv_heads], 1)
    for found, own, norm in zip((query, key), given, norms, strict=True):
        normed = torch.nn.functional.rms_norm(own.float(), [width], norm.float(), 0.1)
        turned = torch.complex(*normed.chunk(2, -1)) * torch.exp(1j * angles[positions, None])
        assert relative_error(found, torch.cat([turned.real, turned.imag], -1).flatten(1)) < torch.finfo(dtype).eps
    assert torch.equal(value, given_value.flatten(1))
    caches = torch.zeros(2, 10, kv_heads, width, dtype=cache_dtype, device=device)
    store(key, given_value.flatten(1), *caches, positions)
    for cache, own in zip(caches.float().flatten(2), (key, value), strict=True):
        expected = torch.zeros_like(cache).index_copy(0, positions[::2], own[::2].to(cache_dtype).float())
        assert torch.equal(cache, expected)


if __name__ == "__main__":
    check_sampling("cpu", 40, 60, 16)
    check_linear("cpu", 3, 128, 1152, swiglu=True)
    check_linear("cpu", 70, 256, 256)
    check_attention_inputs("cpu", torch.float16, torch.float16, 6, 3, 32)
