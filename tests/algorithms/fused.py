"""Sets the fused kernels beside the plain ones in float32. As a program, it does so on the CPU."""

import torch

from slime.layers.gated_delta_net import GatedDeltaNet
from slime.layers.kernels.fused import FusedKernels
from slime.layers.kernels.plain import Kernels, Lengths, SoftmaxRows
from slime.layers.kernels.rope import Rotation
from slime.layers.kernels.routing import sort_by_expert


def results_of(kernels, tokens, dtype, device):
    """No width is a power of two, and two are wider than a block."""
    generator, found = torch.Generator().manual_seed(0), {}

    def random(*size, dtype=dtype):
        return torch.randn(size, generator=generator).bfloat16().to(device, dtype)

    def record(name, function, *inputs):
        outputs = function(*(tensor.requires_grad_() for tensor in inputs))
        gradients = torch.autograd.grad(outputs, inputs, [random(*output.shape) for output in outputs])
        found[name] = [*outputs, *gradients]

    stream, scales = random(tokens, 1, 300), random(300)
    record("norm", lambda hidden, weight: kernels.add_norm(hidden, None, weight, 0.1), stream, scales)
    record("added norm", lambda *inputs: kernels.add_norm(*inputs, 0.1), stream, random(tokens, 1, 300), scales)
    record("swiglu", lambda both: [kernels.swiglu(both)], random(tokens, 1, 2 * 1100))
    cos, sin = random(2, tokens, 1, 24)
    rotation, mixed = Rotation(torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)), random(tokens, 2, 5, 48)
    record("normed heads", lambda *inputs: kernels.heads(*inputs, 0.1, rotation), mixed, *random(2, 48))
    record("heads", lambda mixed: kernels.heads(mixed, None, None, 0.1, rotation), mixed)
    block = GatedDeltaNet(8, num_key_heads=2, num_value_heads=4, key_dim=24, value_dim=24, conv_size=4, eps=0.1)
    sequences = Lengths.of([2, 37, 1, tokens], torch.device(device))
    record(
        "convolved heads, on one of two ranks",
        lambda mixed, weight: kernels.convolved_heads(block, mixed[:, :96], weight, sequences),
        random(40 + tokens, 100),
        random(96, 4),
    )

    hidden, weight = random(tokens, 8).round(), random(9000, 8).round()  # so that no dtype rounds a logit
    columns = torch.randint(len(weight), (tokens, 1), generator=generator).to(device)
    found["softmax"] = _, entropy, logsumexp, _ = kernels.softmax(hidden, columns, weight, 0.7)
    by_log_prob, by_target, by_entropy = random(3, tokens, 1, dtype=torch.float32)
    for name, last in ("softmax gradient", None), ("softmax gradient with entropy", by_entropy):
        rows = SoftmaxRows(columns, logsumexp[:, None], entropy[:, None], by_log_prob, by_target, last)
        found[name] = [kernels.softmax_gradient(hidden, rows, weight, 0.7)]
    logits = kernels.softmax(hidden, columns, weight, 0.7)[3]
    found["gradient from kept logits"] = [kernels.softmax_gradient(0 * hidden, rows, weight, 0.7, logits)]
    found["softmax"] = found["softmax"][:3]
    found["softmax with gradient"] = kernels.softmax_with_gradient(hidden, columns, weight, 0.7)
    found["product"] = [random(24, 40, dtype=torch.float32)]
    kernels.accumulate_gemm(*found["product"], random(tokens, 24).T, random(tokens, 40))
    record("router", lambda *inputs: [kernels.router_logits(*inputs)], random(tokens, 40), random(24, 40))
    chosen = kernels.top_k(torch.rand(tokens, 6, generator=generator).sub(1).to(device), 3)
    places, ends = sort_by_expert(chosen + (chosen > 1), 7)  # so that one expert gets no token
    found["routing"] = [1.0 + chosen]
    record("dispatch", lambda own: [kernels.dispatch(own, places)], random(tokens, 1100))
    rows, weights = random(3 * tokens, 1100), random(tokens, 3, dtype=torch.float32)
    record("combine", lambda rows, weights: [kernels.combine(rows, places, weights)], rows, weights)
    found["experts' gradient"] = [random(7, 136, 264, dtype=torch.float32)]
    kernels.accumulate_experts(*found["experts' gradient"], random(3 * tokens, 136), random(3 * tokens, 264), ends)
    found["merged"] = [
        kernels.merged(random(*experts, 70, 200), random(*experts, 70, 40), random(*experts, 40, 200), 0.3)
        for experts in ((), (3,))
    ]
    return found


def compare(tokens, dtype, device):
    found = results_of(FusedKernels(), tokens, dtype, device)
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    for name, expected in results_of(Kernels(), tokens, torch.float32, device).items():
        for index, (ours, plain) in enumerate(zip(found[name], expected, strict=True)):
            assert (ours - plain).norm() < tolerance * plain.norm(), (name, index)


if __name__ == "__main__":
    compare(23, torch.float32, "cpu")
