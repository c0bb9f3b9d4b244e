"""The steps of a pass that are bound by memory traffic, as they are or compiled to one kernel each."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_WEIGHT_ROWS_AT_ONCE = 16384


class Kernels:
    """A compiled kernel serves any number of tokens, so it is compiled once."""

    def __init__(self, fused: bool = False) -> None:
        wrap = _compiled if fused else lambda function, _: function
        self._fused = fused
        self.swiglu, self.rotate = wrap(_swiglu, 1), wrap(_rotate, 3)
        self.softmax, self.softmax_gradient = wrap(_softmax, 2), wrap(_softmax_gradient, 6)

    def accumulate_product(self, total: Tensor, left: Tensor, right: Tensor) -> None:
        """`total` is float32. Only a card can add a product of bfloat16 to it without storing that first."""
        if left.dtype == total.dtype:
            total.addmm_(left, right)
        elif self._fused and total.is_cuda:
            torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
        else:
            for rows, own in zip(total.split(_WEIGHT_ROWS_AT_ONCE), left.split(_WEIGHT_ROWS_AT_ONCE), strict=True):
                rows.add_(own @ right)


def _compiled(function: Callable[..., Any], by_token: int) -> Callable[..., Any]:
    """The first `by_token` arguments have a row for each token."""
    # Torch would keep a compiling process for each core ever after.
    compiled = torch.compile(function, fullgraph=False, dynamic=False, options={"compile_threads": 1})

    def call(*arguments: Any) -> Any:
        if len(arguments[0]) < 2:  # torch would compile anew for these sizes
            return function(*arguments)
        for tensor in arguments[:by_token]:
            if tensor is not None:
                torch._dynamo.maybe_mark_dynamic(tensor, 0)
        return compiled(*arguments)

    return call


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def _rotate(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), signed_sin)


def _softmax(hidden: Tensor, columns: Tensor, weight: Tensor, temperature: float) -> tuple[Tensor, Tensor, Tensor]:
    """For each token: the log-prob in its column, the entropy, and the log of the sum that the row was divided by."""
    logits = _logits(hidden, weight, temperature)
    table = logits.log_softmax(1)
    log_totals = logits[:, 0] - table[:, 0]
    del logits
    return table.gather(1, columns).squeeze(1), -table.exp().mul_(table).sum(1), log_totals


def _softmax_gradient(
    hidden: Tensor,
    columns: Tensor,
    log_totals: Tensor,
    entropy: Tensor,
    by_log_prob: Tensor,
    by_entropy: Tensor | None,
    weight: Tensor,
    temperature: float,
) -> tuple[Tensor, Tensor]:
    """That of the logits, but for a log-prob's own logit. Also its entries in `columns`, before they are rounded."""
    table = _logits(hidden, weight, temperature).sub_(log_totals)
    if by_entropy is None:
        table.exp_().mul_(-by_log_prob)
    else:  # the entropy changes with a logit by -p (log p + H)
        probabilities = table.exp()
        table.add_(entropy).mul_(-by_entropy).sub_(by_log_prob).mul_(probabilities)
        del probabilities
    return table.to(weight.dtype), table.gather(1, columns)


def _logits(hidden: Tensor, weight: Tensor, temperature: float) -> Tensor:
    logits = (hidden @ weight.T).float()
    return logits if temperature == 1 else logits.div_(temperature)
