"""Checks of a deferred step's selection, on any device. As a script, it checks the kernels in Triton's interpreter."""

import itertools

import torch

from slime.trainer.adamw import AdamWStep, SelectionKernels, UpdateBound


def random_cases(device, length):
    """Yield weights, states, groups and step counts, with magnitudes over many orders and with zeros."""
    generator = torch.Generator().manual_seed(0)

    def draw(low, high):
        normal, uniform = torch.randn(length, generator=generator), torch.rand(2, length, generator=generator)
        return (normal * 10 ** (low + (high - low) * uniform[0]) * (uniform[1] > 0.02)).to(device)

    betas = (0.9, 0.98), (0.9, 0.999), (0.99, 0.9), (0.0, 0.0)
    for own, count, (eps, decay, dtype) in itertools.product(
        betas, (1, 7, 5000), ((1e-8, 0.0, torch.float32), (1e-15, 10.0, torch.bfloat16))
    ):
        values, mean = draw(-4, 0).bfloat16(), draw(-20, 0)
        remainder = torch.randint(-(1 << 15), 1 << 15, (length,), generator=generator, dtype=torch.int16).to(device)
        state = {"exp_avg": mean.to(dtype), "exp_avg_sq": (mean * draw(0, 1)).square().to(dtype)}
        group = {"lr": 2e-6, "betas": own, "eps": eps, "weight_decay": decay}
        yield values, state | {"remainder": remainder * (values != 0)}, group, count, draw(-20, 2)


def assert_bound_holds(kernels, device, length=1 << 14):
    """Torch's AdamW changes only selected weights, for random gradients and for the worst. Few others are selected."""
    for values, state, group, count, random in random_cases(device, length):
        masters = kernels.join(values, state["remainder"], None)
        selection, wrong = kernels.split(masters, values, state, UpdateBound.of(group, count), 2 * length)
        is_selected, (beta1, beta2) = torch.zeros_like(values, dtype=torch.bool), group["betas"]
        is_selected[selection["index"]] = True
        ratio = state["exp_avg_sq"].double() / state["exp_avg"].double()
        worst = (ratio * beta2 * (1 - beta1) / (beta1 * (1 - beta2))).nan_to_num(1, 1, -1).clamp(-1e9, 1e9).float()
        changed = torch.zeros_like(is_selected)
        for grad in random, worst, -worst, torch.full_like(worst, 1e9), torch.full_like(worst, -1e9), 0 * worst:
            stepped, own = values.clone(), {kind: flat.clone() for kind, flat in state.items()}
            AdamWStep(group, count, 1.0, values.device).apply(stepped, grad.clone(), own)
            changed |= stepped.view(torch.int16) != values.view(torch.int16)
        assert not (changed & ~is_selected).any(), f"unselected weights changed: {group}, step {count}"
        assert changed.sum() > 0.6 * is_selected.sum()
        assert not wrong


def assert_kernels_agree(fused, device, length):
    for values, state, group, count, _ in itertools.islice(random_cases(device, length), 2, 4):
        old = {"index": torch.arange(3, length, 7, dtype=torch.int32, device=device)}
        old["values"] = values[old["index"]].abs() + 1
        bound, results = UpdateBound.of(group, count), []
        for kernels in fused, SelectionKernels():
            own = state | {"remainder": torch.zeros_like(state["remainder"])}
            masters = kernels.join(values, state["remainder"], old)
            selection, wrong = kernels.split(masters.clone(), values, own, bound, length)
            order = selection["index"].argsort()
            order = order[selection["index"][order].diff(prepend=order.new_tensor([-1])) > 0]  # less the padding
            results.append((masters, own, {kind: flat[order] for kind, flat in selection.items()}, wrong))
            assert kernels.split(masters.clone(), values, own, bound, len(order) - 1)[0] is None
        torch.testing.assert_close(*results, atol=0, rtol=0)
        assert wrong == len(old["index"])


if __name__ == "__main__":
    from slime.trainer.adamw_fused import FusedSelectionKernels

    assert_kernels_agree(FusedSelectionKernels(), "cpu", 3008)
