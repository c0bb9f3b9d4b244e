# mypy: allow-untyped-defs
"""Sampling from the whole vocabulary, with the token's log-prob, in one pass over the logits.

A run of the vocabulary is drawn by its probability, and then a token within it. Each draw is the Gumbel-max trick on
noise from torch's generator, as in `torch.multinomial`.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from slime.core.units import next_power_of_2

_RUN = 2048


def sample(logits: Tensor, temperatures: Tensor, run: int = _RUN) -> tuple[Tensor, Tensor]:
    """Return a token of each row of softmax(logits / temperatures), and its log-prob."""
    rows, size = logits.shape
    runs = -(-size // run)
    logsumexps = logits.new_empty(rows, runs, dtype=torch.float32)
    noise = logits.new_empty(rows, run + runs, dtype=torch.float32).exponential_()
    tokens, log_probs = logits.new_empty(rows, dtype=torch.int32), logits.new_empty(rows, dtype=torch.float32)
    given = logits, temperatures, logsumexps, logits.stride(0), temperatures.stride(0), size, run, runs
    _logsumexp_of_runs[runs, rows](*given)
    _draw[(rows,)](*given, noise, tokens, log_probs, next_power_of_2(runs))
    return tokens, log_probs


@triton.jit
def _scaled(logits, temperature, run, SIZE: tl.constexpr, RUN: tl.constexpr):
    token = run * RUN + tl.arange(0, RUN)
    return tl.load(logits + token, token < SIZE, -float("inf")).to(tl.float32) / tl.load(temperature)


@triton.jit
def _logsumexp(values):
    peak = tl.max(values)
    peak = tl.where(peak == -float("inf"), 0.0, peak)  # a grammar may forbid a whole run
    return peak + tl.log(tl.sum(tl.exp(values - peak)))


@triton.jit
def _logsumexp_of_runs(
    logits,
    temperatures,
    logsumexps,
    stride,
    temperature_stride,
    SIZE: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
):
    run, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    scaled = _scaled(logits + row * stride, temperatures + row * temperature_stride, run, SIZE, RUN)
    tl.store(logsumexps + row * RUNS + run, _logsumexp(scaled))


@triton.jit(debug=True)  # or the assertion would be left out
def _draw(
    logits,
    temperatures,
    logsumexps,
    stride,
    temperature_stride,
    SIZE: tl.constexpr,
    RUN: tl.constexpr,
    RUNS: tl.constexpr,
    noise,
    tokens,
    log_probs,
    SLOTS: tl.constexpr,
):
    row, slot, within = tl.program_id(0).to(tl.int64), tl.arange(0, SLOTS), tl.arange(0, RUN)
    noise += row * (RUN + RUNS)
    masses = tl.load(logsumexps + row * RUNS + slot, slot < RUNS, -float("inf"))
    total = _logsumexp(masses)
    tl.device_assert(tl.abs(total) < float("inf"), "The logits of a request have NaN or inf, or forbid every token.")
    run = tl.argmax(masses - total - tl.log(tl.load(noise + RUN + slot, slot < RUNS, 1.0)), 0)
    own = _scaled(logits + row * stride, temperatures + row * temperature_stride, run, SIZE, RUN) - total
    chosen = tl.argmax(own - tl.log(tl.load(noise + within)), 0)
    tl.store(tokens + row, run * RUN + chosen)
    tl.store(log_probs + row, tl.sum(tl.where(within == chosen, own, 0.0)))
